"""Tiles for the loops of `sweep.py`. They were fitted on Hopper; other chips get what fits, and have not been timed."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo

_MAX_SLICES = 16


class Operands(NamedTuple):
    weights: str  # their format
    K: int
    dtype: torch.dtype  # of the activations


class Tile(NamedTuple):
    tokens: int  # rows of the activations
    rows: int  # rows of the weights
    block_k: int
    stages: int
    warps: int = 4
    slices: int = 1  # of K, which are summed apart
    order: str = "natural"  # see `order.py`
    drain: bool = False  # each step waits for its own product


def token_tile(rows: float, largest: int, platform: PlatformInfo) -> int:
    """The smallest tile that holds this many rows of activations, up to `largest`. Only Hopper gets the large ones."""
    least = 8 if platform.is_nvidia else 16
    return min(max(next_power_of_2(round(rows)), least), largest if platform.is_hopper else min(largest, 64))


def fit(t: Tile, weight_bytes: float, platform: PlatformInfo, token_bytes: int = 2) -> Tile:
    """Shorten the pipeline to what the chip can hold and use."""
    if platform.is_amd:  # these loads pass through registers, so depth only adds spills
        return t._replace(rows=min(t.rows, 128 if t.tokens > 32 else 64), warps=min(t.warps, 4), stages=2)
    stage_bytes = t.block_k * (t.tokens * token_bytes + t.rows * weight_bytes)
    room = platform.max_shared_memory_per_block * 15 // 16  # the rest is for scales
    return t._replace(stages=max(min(t.stages, int(room // stage_bytes)), 2))


def without_wgmma(t: Tile, platform: PlatformInfo) -> Tile:
    """The same work for each warp, in programs of two. From Triton 3.8 on, four would take wgmma even for 8 tokens.

    Weights that are widened in registers are then up to a third slower.
    """
    return t._replace(rows=2 * t.rows // t.warps, warps=2) if platform.is_hopper else t


@functools.cache
def _ptxas_guards_operands() -> bool:
    """An older one widens the next step's weights into registers that a wgmma in flight has yet to read."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        return tuple(map(int, get_ptxas(90).version.split(".")[:2])) >= (13, 4)
    except Exception:
        return False


def order_for(tokens: int, name: str, platform: PlatformInfo) -> str:
    """Hopper takes wgmma from 32 tokens on. Blackwell's data-centre chips and AMD's deal out a row in other ways."""
    if name == "mxfp8" or not platform.is_nvidia or platform.arch_version.major in (10, 11):
        return "natural"
    return "wgmma" if platform.is_hopper and tokens > 16 else "mma"


def microscaled(tokens: int, o: Operands, platform: PlatformInfo, *, wide: bool = True) -> Tile:
    """A warp's copy of the tokens serves all its weight rows. `wide` says that there are tiles for two on an SM."""
    if platform.is_cpu:  # small tests reach every order
        return Tile(tokens, 128, 128, stages=2, order={16: "mma", 32: "natural"}.get(tokens, "wgmma"))
    packed = o.weights != "mxfp8"
    if tokens == 8 and packed and o.K % 256 == 0:
        t = Tile(8, 64, 256, stages=3, warps=2)
    elif tokens == 8:
        t = without_wgmma(Tile(8, 64, 128, stages=3), platform)
    elif tokens <= 32:  # Two warps are too few for wgmma, which keeps 16 tokens on mma.sync.
        t = Tile(tokens, 128, 128, stages=3, warps=tokens // 8)
    else:  # Converting to float16 or TF32 takes the registers that 32 rows to a warp need.
        wide = wide and packed and tokens == 128 and o.dtype != torch.float16
        # Two programs with 32 rows to a warp share an SM, and one widens while the other multiplies.
        t = Tile(128, 128, 128, stages=2) if wide else Tile(tokens, 128, 128, stages=3, warps=8)
    if platform.is_amd and o.dtype == torch.float16 and o.weights != "nvfp4":  # Both sides pass through LDS as float32.
        t = t._replace(rows=min(t.rows, 64))
    drain = platform.is_hopper and t.warps >= 4 and not _ptxas_guards_operands()
    t = t._replace(order=order_for(tokens, o.weights, platform), drain=drain)
    return fit(t, 1 / FORMATS[o.weights].per_byte, platform)


def microscaled_whole_k(M: int, N: int, o: Operands, platform: PlatformInfo) -> Tile:
    """Tiles whose sums do not depend on M: every choice has the same matrix instruction and the same order along K."""
    tiles = ceil_div(M, 128) * ceil_div(N, 128)
    large = platform.is_hopper and M > 64 and 2 * tiles > platform.sm_count
    return microscaled(128 if large else 64, o, platform, wide=tiles > platform.sm_count)


def microscaled_split_k(M: int, N: int, o: Operands, platform: PlatformInfo) -> Tile:
    """Tiles for a small M, with K split until each SM has enough warps to keep widening."""
    t = microscaled(token_tile(M, 128, platform), o, platform, wide=False)
    warps = ceil_div(M, t.tokens) * ceil_div(N, t.rows) * t.warps
    # Warps with 16 weight rows are lighter, so it takes twice as many. Those with 128 tokens fill an SM as they are.
    wanted = max(platform.sm_count, 1) * (14 if t.rows == 16 * t.warps and t.tokens < 128 else 7)
    while t.slices < _MAX_SLICES and warps * t.slices < wanted and 4 * t.slices * t.block_k <= o.K:
        t = t._replace(slices=2 * t.slices)
    return t
