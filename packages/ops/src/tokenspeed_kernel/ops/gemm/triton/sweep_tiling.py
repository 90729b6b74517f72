"""Tiles for the loops of `sweep.py`. They were fitted on Hopper; other chips get what fits, and have not been timed."""

from __future__ import annotations

from typing import NamedTuple

from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo

_MAX_SLICES = 16


class Tile(NamedTuple):
    tokens: int  # rows of the activations
    rows: int  # rows of the weights
    block_k: int
    stages: int
    warps: int = 4
    slices: int = 1  # of K, which are summed apart
    order: str = "natural"  # see `order.py`


def token_tile(rows: float, largest: int, platform: PlatformInfo) -> int:
    """The smallest tile that holds this many rows of activations, up to `largest`. Only Hopper gets the large ones."""
    least = 8 if platform.is_nvidia else 16
    return min(max(next_power_of_2(round(rows)), least), largest if platform.is_hopper else min(largest, 64))


def fit(t: Tile, weight_bytes: float, platform: PlatformInfo, token_bytes: int = 2) -> Tile:
    """Shorten the pipeline to what the chip can hold and use."""
    if platform.is_amd:  # these loads pass through registers, so depth only adds spills
        return t._replace(rows=min(t.rows, 64), warps=min(t.warps, 4), stages=1 if t.tokens > 32 else 2)
    stage_bytes = t.block_k * (t.tokens * token_bytes + t.rows * weight_bytes)
    room = platform.max_shared_memory_per_block * 15 // 16  # the rest is for scales
    return t._replace(stages=max(min(t.stages, int(room // stage_bytes)), 2))


def microscaled(tokens: int, name: str, platform: PlatformInfo) -> Tile:
    """Widening costs the same for any number of tokens, and a warp's copy of them is shared by all its weight rows."""
    # On Hopper, two warps are too few for wgmma, which is the slower instruction up to 16 tokens.
    t = Tile(tokens, 128, 128, stages=3, warps=2 if tokens == 16 else 4 if tokens <= 32 else 8)
    if name != "mxfp8" and platform.is_nvidia and platform.arch_version.major not in (10, 11):
        t = t._replace(order="wgmma" if platform.is_hopper and tokens > 16 else "mma")
    if platform.is_cpu:
        t = t._replace(order={16: "mma", 32: "natural"}.get(tokens, "wgmma"))
    return fit(t, 1 / FORMATS[name].per_byte, platform)


def microscaled_whole_k(M: int, N: int, K: int, name: str, platform: PlatformInfo) -> Tile:
    """Tiles whose sums do not depend on M: every choice has the same matrix instruction and the same order along K."""
    return microscaled(256 if platform.is_hopper and M > 256 else 64, name, platform)


def microscaled_split_k(M: int, N: int, K: int, name: str, platform: PlatformInfo) -> Tile:
    """Tiles for a small M, with K split until each SM has enough warps to keep widening."""
    t = microscaled(token_tile(M, 128, platform), name, platform)
    warps = ceil_div(M, t.tokens) * ceil_div(N, t.rows) * t.warps
    wanted = max(platform.sm_count, 1) * (14 if t.tokens == 64 else 7)
    while t.slices < _MAX_SLICES and warps * t.slices < wanted and 4 * t.slices * t.block_k <= K:
        t = t._replace(slices=2 * t.slices)
    return t
