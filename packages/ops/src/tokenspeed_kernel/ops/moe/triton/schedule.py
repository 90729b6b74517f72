"""Dealing the routed rows into tiles, each of which meets one expert's weights.

A routed row is one of a token's `top_k` choices. A counting sort puts this rank's rows in order of expert, with no gaps
and no atomics. A decode batch skips it: hardly any two rows share an expert, so each row is a tile.
"""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import INTERPRETED, Chain, View, address, jit, pdl_start, tl, view

_BLOCK = 16 if INTERPRETED else 32
# Up to this many rows, every program of the sort counts them all itself, which saves a launch.
_COUNTED_BY_ALL = 32 if INTERPRETED else 1024
_MAX_CHUNKS = 3 if INTERPRETED else 128


@attrs.frozen
class Schedule:
    tiles: int  # an upper bound: the spare ones are empty
    ids: View
    index: torch.Tensor  # [tokens * top_k]: where each routed row went, or -1 if its expert is not here
    table: torch.Tensor | None = None  # [tiles, 4]: expert, first row, row count. None if the rows are not sorted.
    tokens: torch.Tensor | None = None  # the token of each sorted row


@jit()
def local_experts(
    ids: View, routed: tl.tensor, end: tl.tensor, first: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each routed row's expert as this rank numbers them, and whether it has that one. An absent one reads as 0."""
    expert = tl.load(address(ids, 0, routed // TOP_K, routed % TOP_K), mask=routed < end, other=-1)
    here = (expert >= first) & (expert < first + EXPERTS)
    return tl.where(here, expert - first, 0).to(tl.int32), here


@jit()
def read_tile(table: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sorted tile's expert, first row and row count."""
    return tl.load(table + 4 * tile), tl.load(table + 4 * tile + 1), tl.load(table + 4 * tile + 2)


@jit()
def find_tile(
    tile: tl.tensor,
    ids: View,
    index: tl.tensor | None,
    table: tl.tensor | None,
    first_expert: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`read_tile` for any schedule. For unsorted rows this also fills `index`, if given."""
    if table is not None:
        expert, row, count = read_tile(table, tile)
    else:
        expert, here = local_experts(ids, tile, tile + 1, first_expert, EXPERTS, TOP_K)
        row, count = tile, here.to(tl.int32)
        if index is not None:
            tl.store(index + tile, tl.where(here, tile, -1))
    return expert, row, count


@jit(varying=("first_expert", "rows", "chunk"))
def _count_kernel(
    ids: View,
    counts: tl.tensor,
    first_expert: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    start = tl.program_id(0) * chunk
    end = tl.minimum(start + chunk, rows)
    total = tl.zeros((BINS,), tl.int32)
    for at in range(start, end, BLOCK):
        expert, here = local_experts(ids, at + tl.arange(0, BLOCK), end, first_expert, EXPERTS, TOP_K)
        total += tl.histogram(expert, BINS, mask=here)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), total)


@jit()
def _write_table(
    table: tl.tensor, tiles: tl.tensor, totals: tl.tensor, starts: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The programs share out the tiles. One past the last expert's has no rows."""
    needed = tl.cdiv(totals, TILE)
    ends = tl.cumsum(needed, 0)
    for at in range(tl.program_id(0) * BLOCK, tiles, tl.num_programs(0) * BLOCK):
        tile = at + tl.arange(0, BLOCK)
        expert = tl.minimum(tl.sum((ends[None, :] <= tile[:, None]).to(tl.int32), 1), totals.shape[0] - 1)
        row = tl.gather(starts - (ends - needed) * TILE, expert, 0) + tile * TILE
        count = tl.minimum(tl.gather(starts + totals, expert, 0) - row, TILE)
        tl.store(table + 4 * tile, expert, mask=tile < tiles)
        tl.store(table + 4 * tile + 1, row, mask=tile < tiles)
        tl.store(table + 4 * tile + 2, tl.maximum(count, 0), mask=tile < tiles)


@jit(varying=("first_expert", "rows", "chunk", "tiles"))
def _sort_kernel(
    ids: View,
    counts: tl.tensor | None,
    index: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    first_expert: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    SWEEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    start = tl.program_id(0) * chunk
    end = tl.minimum(start + chunk, rows)
    # Each expert's rows in all the chunks, and in those before this one.
    totals, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    if counts is None:
        for at in range(0, rows, SWEEP):
            everyone = at + tl.arange(0, SWEEP)
            their_expert, counted = local_experts(ids, everyone, rows, first_expert, EXPERTS, TOP_K)
            totals += tl.histogram(their_expert, BINS, mask=counted)
            earlier += tl.histogram(their_expert, BINS, mask=counted & (everyone < start))
    else:
        for at in range(0, tl.num_programs(0), SWEEP):
            chunks = at + tl.arange(0, SWEEP)[:, None]
            part = tl.load(counts + chunks * BINS + tl.arange(0, BINS), mask=chunks < tl.num_programs(0), other=0)
            totals += tl.sum(part, 0)
            earlier += tl.sum(tl.where(chunks < tl.program_id(0), part, 0), 0)
    starts = tl.cumsum(totals, 0) - totals
    _write_table(table, tiles, totals, starts, TILE, 16)

    free, places = starts + earlier, tl.arange(0, BLOCK)
    for at in range(start, end, BLOCK):
        routed = at + places
        expert, here = local_experts(ids, routed, end, first_expert, EXPERTS, TOP_K)
        ahead = (tl.where(here, expert, -1)[None, :] == expert[:, None]) & (places[None, :] < places[:, None])
        row = tl.gather(free, expert, 0) + tl.sum(ahead.to(tl.int32), 1)
        tl.store(index + routed, tl.where(here, row, -1), mask=routed < end)
        tl.store(tokens + row, routed // TOP_K, mask=here)
        free += tl.histogram(expert, BINS, mask=here)


def unsorted(ids: torch.Tensor) -> Schedule:
    return Schedule(ids.numel(), view(ids), ids.new_empty(ids.numel(), dtype=torch.int32))


def sort(ids: torch.Tensor, layer: Layer, tile: int, chain: Chain) -> Schedule:
    """Tiles of up to `tile` rows."""
    rows, top_k, experts = ids.numel(), ids.shape[1], layer.local_experts
    tiles = min(rows, (rows + experts * (tile - 1)) // tile)
    index, table, tokens = (ids.new_empty(size, dtype=torch.int32) for size in (rows, 4 * tiles, rows))
    chunk = ceil_div(rows, _MAX_CHUNKS * _BLOCK) * _BLOCK
    chunks, bins = ceil_div(rows, chunk), max(next_power_of_2(experts), 64)
    sizes = layer.first_expert, rows, chunk
    counts, sweep = None, _COUNTED_BY_ALL // 2
    if rows > _COUNTED_BY_ALL:
        counts, sweep = ids.new_empty((chunks, bins), dtype=torch.int32), max(8192 // bins, 1)
        _count_kernel[(chunks,)](view(ids), counts, *sizes, experts, top_k, bins, 8 * _BLOCK, **chain.next())
    _sort_kernel[(chunks,)](
        *(view(ids), counts, index, table, tokens, *sizes, tiles),
        *(experts, top_k, tile, bins, _BLOCK, sweep),
        **chain.next(),
    )
    return Schedule(tiles, view(ids), index, table, tokens)
