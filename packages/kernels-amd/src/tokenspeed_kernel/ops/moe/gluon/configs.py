"""The tiles of the gfx950 fused MoE. They follow from counts of registers and bytes, and have not been timed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

UNSORTED = 0


class Tile(NamedTuple):
    tokens: int
    rows: int  # of weights. Gate and up need 64 to fill one MXFP8 block of their result.
    block_k: int
    waves: int


# By the number of sorted rows in a tile. The smallest two are bound by the latency of HBM, so each step asks for 32 KiB
# of weights. The largest has two waves on each SIMD, with 256 registers each. A longer step would leave Triton
# 3.9 short of them: it reads all of a step's activations from LDS at once.
_TILES = {
    UNSORTED: Tile(16, 64, 1024, 4),
    16: Tile(16, 128, 512, 4),
    32: Tile(32, 128, 256, 4),
    64: Tile(64, 128, 256, 4),
    128: Tile(128, 256, 128, 8),
}


def tile_for(token_rows: int, K: int, far: bool) -> Tile:
    """One instruction sums over 128 columns. `far` asks for 64-bit offsets, which leave registers for no more."""
    tile = _TILES[token_rows]
    if far:
        return Tile(tile.tokens, 64, 128, 4)
    return tile._replace(block_k=min(tile.block_k, max(next_power_of_2(K), 128)))


def token_rows_for(tokens: int, top_k: int, experts: int) -> int:
    # Sorting costs a launch, and pays once enough rows share their weights.
    if tokens == 1 or tokens * top_k <= min(experts // 4, 64):
        return UNSORTED
    # A second tile reads an expert's weights again, so the first has room for nearly every expert's rows.
    mean = tokens * top_k / experts
    return min((rows for rows in _TILES if rows >= mean + 2 * math.sqrt(mean)), default=max(_TILES))


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The tiles on either side of the one that the largest batch of a class gets."""
    if call["tokens"] == 1:
        return []
    ladder = list(_TILES)
    here = ladder.index(token_rows_for(call["tokens"], call["top_k"], call["num_experts"]))
    return [{"token_rows": rows} for step, rows in enumerate(ladder) if abs(step - here) == 1]
