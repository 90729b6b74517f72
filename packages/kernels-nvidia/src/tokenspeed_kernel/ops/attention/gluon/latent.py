"""`mla_decode_with_kvcache` on Hopper with TMA and warp specialisation. It has not run on a GPU."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.attention.triton import kernels, launch
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.hopper_support.declare import declare
from tokenspeed_kernel.ops.hopper_support.layouts import for_tma, suits_tma
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import has_pdl, launching
from tokenspeed_kernel.platform import PlatformInfo


class Form(NamedTuple):
    """What the kernel is compiled for."""

    page_size: int
    late_scale: bool


def _run(p: Problem, platform: PlatformInfo, cache: torch.Tensor) -> None:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon.latent_kernel import latent_decode_kernel
    from tokenspeed_kernel.ops.hopper_support.language import GROUP_ROWS, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    assert p.table is not None
    rows = p.q_len * p.q_heads
    programs = ceil_div(rows, GROUP_ROWS)
    workers = launch.evened(max(platform.sm_count // programs, 2), p.batch)
    parts, slots = launch.new_parts(p, (p.batch + workers) * rows), p.q.new_empty((p.batch, 2), dtype=torch.int32)
    q = for_tma(p.q.flatten(1, 2))
    with launching(q):
        latent_decode_kernel[programs, workers](
            *(tiles_of(x, 1, 64, width) for x in (q, cache) for width in (256, 64)),
            *(p.kv_lengths, p.table, slots, p.out, p.lse, *parts, p.sinks, p.scale),
            *(p.table.stride(0), p.batch, p.capacity, p.q_len, p.q_heads),
            *(Form(p.form.page_size, p.form.late_scale), has_pdl(platform)),
            num_warps=4,
        )
        launch.combine(p, parts, slots, rows, workers // p.batch, platform)


@declare(
    "attention.mla_decode_with_kvcache",
    "gluon_mla_decode",
    features={"out"},
    signatures=plain_signatures("mla_decode_with_kvcache"),
    traits={
        "kv_lora_rank": {512},
        "qk_rope_head_dim": {64},
        "page_size": set(range(64, 1025, 64)),
        **{option: {False} for option in ("sliding_window", "support_logit_cap", "support_scales")},
    },
)
def gluon_mla_decode(q: torch.Tensor, kv_cache: torch.Tensor, **call: Any) -> kernels.Result:
    """A cache is too large to copy, so one that TMA cannot read goes to the portable kernel."""
    cache = kv_cache[:, :, 0]
    readable = len(cache) > 0 and suits_tma(cache)
    run: kernels.Run = partial(_run, cache=cache) if readable else launch.balanced
    return kernels.mla_decode(run, q, kv_cache, **call)
