"""Page tables in the forms that the peers take. Ours see one as wide as the context limit."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from scoreboard.row import Operands


def shuffled_table(lengths: Sequence[int], page_size: int, width: int, device: torch.device | str) -> torch.Tensor:
    """A table over just as many pages as the requests fill."""
    counts = [-(-length // page_size) for length in lengths]
    table = torch.zeros(len(lengths), width, dtype=torch.int32, device=device)
    used = torch.arange(width, device=device) < torch.tensor(counts, device=device)[:, None]
    return table.masked_scatter_(used, torch.randperm(sum(counts), dtype=torch.int32, device=device))


def cut_table(x: Operands, page_size: int) -> torch.Tensor:
    """As wide as the longest request."""
    table: torch.Tensor = x["page_table"][:, : -(-int(x["cache_seqlens"].max()) // page_size)]
    return table.clone(memory_format=torch.contiguous_format)


def page_lists(x: Operands, page_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As FlashInfer takes it: each request's offset, the page ids, and the fill of each last page."""
    table, lengths = x["page_table"], x["cache_seqlens"]
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), table[used], (lengths - 1) % page_size + 1


def paged(
    tensors: Sequence[torch.Tensor], offsets: Sequence[int], page_size: int
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Tensors of [tokens, heads, size] as caches with shuffled pages, and their table."""
    lengths, device = [end - start for start, end in itertools.pairwise(offsets)], tensors[0].device
    table = shuffled_table(lengths, page_size, -(-max(lengths) // page_size), device)
    slots = (table[:, :, None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    slots = torch.cat([own[:length] for own, length in zip(slots, lengths, strict=True)])
    pages, caches = sum(-(-length // page_size) for length in lengths), []
    for tensor in tensors:
        stored = tensor.view(torch.uint8)  # FP8 cannot be indexed
        cache = stored.new_zeros(pages, page_size, *stored.shape[1:])
        cache.flatten(0, 1)[slots] = stored
        caches.append(cache.view(tensor.dtype))
    return caches, table
