"""Decode attention on Hopper with TMA and warp specialisation, over either kind of cache.

A cache is too large to copy, so one that TMA cannot read goes to the portable kernel. The launchers import Gluon when
they run. A process that runs none of its kernels need not wait for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Result, plain_signatures
from tokenspeed_kernel.ops.attention.triton.balanced import balanced, evened
from tokenspeed_kernel.ops.attention.triton.combine import combine, new_parts
from tokenspeed_kernel.ops.attention.triton.problem import Problem, heads, mha_decode, mla_decode
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.layouts import for_tma, suits_tma
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import has_pdl, launching
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG

_FEW_ROWS = 32
_TRAITS = {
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


class MlaForm(NamedTuple):
    """What the kernel for many rows is compiled for."""

    page_size: int
    late_scale: bool


def _is_readable(*caches: torch.Tensor) -> bool:
    return all(len(cache) > 0 and suits_tma(cache) for cache in caches)


def _share_out(
    kernel: Any, grid: tuple[int, int], operands: Sequence[Any], p: Problem, platform: PlatformInfo, **options: Any
) -> None:
    """Launch a kernel whose grid ends in at most so many workers, and join the parts that they leave."""
    assert p.table is not None
    workers, rows = evened(max(grid[1], 2), p.batch), p.q_len * p.q_heads
    parts, slots = new_parts(p, (p.batch + workers) * rows), p.q.new_empty((p.batch, 2), dtype=torch.int32)
    with launching(p.q):
        kernel[grid[0], workers](
            *(*operands, p.kv_lengths, p.table, slots, p.out, p.lse, *parts, p.sinks, p.scale),
            *(p.table.stride(0), p.batch, p.capacity, p.q_len, p.q_heads),
            PDL=has_pdl(platform),
            num_warps=4,
            **options,
        )
        combine(p, parts, slots, rows, workers, platform)


def _few_rows(p: Problem, platform: PlatformInfo) -> None:
    """For up to `_FEW_ROWS` pairs of query token and head on each KV head."""
    from tokenspeed_kernel.ops.attention.gluon_sm90.decode_kernel import decode_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    k, v = (view.data.transpose(1, 2) for view in p.views[1:])
    rows, size = p.q_len * p.form.group, p.form.v_size
    if rows > _FEW_ROWS or not _is_readable(k, v):
        balanced(p, platform)
        return
    require_gluon()
    sources = ((k, size // 2), (k, p.form.rest)) if p.form.latent else ((k, size), (v, size))
    step_bytes = 64 * k.itemsize * (size + sources[1][1])
    stages = min(max(_BYTES_PER_SM // step_bytes, 2), 3)
    per_sm = max(_BYTES_PER_SM // (stages * step_bytes), 1)
    if p.batch * p.kv_heads <= _FEW_SEQUENCES and stages == 3:  # They may be short, and then each worker has one step.
        per_sm = 2
    _share_out(
        decode_kernel,
        (p.kv_heads, per_sm * platform.sm_count // p.kv_heads),
        (heads(for_tma(p.q)), *(tiles_of(x, 1, 1, 64, width) for x, width in sources)),
        *(p, platform),
        F=Form(k.shape[2], p.form.group, max(next_power_of_2(rows), 8), p.form.latent),
        STAGES=stages,
        maxnreg=128 if stages == 3 else 168,
    )


def _many_rows(p: Problem, platform: PlatformInfo) -> None:
    """For a latent cache."""
    from tokenspeed_kernel.ops.attention.gluon_sm90.mla_kernel import mla_decode_kernel
    from tokenspeed_kernel.ops.sm90.language import GROUP_ROWS, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    rows, cache = p.q_len * p.q_heads, p.views[1].data[:, :, 0]
    if rows <= _FEW_ROWS or not _is_readable(cache):
        _few_rows(p, platform)
        return
    require_gluon()
    programs, q = ceil_div(rows, GROUP_ROWS), for_tma(p.q.flatten(1, 2))
    _share_out(
        mla_decode_kernel,
        (programs, platform.sm_count // programs),
        [tiles_of(x, 1, 64, width) for x in (q, cache) for width in (256, 64)],
        *(p, platform),
        F=MlaForm(cache.shape[1], p.form.late_scale),
    )


@sm90_kernel(
    "attention.mha_decode_with_kvcache",
    name="gluon_mha_decode",
    features={"int64_indices"},
    formats=plain_signatures("mha_decode_with_kvcache"),
    traits={"head_dim": {64, 128, 256}, **_TRAITS},
    tags={"latency", "throughput", MAY_HANG},
)
def gluon_mha_decode(*operands: Any, **call: Any) -> Result:
    return mha_decode(_few_rows, *operands, **call)


@sm90_kernel(
    "attention.mla_decode_with_kvcache",
    name="gluon_mla_decode",
    features={"out", "int64_indices"},
    formats=plain_signatures("mla_decode_with_kvcache"),
    traits={"kv_lora_rank": {512}, "qk_rope_head_dim": {64}, **_TRAITS},
    tags={"latency", "throughput", MAY_HANG},
)
def gluon_mla_decode(q: torch.Tensor, kv_cache: torch.Tensor, **call: Any) -> Result:
    return mla_decode(_many_rows, q, kv_cache, **call)
