"""Prefill and extend on Hopper, with TMA and warp specialisation. The lengths are read on the device alone."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Result, fp8_signatures, plain_signatures
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.ops.attention.triton import problem
from tokenspeed_kernel.ops.attention.triton.combine import combine, new_parts
from tokenspeed_kernel.ops.attention.triton.problem import Heads, Problem
from tokenspeed_kernel.ops.attention.triton.tiled import heads_abreast, invariant, split_kv
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.layouts import for_tma, strides_of, suits_tma
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import launching, replayed
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG

_MOST_SPLITS = 64
_FEW_ROWS = 32  # The portable kernel reads the keys of so few rows faster.
_NARROW_WINDOW = 256
_LEAST_SPLIT_KEYS = 256  # Fewer would cost more to combine than to read.


class Tiling(NamedTuple):
    groups: int  # warp groups, of 64 rows each
    keys: int  # in a step
    q_slots: int
    kv_slots: int
    registers: int  # of a thread in a warp group. The other warps get the rest.


class Form(NamedTuple):
    """What the kernel is compiled for."""

    tiling: Tiling
    group: int
    k_size: int
    v_size: int
    page_size: int
    box: int  # the keys that one TMA copy brings, or 0 if pages are too small for that
    late_scale: bool  # the scale is known to be positive
    capped: bool
    least_split_keys: int = _LEAST_SPLIT_KEYS


# By the bytes of a key and the channels of a value. Three groups pay where a softmax takes longer than its products.
# For 16-bit heads of 64 they would gain a tenth on long requests, but lose up to three tenths on short ones.
_TILINGS = {
    (64, 64): Tiling(3, 128, 2, 3, 160),
    (128, 64): Tiling(2, 128, 2, 4, 224),
    (128, 128): Tiling(3, 64, 2, 4, 160),
    (256, 128): Tiling(2, 128, 2, 2, 224),
    (384, 128): Tiling(2, 128, 1, 2, 224),
    (256, 256): Tiling(2, 64, 2, 2, 232),
    (512, 256): Tiling(2, 64, 1, 2, 232),
}
# In a narrow window, long steps would be mostly masked.
_NARROW_TILINGS = _TILINGS | {(128, 64): Tiling(2, 32, 2, 8, 224), (256, 128): Tiling(2, 64, 2, 4, 224)}


def _tiling(p: Problem) -> Tiling | None:
    """None for a call that this kernel cannot take. A cache is too large to copy for TMA's sake."""
    k, v = (view.data for view in p.views[1:])
    if not len(k) or (p.form.page_size and not (suits_tma(k) and suits_tma(v))):
        return None
    tilings = _NARROW_TILINGS if p.behind + p.ahead <= _NARROW_WINDOW else _TILINGS
    return tilings.get((k.shape[-1] * k.itemsize, p.form.v_size))


