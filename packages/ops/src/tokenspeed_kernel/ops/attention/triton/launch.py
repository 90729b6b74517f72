"""The ways to run a problem: whole tiles, split tiles, or balanced on the device."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.attention.triton import tiling
from tokenspeed_kernel.ops.attention.triton.balanced import balanced_attention_kernel
from tokenspeed_kernel.ops.attention.triton.combine import combine_kernel
from tokenspeed_kernel.ops.attention.triton.operands import Tiling
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.attention.triton.tiled import tiled_attention_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import has_pdl, launching
from tokenspeed_kernel.platform import PlatformInfo

_MAX_SPLITS = 16
_HEADS_ABREAST = 8
_COMBINE_ELEMENTS = 4096


def invariant(p: Problem, platform: PlatformInfo) -> None:
    """Nothing that decides the order of a sum depends on the batch."""
    if p.q_offsets is not None:
        _tiled(p, tiling.choose(p.form, p.itemsize, tiling.MANY_ROWS, platform), 1, platform)
        return
    # Up to 1 MiB of parts for each request.
    splits = min(max(2**18 // (p.q_len * p.q_heads * p.form.v_size), 2), _MAX_SPLITS)
    _tiled(p, tiling.choose(p.form, p.itemsize, p.q_len * p.group, platform), splits, platform)


def split_keys(p: Problem, platform: PlatformInfo) -> None:
    """Tiles sized for the average request, with their keys split when there are too few tiles to fill the GPU."""
    rows = ceil_div(p.tokens * p.group, p.batch)
    t = tiling.choose(p.form, p.itemsize, rows, platform)
    busy = p.batch * ceil_div(rows, t.rows) * p.kv_heads
    splits = min(platform.sm_count * t.per_sm // busy, 4 * _MAX_SPLITS, ceil_div(p.capacity, 256))
    _tiled(p, t, max(splits, 1), platform)


def balanced(p: Problem, platform: PlatformInfo) -> None:
    """Equal shares of the batch's keys, found on the device."""
    rows = p.q_len * p.group
    t = tiling.choose(p.form, p.itemsize, rows, platform)
    programs = p.kv_heads * ceil_div(rows, t.rows)
    workers = max(platform.sm_count * t.per_sm // programs, 2)
    slot_rows = p.q_len * p.q_heads
    parts = _parts(p, (p.batch + workers) * slot_rows)
    slots = p.q.new_empty((p.batch, 2), dtype=torch.int32)
    pdl = has_pdl(platform) and t.pdl
    with launching(p.q):
        balanced_attention_kernel[programs, workers](
            *(*p.views, slots, p.kv_lengths, p.table, p.out, p.lse, *parts, p.sinks, *p.scalars, p.form, t, pdl),
            num_warps=t.warps,
            num_stages=t.stages,
            **_early(pdl),
            **({"maxnreg": t.maxnreg} if t.maxnreg else {}),
        )
        # Few rows are cut into narrow blocks, so that a long request's many parts are read by many programs.
        _combine(p, parts, slots, slot_rows, 0, p.batch * slot_rows < platform.sm_count, pdl)


def _tiled(p: Problem, t: Tiling, splits: int, platform: PlatformInfo) -> None:
    if p.q_offsets is None:
        tiles = p.batch * ceil_div(p.q_len * p.group, t.rows)
    else:
        tiles = p.tokens * p.group // t.rows + p.batch + 1
    abreast = max(n for n in range(1, _HEADS_ABREAST + 1) if p.kv_heads % n == 0)
    parts = _parts(p, p.tokens * splits * p.q_heads) if splits > 1 else None
    pdl = has_pdl(platform) and t.pdl
    extra = {"maxnreg": t.maxnreg} if t.maxnreg else {}
    if t.tma:
        from triton.tools.ragged_tma import create_ragged_descriptor as d
        extra |= {"k_desc": d(p.views[1].data, [t.keys, 1, t.main]), "v_desc": d(p.views[2].data, [t.keys, 1, t.v_size])}
    with launching(p.q):
        tiled_attention_kernel[tiles * abreast, p.kv_heads // abreast, splits](
            *(*p.views, p.q_offsets, p.kv_lengths, p.table, p.out, p.lse, *(parts or (None, None)), p.sinks),
            *(*p.scalars, p.tokens, abreast, p.form, t, pdl),
            num_warps=t.warps,
            num_stages=t.stages,
            **_early(pdl),
            **extra,
        )
        if parts is not None:
            _combine(p, parts, None, p.q_heads, splits, False, pdl)


def _parts(p: Problem, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Scratch comes from PyTorch's allocator at each call, so a graph owns its own and streams share none."""
    return p.q.new_empty((rows, p.form.v_size), dtype=torch.float32), p.q.new_empty(rows, dtype=torch.float32)


def _combine(
    p: Problem,
    parts: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor | None,
    slot_rows: int,
    splits: int,
    narrow: bool,
    pdl: bool,
) -> None:
    size = p.form.v_size
    channels = min(next_power_of_2(size), 32 if narrow else 512)
    at_once, warps = (128, 4) if narrow else (max(1024 // channels, 4), 1 if channels <= 128 else 2)
    combine_kernel[p.tokens * p.q_heads, ceil_div(size, channels)](
        *(*parts, slots, p.sinks, p.out, p.lse, slot_rows, p.q_heads, splits, size, at_once, channels, pdl),
        num_warps=warps,
        **_early(pdl),
    )


def _early(pdl: bool) -> dict[str, Any]:
    return {"launch_pdl": True} if pdl else {}
