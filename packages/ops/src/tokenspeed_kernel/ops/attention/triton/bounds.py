"""Reading offsets, lengths and page ids. No host has checked them, so each is held to its tensor here.

An offset counts as no lower than 0 and the offsets before it, and as no higher than its tensor's number of rows.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.operands import UNLIMITED
from tokenspeed_kernel.ops.triton_support import jit, tl

_LONGEST = tl and tl.constexpr(UNLIMITED)


@jit()
def _rows_of(
    offsets: tl.tensor, request: tl.tensor, batch: tl.tensor, rows: tl.tensor, some: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first row and its count of them. Request -1 is the padding in front, and `batch` that behind."""
    highest = some * 0
    end = tl.load(offsets + request + 1, mask=request < batch, other=rows)
    for first in range(0, request + 1, some.shape[0]):
        highest = tl.maximum(highest, tl.load(offsets + first + some, mask=first + some <= request, other=0))
    start = tl.minimum(tl.max(highest, 0), rows)
    return start, tl.minimum(tl.maximum(end, start), rows) - start


@jit()
def ragged_tile(
    offsets: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    some: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's request, that request's first token and token count, and the tile's number within it.

    A token has GROUP rows. Request b owns the tiles from `offsets[b] * GROUP // ROWS + b + 1` on, which wastes at most
    one program a request and needs no running sum. `some` is an `arange`: so many offsets are read at once.
    """
    later = some * 0 + batch + 1
    for first in range(0, batch + 1, some.shape[0]):
        offset = tl.minimum(tl.maximum(tl.load(offsets + first + some, mask=first + some <= batch, other=0), 0), tokens)
        # No request from this one on starts before this offset. So it bounds the first that starts after the tile.
        later = tl.minimum(later, tl.maximum(first + some, tile - offset * GROUP // ROWS))
    request = tl.min(later, 0) - 1
    start, count = _rows_of(offsets, request, batch, tokens, some)
    return request, start, count, tile - (start * GROUP // ROWS + request + 1)


@jit()
def ragged_keys(
    offsets: tl.tensor, request: tl.tensor, batch: tl.tensor, rows: tl.tensor, some: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first row of keys, and their count. The padding has none."""
    origin, count = _rows_of(offsets, request, batch, rows, some)
    return origin, tl.where((request >= 0) & (request < batch), count, 0)


@jit()
def load_lengths(
    lengths: tl.tensor, request: tl.tensor, batch: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's length, which places its queries, and how many of those keys the page table has room for."""
    length = tl.maximum(tl.load(lengths + request, mask=(request >= 0) & (request < batch), other=0), 0)
    return tl.minimum(length, _LONGEST), tl.minimum(length, capacity)


@jit()
def in_cache(page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """As an unsigned number, a negative id is past the end."""
    return page.to(tl.uint32) < tl.cast(pages, tl.uint32)