def _splits(p: Problem, t: Tiling, longest_k: int, platform: PlatformInfo) -> int:
    """Enough for a tile on each SM. Splits that fill a last wave lose more on short contexts than they gain on long."""
    tiles = p.batch * ceil_div(p.tokens * p.form.group, 64 * t.groups * p.batch) * p.kv_heads
    keys = min(longest_k, p.capacity, p.behind + p.ahead)
    return max(min(platform.sm_count // tiles, keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS), 1)


def _are_few(p: Problem, t: Tiling, splits: int, platform: PlatformInfo) -> bool:
    """Whether dealing out the items is as even as drawing them: in one wave, or in two that fall steadily in length."""
    items = (ceil_div(p.tokens * p.form.group, 64 * t.groups) + p.batch - 1) * p.kv_heads * splits
    return items <= platform.sm_count * (2 if p.batch == 1 and heads_abreast(p) == p.kv_heads else 1)


def _prefill(p: Problem, platform: PlatformInfo) -> None:
    """The requests have as many rows as keys, so splitting the keys would gain little."""
    if t := _tiling(p):
        _launch(p, t, 1, platform)
    else:
        invariant(p, platform)


def _extend(longest_q: int, longest_k: int, p: Problem, platform: PlatformInfo) -> None:
    longest = max(min(longest_q, p.tokens - p.batch + 1), ceil_div(p.tokens, p.batch))
    if longest * p.form.group > _FEW_ROWS and (t := _tiling(p)):
        _launch(p, t, _splits(p, t, longest_k, platform), platform)
    else:
        split_kv(p, platform)


def _launch(p: Problem, t: Tiling, splits: int, platform: PlatformInfo) -> None:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon_sm90.prefill_kernel import Results, prefill_kernel
    from tokenspeed_kernel.ops.attention.gluon_sm90.tile_scheduler import clear_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    (q, k, v), form = (view.data for view in p.views), p.form
    # Weights in FP8 would be too coarse, so the second product is in float16.
    q, v = for_tma(q), v.half() if v.itemsize == 1 else v
    if not form.page_size:
        k, v = for_tma(k), for_tma(v)
    box = math.gcd(form.page_size, t.keys) if form.page_size % 16 == 0 else 0

    def heads(x: torch.Tensor) -> Heads:
        """With TMA's strides, so that a row which is not read has an aligned address too."""
        return Heads(x, *(0, *strides_of(x))[-4:])

    def boxes(x: torch.Tensor) -> Any:
        paged = x if form.page_size else x[None]
        return tiles_of(paged.transpose(1, 2), 1, 1, box, min(x.shape[-1], 128 // x.itemsize)) if box else None

    parts = new_parts(p, p.tokens * splits * p.q_heads) if splits > 1 else None
    targets = (p.out, p.lse, p.sinks) if parts is None else (*parts, None)
    most_items = (p.tokens * form.group // (64 * t.groups) + p.batch + 2) * p.kv_heads * splits
    counter, dealt = q.new_empty(1, dtype=torch.int32), _are_few(p, t, splits, platform)
    with launching(q):
        if not dealt:
            clear_kernel[(1,)](counter, num_warps=1)
        prefill_kernel[(min(most_items, platform.sm_count),)](
            *(heads(q), heads(k), heads(v), boxes(k), boxes(v)),
            *(*p.factors, p.scale, p.v_scale, p.cap),
            Results(*targets),
            *(counter, int(dealt), p.q_offsets, p.kv_lengths, p.leftpad),
            *(p.table, 0 if p.table is None else p.table.stride(0), len(k)),
            *(p.batch, p.tokens, p.capacity, p.behind, p.ahead, p.kv_heads, heads_abreast(p), splits),
            Form(t, form.group, k.shape[-1], form.v_size, form.page_size, box, form.late_scale, form.capped),
            num_warps=4,
            launch_pdl=True,
        )
        if parts is not None:
            combine(p, parts, None, p.q_heads, splits, platform)


def _declaration(mode: str, key_size: str, fp8: bool = False, features: Iterable[str] = ()) -> dict[str, Any]:
    return {
        "formats": plain_signatures(mode) + (fp8_signatures(mode, torch.float8_e4m3fn) if fp8 else []),
        "traits": {key_size: {64, 128, 192, 256}, "v_head_dim": {64, 128, 256}},
        "features": {*FEATURES[mode], *features},
        "tags": {"throughput", MAY_HANG},
    }


@sm90_kernel("attention.mha_prefill", **_declaration("mha_prefill", "head_dim", fp8=True))
@replayed(unused=("cu_seqlens_cpu", "max_seqlen"))
def gluon_mha_prefill(*operands: Any, **call: Any) -> Result:
    return problem.mha_prefill(_prefill, *operands, **call)


@sm90_kernel(
    "attention.mha_extend_with_kvcache", name="gluon_mha_extend", **_declaration("mha_extend_with_kvcache", "head_dim")
)
@replayed()
def gluon_mha_extend(**call: Any) -> Result:
    return problem.mha_extend(partial(_extend, call["max_seqlen_q"], call["max_seqlen_k"]), **call)


@sm90_kernel("attention.mla_prefill", **_declaration("mla_prefill", "qk_head_dim", features={"out"}))
@replayed()
def gluon_mla_prefill(**call: Any) -> Result:
    return problem.mla_prefill(partial(_extend, call["max_seqlen_q"], call["max_seqlen_kv"]), **call)
