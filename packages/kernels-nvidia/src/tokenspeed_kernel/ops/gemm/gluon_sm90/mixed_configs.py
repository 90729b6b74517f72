"""The tiles of the mainloop for 4-bit weights. The costs were fitted on an H200."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.sm90.layouts import strides_of
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo

_MOST_STAGES, _MOST_SPLITS = 8, 16
LEAST_GROUP = 16
"""Groups are whole multiples of it, or whole rows. Shorter ones would take too much shared memory."""


class Tile(NamedTuple):
    """Each of two warp groups multiplies `tokens` by `rows` of the weights, `step` columns at a time."""

    tokens: int
    rows: int
    step: int
    reorders: bool = False  # The producer brings the activations into the order that is cheapest to dequantize.

    @property
    def residents(self) -> int:
        """The programs that share an SM. With few tokens, dequantizing is the limit, and needs the warps of two."""
        return 2 if self.tokens <= 32 else 1

    @property
    def registers(self) -> int:
        """Of each thread at the launch. The producer then gives some of its own to the consumers."""
        return 512 // (3 * self.residents) // 8 * 8

    def codes(self, weights: torch.Tensor) -> torch.Tensor:
        """Weights that suit TMA, as the words or the bytes that a thread takes."""
        return weights.as_strided(weights.shape, strides_of(weights)).view(
            torch.int32 if self.reorders else torch.uint8
        )

    def programs(self, items: int, platform: PlatformInfo) -> int:
        return min(items, self.residents * platform.sm_count)


# The tiles of `mm` by their tokens, and the cycles that an SM takes for each 64 x 16 weights.
_TILES = Tile(8, 64, 256, True), Tile(16, 64, 256, True), Tile(32, 64, 256), Tile(64, 64, 256)
TILES = {t.tokens: t for t in (*_TILES, Tile(128, 64, 128), Tile(256, 64, 64))}
_CYCLES = {8: 32, 16: 36, 32: 47, 64: 58, 128: 80, 256: 129}


@functools.lru_cache(256)
def ranked(M: int, N: int, K: int, sm_count: int) -> tuple[tuple[int, int], ...]:
    """The `tokens` of each tile of `mm` with its best `splits` of K, by when the busiest SM ends."""

    def cycles(tokens: int, splits: int) -> float:
        t = TILES[tokens]
        turns = ceil_div(ceil_div(M, tokens) * ceil_div(N, 2 * t.rows) * splits, sm_count)
        item = ceil_div(K, t.step * splits) * t.step // 8 * _CYCLES[tokens] + 300 + 6 * tokens
        # The splits go through L2 and back as float32, and a second launch adds them up.
        summing = 0 if splits == 1 else 2500 + splits * M * N / 420
        return item * (1.15 if turns < t.residents else turns) + summing

    splits = range(1, min(ceil_div(K, 256), _MOST_SPLITS) + 1)
    best = sorted(min((cycles(tokens, each), tokens, each) for each in splits) for tokens in TILES)
    return tuple(each[1:] for each in best)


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
    chunk: int  # the columns that are dequantized at once
    copy: str  # how the activations come: "tma", "cp.async" or "reorder"
    stages: int
    consumer_registers: int
    producer_registers: int


def loop_for(
    t: Tile,
    weights: str,
    K: int,
    group: int,
    scales: torch.Tensor,
    platform: PlatformInfo,
    *,
    has_zeros: bool,
    swizzled: bool = False,
    gathers: bool = False,
) -> Loop:
    """Hopper's TMA reads only rows that lie evenly apart, so a loop that `gathers` its tokens does without."""
    group = group if 0 < group < K else ceil_div(K, t.step) * t.step
    run, (row_stride, stride) = min(group & -group, t.step), scales.stride()[-2:]
    runs = t.step // run
    if swizzled:
        vector = math.gcd(runs, 4)
    elif stride == 1 and run == group:
        vector = math.gcd(runs, row_stride, 16 // scales.itemsize, ceil_div(K, run))
    else:
        vector = runs if row_stride == 1 else 1
    stage_bytes = 2 * t.step * t.tokens + t.rows * (t.step + runs * (8 if has_zeros else 4))
    # A program costs 1 KB more than it asks for. Barriers take some too, and so does transposing each group's result.
    room = (platform.max_shared_memory_per_block + 1024) // t.residents - 2048
    room -= 2 * min(2 * t.tokens * t.rows, 8192) if t.tokens >= 32 else 0
    copy = "reorder" if t.reorders else "cp.async" if gathers else "tma"
    producer = 64 if t.residents == 2 else 56
    return Loop(
        *(weights, K, group, run, has_zeros, swizzled, row_stride, stride, vector, t.tokens, t.rows, t.step),
        *(min(t.step // 2, 4096 // t.rows), copy, min(room // stage_bytes, _MOST_STAGES)),
        *((3 * t.registers - producer) // 2 // 8 * 8, producer),
    )
