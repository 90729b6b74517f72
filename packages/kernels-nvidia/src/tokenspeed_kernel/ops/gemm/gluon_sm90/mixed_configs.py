"""The tiles of the mainloop for 4-bit weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy, has_aligned_rows
from tokenspeed_kernel.platform import PlatformInfo

_MOST_STAGES = 8


class Tile(NamedTuple):
    """Each of `groups` warp groups multiplies `tokens` by `rows` of the weights. `residents` programs share an SM."""

    tokens: int
    rows: int
    step: int
    groups: int = 2
    residents: int = 1
    words: int = 0
    chunk: int = 0
    look: int = 0
    early: int = 0

    def programs(self, items: int, platform: PlatformInfo) -> int:
        return min(items, self.residents * platform.sm_count)

    @property
    def registers(self) -> int:
        """Of each thread at the launch. The producer then gives some of its own to the other warp groups."""
        return 512 // ((self.groups + 1) * self.residents) // 8 * 8


class Loop(NamedTuple):
    """All that a compiled mainloop is specific to."""

    weights: str  # "int4", "mxfp4" or "nvfp4"
    K: int
    group: int  # the columns that share a scale
    run: int  # the most columns of a step that no group's edge can cross
    has_zeros: bool
    swizzled: bool
    # Constants, because rows of scales are often aligned to less than the 16 bytes that Triton notices.
    scale_row_stride: int
    scale_stride: int
    vector: int  # the scales that a thread loads at once
    tokens: int
    rows: int
    step: int
    groups: int
    words: int
    look: int
    early: int
    chunk: int  # the columns that are dequantized at once
    stages: int
    consumer_registers: int
    producer_registers: int


def loop_for(
    t: Tile, weights: str, K: int, group: int, scales: torch.Tensor, has_zeros: bool, swizzled: bool, platform: PlatformInfo
) -> Loop:
    group = group if group < K else ceil_div(K, t.step) * t.step
    run, (row_stride, stride) = min(group & -group, t.step), scales.stride()[-2:]
    runs = t.step // run
    if swizzled:
        vector = math.gcd(runs, 4)
    elif stride == 1 and run == group:
        vector = math.gcd(runs, row_stride, 16 // scales.itemsize, ceil_div(K, run))
    else:
        vector = runs if row_stride == 1 else 1
    stage_bytes = 2 * t.step * t.tokens + t.groups * t.rows * (t.step // 2 + runs * (4 if has_zeros else 2))
    # Each program costs 1 KB more than it asks for. The rest is for barriers, and for transposing the results.
    room = (platform.max_shared_memory_per_block + 1024) // t.residents - 2048
    room -= t.groups * min(2 * t.tokens * t.rows, 8192) if t.tokens >= 32 else 0
    producer = 56 if t.residents == 1 else 48
    consumer = ((t.groups + 1) * t.registers - producer) // t.groups // 8 * 8
    return Loop(
        *(weights, K, group, run, has_zeros, swizzled, row_stride, stride, vector, t.tokens, t.rows, t.step, t.groups),
        *(t.words, t.look, t.early, t.chunk or min(t.step // 2, 4096 // t.rows), min(room // stage_bytes, _MOST_STAGES), consumer, producer),
    )


def for_gathering(x: torch.Tensor) -> torch.Tensor:
    """Triton knows that rows start on 16 bytes only from a stride that is a multiple of 16 elements."""
    return x if has_aligned_rows(x) and x.stride(0) % 16 == 0 else fresh_copy(x)
