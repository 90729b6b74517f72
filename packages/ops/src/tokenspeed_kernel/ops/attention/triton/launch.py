"""The ways to run a problem: whole tiles, split tiles, or balanced on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.triton import tiling
from tokenspeed_kernel.ops.attention.triton.balanced import balanced_attention_kernel
from tokenspeed_kernel.ops.attention.triton.combine import combine_kernel
from tokenspeed_kernel.ops.attention.triton.operands import Tiling
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.attention.triton.tiled import LEAST_SPLIT_KEYS, tiled_attention_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import has_pdl, launching, waves
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_MOST_FIXED_SPLITS = 16
_FIXED_PART_BYTES = 1 << 20  # for each request
_MOST_SPLITS = 64
_MOST_HEADS_ABREAST = 8
_MOST_JOINING = 2048
# Up to so many parts for a row, a program of `combine` reads so many of them at once, over so many channels.
_JOINING_BLOCKS = ((16, 8, 256), (48, 32, 32), (128, 128, 32), (math.inf, 256, 16))


def invariant(p: Problem, platform: PlatformInfo) -> None:
    """Nothing that decides the order of a sum depends on the batch."""
    if p.q_offsets is not None:
        _tiled(p, tiling.choose(p.form, tiling.MOST_ROWS, platform), 1, platform)
        return
    most = min(_MOST_FIXED_SPLITS, platform.sm_count)
    splits = min(max(_FIXED_PART_BYTES // (4 * p.q_len * p.q_heads * p.form.v_size), 2), most)
    _tiled(p, tiling.choose(p.form, p.q_len * p.form.group, platform), splits, platform)


def split_keys(p: Problem, platform: PlatformInfo) -> None:
    """Tiles sized for the batch, with their keys split when there are too few tiles to fill the GPU."""
    average = ceil_div(p.tokens * p.form.group, p.batch)
    # One long chunk may hide among many single tokens. 64 rows serve both.
    longest = max((p.tokens - p.batch + 1) * p.form.group, average)
    t = tiling.choose(p.form, 16 if longest <= 16 else max(average, 64), platform)
    splits = platform.sm_count * t.per_sm // (p.batch * ceil_div(average, t.rows) * p.kv_heads)
    if p.table is None:
        splits = min(splits, ceil_div(p.capacity, LEAST_SPLIT_KEYS))
    _tiled(p, t, min(max(splits, 1), _MOST_SPLITS), platform)


def balanced_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    """Fewer programs leave fewer parts to merge. Only the grid changes, so these need no compile of their own."""
    return [{"programs_per_sm": count} for count in (1, 2)]


def balanced(p: Problem, platform: PlatformInfo, programs_per_sm: int | None = None) -> None:
    """Equal shares of the batch's keys, found on the device."""
    t = tiling.choose(p.form, p.q_len * p.form.group, platform)
    programs = p.kv_heads * ceil_div(p.q_len * p.form.group, t.rows)
    workers = max(platform.sm_count * min(programs_per_sm or t.per_sm, t.per_sm) // programs, 2)
    if t.wide:
        workers = evened(workers, p.batch)
    slot_rows = p.q_len * p.q_heads
    parts = new_parts(p, (p.batch + workers) * slot_rows)
    slots = p.q.new_empty((p.batch, 2), dtype=torch.int32)
    with launching(p.q):
        balanced_attention_kernel[programs, workers](
            *(*p.views, slots, p.kv_lengths, p.table, p.out, p.lse, *parts, p.sinks, *p.scalars),
            *(p.form, t, has_pdl(platform)),
            **_options(t, platform),
        )
        combine(p, parts, slots, slot_rows, workers, platform)


def evened(workers: int, batch: int) -> int:
    """For parts so large that one costs more than a few idle SMs. Equal requests then have no more than needed."""
    spare = workers % batch
    return workers - spare if spare <= workers // 16 else workers


def _tiled(p: Problem, t: Tiling, splits: int, platform: PlatformInfo) -> None:
    if p.q_offsets is None:
        tiles = p.batch * ceil_div(p.q_len * p.form.group, t.rows)
    else:
        tiles = p.tokens * p.form.group // t.rows + p.batch + 2
    abreast = max(n for n in range(1, _MOST_HEADS_ABREAST + 1) if p.kv_heads % n == 0)
    parts = new_parts(p, p.tokens * splits * p.q_heads) if splits > 1 else None
    with launching(p.q):
        tiled_attention_kernel[tiles * abreast, p.kv_heads // abreast, splits](
            *(*p.views, p.q_offsets, p.kv_lengths, p.table, p.out, p.lse, *(parts or (None, None)), p.sinks),
            *(*p.scalars, p.tokens, abreast, p.form, t, has_pdl(platform) and splits > 1),
            **_options(t, platform),
        )
        if parts is not None:
            combine(p, parts, None, p.q_heads, splits, platform)


def _options(t: Tiling, platform: PlatformInfo) -> dict[str, Any]:
    """The launch is never a programmatic one: started beside an earlier kernel, the programs fill the SMs unevenly."""
    options = matrix_options(t.warps, t.stages, platform)
    if platform.is_cdna3_plus and t.per_sm > 1:  # A CU has four SIMDs. The limit also spares copies through AGPRs.
        return options | {"waves_per_eu": t.per_sm * t.warps // 4}
    limit = tiling.register_limit(t) if platform.is_nvidia else None
    return options if limit is None else options | {"maxnreg": limit}


def new_parts(p: Problem, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Scratch comes from PyTorch's allocator at each call, so a graph owns its own and streams share none."""
    return p.q.new_empty((rows, p.form.v_size), dtype=torch.float32), p.q.new_empty(rows, dtype=torch.float32)


def combine(
    p: Problem,
    parts: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor | None,
    slot_rows: int,
    splits: int,
    platform: PlatformInfo,
) -> None:
    """With `slots`, `splits` counts the workers, which all the requests share."""
    size, pdl, owners = p.form.v_size, has_pdl(platform), p.tokens * p.q_heads // slot_rows
    usual = splits if slots is None else splits // owners
    at_once, channels = next(block for most, *block in _JOINING_BLOCKS if usual <= most)
    if usual <= 2 and size > channels:  # Half as many programs then do.
        at_once, channels = at_once // 2, 2 * channels
    channels = min(channels, next_power_of_2(size))
    grid = [owners, slot_rows, ceil_div(size, channels)]
    if slots is not None:  # Many programs may find nothing to do, and starting each still takes a nanosecond.
        grid[0] = min(owners, splits)
        grid[1] = min(slot_rows, ceil_div(_MOST_JOINING, grid[0] * grid[2]))
    combine_kernel[tuple(grid)](
        *(*parts, slots, p.sinks, p.out, p.lse, owners, slot_rows, p.q_heads, splits, size, at_once, channels, pdl),
        num_warps=waves(ceil_div(at_once * channels, 1024), platform),
        # Fused into a sum across lanes, a product leaves each lane its own last bit, and they race to store a result.
        enable_fp_fusion=False,
        **({"launch_pdl": True} if pdl else {}),
    )
