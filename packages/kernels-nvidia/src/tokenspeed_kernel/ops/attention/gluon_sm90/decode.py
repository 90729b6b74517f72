"""Decode attention on Hopper with TMA and warp specialisation, over either kind of cache.

A cache is too large to copy, so one that TMA cannot read goes to the portable kernel. The launchers import Gluon when
they run. A process that runs none of its kernels need not wait for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.attention.triton import kernels, launch
from tokenspeed_kernel.ops.attention.triton.operands import heads
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.sm90.declare import declare
from tokenspeed_kernel.ops.sm90.layouts import for_tma, suits_tma
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.ops.triton_support import has_pdl, launching
from tokenspeed_kernel.platform import PlatformInfo

NARROW_ROWS = 32
TRAITS = {
    "page_size": set(range(64, 1025, 64)),
    **{option: {False} for option in ("sliding_window", "support_logit_cap", "support_scales")},
}
# With more on their way from memory, the SMs get their keys less evenly, and the last one ends later.
_BYTES_PER_SM = 96 << 10
_FEW_SEQUENCES = 32  # pairs of request and KV head


class Form(NamedTuple):
    """What the kernel for few rows is compiled for."""

    page_size: int
    group: int
    rows: int
    latent: bool


def is_readable(*caches: torch.Tensor) -> bool:
    return all(len(cache) > 0 and suits_tma(cache) for cache in caches)


def share_out(
    kernel: Any, grid: tuple[int, int], operands: Sequence[Any], p: Problem, platform: PlatformInfo, **options: Any
) -> None:
    """Launch a kernel whose grid ends in at most so many workers, and join the parts that they leave."""
    assert p.table is not None
    workers, rows = launch.evened(max(grid[1], 2), p.batch), p.q_len * p.q_heads
    parts, slots = launch.new_parts(p, (p.batch + workers) * rows), p.q.new_empty((p.batch, 2), dtype=torch.int32)
    with launching(p.q):
        kernel[grid[0], workers](
            *(*operands, p.kv_lengths, p.table, slots, p.out, p.lse, *parts, p.sinks, p.scale),
            *(p.table.stride(0), p.batch, p.capacity, p.q_len, p.q_heads),
            PDL=has_pdl(platform),
            num_warps=4,
            **options,
        )
        launch.combine(p, parts, slots, rows, workers, platform)


def narrow(p: Problem, platform: PlatformInfo) -> None:
    """For up to `NARROW_ROWS` pairs of query token and head on each KV head."""
    from tokenspeed_kernel.ops.attention.gluon_sm90.decode_kernel import narrow_decode_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    k, v = (view.data.transpose(1, 2) for view in p.views[1:])
    rows, size = p.q_len * p.form.group, p.form.v_size
    if rows > NARROW_ROWS or not is_readable(k, v):
        launch.balanced(p, platform)
        return
    require_gluon()
    sources = ((k, size // 2), (k, p.form.rest)) if p.form.latent else ((k, size), (v, size))
    step_bytes = 64 * k.itemsize * (size + sources[1][1])
    stages = min(max(_BYTES_PER_SM // step_bytes, 2), 3)
    per_sm = max(_BYTES_PER_SM // (stages * step_bytes), 1)
    if p.batch * p.kv_heads <= _FEW_SEQUENCES and stages == 3:  # They may be short, and then each worker has one step.
        per_sm = 2
    share_out(
        narrow_decode_kernel,
        (p.kv_heads, per_sm * platform.sm_count // p.kv_heads),
        (heads(for_tma(p.q)), *(tiles_of(x, 1, 1, 64, width) for x, width in sources)),
        *(p, platform),
        F=Form(p.form.page_size, p.form.group, max(next_power_of_2(rows), 8), p.form.latent),
        STAGES=stages,
        maxnreg=128 if stages == 3 else 168,
    )


@declare(
    "attention.mha_decode_with_kvcache",
    "gluon_mha_decode",
    signatures=plain_signatures("mha_decode_with_kvcache"),
    traits={"head_dim": {64, 128, 256}, **TRAITS},
    tags={"latency", "throughput"},
)
def gluon_mha_decode(*operands: Any, **call: Any) -> kernels.Result:
    return kernels.mha_decode(narrow, *operands, **call)
