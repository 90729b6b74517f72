"""Reading offsets, lengths and page ids. No host has checked them, so each is held to its tensor here.

They may be int32 or int64, and come out as int32. An offset counts as no lower than 0 and the offsets before it,
and as no higher than its tensor's number of rows. `screened_lengths` keeps requests that reach outside the cache from a
library that would follow them there.
"""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.triton_support import jit, launching, tl

# A distance that no request reaches, and that can be added to a position without overflow.
UNLIMITED = 2**30 - 2**10
_LONGEST = tl and tl.constexpr(UNLIMITED)


@jit()
def narrow(index: tl.tensor) -> tl.tensor:
    """An index as int32. One that does not fit stays negative, or past the end of everything."""
    if index.dtype == tl.int64:
        index = tl.minimum(tl.maximum(index, -1), 2147483647).to(tl.int32)
    return index


@jit()
def _rows_of(
    offsets: tl.tensor, request: tl.tensor, batch: tl.tensor, rows: tl.tensor, some: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first row and its count of them. Request -1 is the padding in front, and `batch` that behind."""
    highest = some * 0
    end = narrow(tl.load(offsets + request + 1, mask=request < batch, other=rows))
    for first in range(0, request + 1, some.shape[0]):
        highest = tl.maximum(highest, narrow(tl.load(offsets + first + some, mask=first + some <= request, other=0)))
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
        offset = narrow(tl.load(offsets + first + some, mask=first + some <= batch, other=0))
        offset = tl.minimum(tl.maximum(offset, 0), tokens)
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
    length = tl.maximum(narrow(tl.load(lengths + request, mask=(request >= 0) & (request < batch), other=0)), 0)
    return tl.minimum(length, _LONGEST), tl.minimum(length, capacity)


@jit()
def first_key(leftpad: tl.tensor | None, request: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """Where a request's keys start, which may be past their end."""
    if leftpad is None:
        return 0
    else:
        return load_lengths(leftpad, request, batch, _LONGEST)[0]


@jit()
def in_cache(page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """As an unsigned number, a negative id is past the end."""
    return narrow(page).to(tl.uint32) < tl.cast(pages, tl.uint32)


def screened_lengths(
    cache: torch.Tensor, table: torch.Tensor, lengths: torch.Tensor, window_left: int = -1
) -> torch.Tensor:
    """`lengths`, with 0 for a request that passes its row of the table or names a page that the cache lacks.

    With a window, only the pages that a request's last token sees count. The wrapper must compute the others itself.
    """
    (pages, page_size), screened = cache.shape[:2], torch.empty_like(lengths)
    capacity = min(table.shape[1] * page_size, UNLIMITED)
    reach = UNLIMITED if window_left < 0 else min(window_left + 1, UNLIMITED)
    with launching(lengths):
        _screen_kernel[(len(lengths),)](screened, lengths, table, table.stride(0), capacity, pages, reach, page_size)
    return screened


@jit(varying=("table_stride", "capacity", "pages", "reach"))
def _screen_kernel(
    screened: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    reach: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    length, end = load_lengths(lengths, request, tl.num_programs(0), capacity)
    row, columns = table + request.to(tl.int64) * table_stride, tl.cdiv(end, PAGE)
    faults = tl.zeros((1024,), tl.int32) + (length - end)
    for first in range(tl.maximum(length - reach, 0) // PAGE, columns, 1024):
        column = first + tl.arange(0, 1024)
        faults = tl.where(in_cache(tl.load(row + column, mask=column < columns, other=0), pages), faults, 1)
    tl.store(screened + request, tl.where(tl.max(faults) == 0, length, 0))
