"""Keeping requests that reach outside the cache from a library that would follow them there."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.attention.triton.bounds import in_cache, load_lengths
from tokenspeed_kernel.ops.attention.triton.operands import UNLIMITED
from tokenspeed_kernel.ops.triton_support import jit, launching, tl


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
