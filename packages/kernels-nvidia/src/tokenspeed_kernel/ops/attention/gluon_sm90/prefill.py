"""Prefill and extend on Hopper, with TMA and warp specialisation. The lengths are read on the device alone."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Result, fp8_signatures, plain_signatures
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.ops.attention.triton import problem
from tokenspeed_kernel.ops.attention.triton.combine import combine, new_parts
from tokenspeed_kernel.ops.attention.triton.problem import Problem, heads
from tokenspeed_kernel.ops.attention.triton.tiled import split_kv
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.layouts import for_tma, suits_tma
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import launching
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG

_MOST_HEADS_ABREAST = 8
_MOST_SPLITS = 64


class Tiling(NamedTuple):
    groups: int  # warp groups, of 64 rows each
    keys: int  # in a step
    q_slots: int
    k_slots: int
    v_slots: int
    held: int  # pieces of the queries that stay in registers
    registers: int  # of a thread in a warp group. The other warps get the rest.
    take_turns: bool = True
    transposed: bool = True


class Form(NamedTuple):
    """What the kernel is compiled for."""

    tiling: Tiling
    group: int
    k_size: int
    v_size: int
    page_size: int
    box: int  # the keys that one TMA copy brings, or 0 if pages are too small for that
    late_scale: bool
    capped: bool


def _tiling(k_size: int, v_size: int, itemsize: int) -> Tiling:
    if v_size == 256:
        return Tiling(2, 64, 1, 2, 2, 0, 232)
    if k_size * itemsize > 256:
        return Tiling(2, 64, 1, 3, 3, 0, 224)
    return Tiling(2, 128, 2, 2, 2, 0, 224)


def _splits(p: Problem, t: Tiling, platform: PlatformInfo) -> int:
    tiles = p.batch * ceil_div(p.tokens * p.form.group, 64 * t.groups * p.batch) * p.kv_heads
    return max(min(platform.sm_count // tiles, _MOST_SPLITS, p.capacity // 256), 1)


def _run(p: Problem, platform: PlatformInfo, may_split: bool = True, tiling: Any = None, splits: Any = None) -> None:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon_sm90.prefill_kernel import Results, prefill_kernel
    from tokenspeed_kernel.ops.attention.gluon_sm90.tile_scheduler import clear_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    (q, k, v), form = (view.data for view in p.views), p.form
    if not len(k) or (form.page_size and not (suits_tma(k) and suits_tma(v))):  # A cache is too large to copy.
        split_kv(p, platform)
        return
    require_gluon()
    # Weights in FP8 would be too coarse, so the second product is in float16.
    q, k, v = for_tma(q), for_tma(k), for_tma(v.half() if v.itemsize == 1 else v)
    t = tiling or _tiling(k.shape[-1], form.v_size, k.itemsize)
    splits = splits or (_splits(p, t, platform) if may_split else 1)
    box = math.gcd(form.page_size, t.keys) if form.page_size % 16 == 0 else 0

    def boxes(x: torch.Tensor) -> Any:
        paged = x if form.page_size else x[None]
        return tiles_of(paged.transpose(1, 2), 1, 1, box, min(x.shape[-1], 128 // x.itemsize)) if box else None

    parts = new_parts(p, p.tokens * splits * p.q_heads) if splits > 1 else None
    targets = (p.out, p.lse, p.sinks) if parts is None else (*parts, None)
    most_items = (p.tokens * form.group // (64 * t.groups) + p.batch + 2) * p.kv_heads * splits
    abreast = max(n for n in range(1, _MOST_HEADS_ABREAST + 1) if p.kv_heads % n == 0)
    counter = q.new_empty(1, dtype=torch.int32)
    with launching(q):
        clear_kernel[(1,)](counter, num_warps=1)
        prefill_kernel[(min(most_items, platform.sm_count),)](
            *(heads(q), heads(k), heads(v), boxes(k), boxes(v)),
            *(*p.factors, p.scale, p.v_scale, p.cap),
            Results(*targets),
            *(counter, p.q_offsets, p.kv_lengths, p.leftpad),
            *(p.table, 0 if p.table is None else p.table.stride(0), len(k)),
            *(p.batch, p.tokens, p.capacity, p.behind, p.ahead, p.kv_heads, abreast, splits),
            Form(t, form.group, k.shape[-1], form.v_size, form.page_size, box, form.late_scale, form.capped),
            num_warps=4,
            launch_pdl=True,
        )
        if parts is not None:
            combine(p, parts, None, p.q_heads, splits, platform)


_kernel = partial(sm90_kernel, tags={"throughput", MAY_HANG})
_SIZES = {"head_dim": {64, 128, 192, 256}, "v_head_dim": {64, 128, 256}}


@_kernel(
    "attention.mha_prefill",
    formats=plain_signatures("mha_prefill") + fp8_signatures("mha_prefill", torch.float8_e4m3fn),
    traits=_SIZES,
    features=FEATURES["mha_prefill"],
)
def gluon_mha_prefill(*operands: Any, **call: Any) -> Result:
    return problem.mha_prefill(partial(_run, may_split=False), *operands, **call)


@_kernel(
    "attention.mha_extend_with_kvcache",
    name="gluon_mha_extend",
    formats=plain_signatures("mha_extend_with_kvcache"),
    traits=_SIZES,
    features=FEATURES["mha_extend_with_kvcache"],
)
def gluon_mha_extend(*operands: Any, **call: Any) -> Result:
    return problem.mha_extend(_run, *operands, **call)
