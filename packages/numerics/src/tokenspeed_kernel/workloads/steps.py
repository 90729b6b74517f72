"""The batches that a warm-up runs, and the index tensors of each in the forms that engines pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, product

import attrs
import torch
from torch import Tensor

from tokenspeed_kernel.ops.tensors import ceil_div

# Triton compiles a kernel for each dtype of an index tensor, and for whether it starts on 16 bytes. "rows" are those of
# one int32 buffer, whose starts follow the batch size. The others are positions and slots in tensors of their own.
INDEX_FORMS = ("rows", "int32", "int64")
_EVERY_SIZE_TO = 256


@attrs.frozen
class Batch:
    phase: str
    """One of "decode", "prefill" and "extend", which is a prefill after cached tokens."""
    requests: int
    tokens: int
    cached: int = 0
    """The tokens that each request has before these."""

    @property
    def lengths(self) -> list[int]:
        """Each request's new tokens."""
        each, longer = divmod(self.tokens, self.requests)
        return [each + 1] * longer + [each] * (self.requests - longer)

    @property
    def longest(self) -> int:
        return ceil_div(self.tokens, self.requests)


class Step:
    """A batch's index tensors. All requests read the same pages, so the cache stays small."""

    def __init__(self, batch: Batch, page_size: int, device: torch.device, form: str = INDEX_FORMS[0]) -> None:
        def int32(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32).to(device)

        self.batch, lengths = batch, [batch.cached + length for length in batch.lengths]
        self.host_offsets = [0, *accumulate(batch.lengths)]
        self.offsets = int32(self.host_offsets)
        pages = torch.arange(ceil_div(max(lengths), page_size), dtype=torch.int32)
        self.page_table = pages.repeat(batch.requests, 1).to(device)

        rows = torch.arange(batch.tokens, dtype=torch.int32).repeat(4, 1)
        rows[3, : batch.requests] = torch.tensor(lengths)
        _, self.positions, self.slots, last = rows.to(device)
        self.lengths = last if form == "rows" and batch.phase == "decode" else int32(lengths)
        if form != "rows":
            self.positions = self.slots = self.slots.to(getattr(torch, form), copy=True)


def token_counts(most: int) -> list[int]:
    """A count from every range in which no kernel changes, with and without a multiple of 16 for a stride.

    Tiles have multiples of 16 rows, and of 64 beyond small batches, so each first and last count of a tile is there.
    """
    ends = [*range(_EVERY_SIZE_TO, 4 * _EVERY_SIZE_TO, 16), *range(4 * _EVERY_SIZE_TO, most, 64)]
    counts = {*range(1, _EVERY_SIZE_TO), *ends, *(end + 1 for end in ends), most, most - 4, most - 8}
    return sorted(count for count in counts if 1 <= count <= most)


def ragged_batches(most_requests: int, most_tokens: int, context: int) -> Iterator[Batch]:
    """Prefills and extends on both sides of each power of two, in their requests and in their mean length."""
    for requests in _edges(min(most_requests, most_tokens)):
        means = _edges(most_tokens // requests)
        totals = {requests * mean + extra for mean in means for extra in (0, mean & (mean - 1) == 0)}
        for tokens in sorted(total for total in totals if total <= most_tokens):
            yield Batch("prefill", requests, tokens)
            yield Batch("extend", requests, tokens, cached=min(context, most_tokens // requests))


def prefixed_batches(most_requests: int, most_tokens: int) -> Iterator[Batch]:
    """An extend in each class of requests, new tokens and cached tokens, for kernels that know all three."""
    for requests in _class_starts(min(most_requests, most_tokens)):
        for new, cached in product(_class_starts(most_tokens // requests), repeat=2):
            yield Batch("extend", requests, requests * new, cached)


def _class_starts(most: int) -> list[int]:
    return [1, *(2**power + 1 for power in range((most - 1).bit_length()))] if most else []


def _edges(most: int) -> list[int]:
    edges = {most, *(2**power + extra for power in range(most.bit_length()) for extra in (0, 1))}
    return sorted(edge for edge in edges if 1 <= edge <= most)
