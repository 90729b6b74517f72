"""A paged cache as pages of one token, and the list of those that each request sees.

aiter's decode kernels load whole pages, and give the unwritten slots a weight of 0, which a NaN there survives. They
also limit the page size, and follow the ids of pages before a window. With a page for each token they do none of that.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.triton_support import jit, launching, tl

_PROGRAMS, _BLOCK = 8, 512


class Slots(NamedTuple):
    """Token t of page p lies `(p * per_page + t * per_token) * stride` elements into the cache."""

    page_size: int
    per_page: int
    per_token: int
    stride: int
    total: int

    @classmethod
    def of(cls, cache: torch.Tensor) -> Slots:
        pages, size = cache.shape[:2]
        page_stride, token_stride = cache.stride(0) * (pages > 1), cache.stride(1) * (size > 1)
        stride = math.gcd(page_stride, token_stride) or cache.shape[3]
        per_page, per_token = page_stride // stride, token_stride // stride
        return cls(size, per_page, per_token, stride, (pages - 1) * per_page + (size - 1) * per_token + 1)

    def view(self, cache: torch.Tensor) -> torch.Tensor:
        """[slots, 1, heads, channels]"""
        strides = (self.stride, self.stride, *cache.stride()[2:])
        return cache.detach().as_strided((self.total, 1, *cache.shape[2:]), strides)

    def fill(
        self, ids: torch.Tensor, starts: torch.Tensor, counts: torch.Tensor, table: torch.Tensor, lengths: torch.Tensor
    ) -> None:
        """Write the slots of request r's last `counts[r]` tokens to `ids`, from `starts[r]` on.

        `lengths` are screened. A request with fewer tokens gets slot 0 for the rest.
        """
        sizes = table.stride(0), self.page_size, self.per_page, self.per_token
        with launching(ids):
            _slots_kernel[len(lengths), _PROGRAMS](ids, starts, counts, table, lengths, *sizes, _BLOCK)


@jit(varying=("table_stride",))
def _slots_kernel(
    ids: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    table_stride: int,
    page_size: int,
    per_page: int,
    per_token: int,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    count, length = tl.load(counts + request), tl.load(lengths + request)
    ids += tl.load(starts + request)
    table += request.to(tl.int64) * table_stride
    for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        index = first + tl.arange(0, BLOCK)
        position = length - count + index
        real = (index < count) & (position >= 0)
        page = tl.load(table + position // page_size, mask=real, other=0)
        slot = tl.where(real, page * per_page + position % page_size * per_token, 0)
        tl.store(ids + index, slot, mask=index < count)
