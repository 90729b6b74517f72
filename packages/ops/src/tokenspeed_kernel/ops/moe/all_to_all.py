"""Expert parallelism over a process group: send tokens to their experts, run a kernel there, and sum the replies.

A token travels once to each rank that owns any of its experts, as one row of bytes that holds its values, weights and
ids. That rank replies with one row: the weighted sum over its own experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tokenspeed_kernel.ops.moe.binding import OP
from tokenspeed_kernel.ops.moe.layer import Layer, owner_of
from tokenspeed_kernel.ops.tensors import ceil_div, is_capturing, on_device_of

_ALIGNMENT = 16  # of each field of a message, as vector loads need


def exchange(
    call: dict[str, Any], layer: Layer, kernel: Callable[..., Any], overlap_fn: Callable[[], object] | None
) -> torch.Tensor:
    """The whole layer's result for this rank's tokens. Every rank must call it, with or without tokens."""
    group, x, ids = call["plan"]["process_group"], call["x"].detach(), call["topk_ids"]
    ranks, capacity = _checked_ranks(group, layer), call["max_num_tokens_per_gpu"]
    tokens, hidden = x.shape
    if capacity is not None and tokens > capacity:
        raise ValueError(f"{OP}: x has {tokens} tokens, which is more than max_num_tokens_per_gpu={capacity}")
    if capacity is None and is_capturing(x):
        raise ValueError(f"{OP}: to capture an all-to-all in a graph, fix its size with max_num_tokens_per_gpu")

    ids = ids.where((ids >= 0) & (ids < layer.experts), -1).int()
    owners = owner_of(ids, layer.experts, ranks)
    is_owner = owners == torch.arange(ranks, device=x.device)[:, None, None]  # [ranks, T, top_k]
    is_wanted = is_owner.any(2)
    message = _Message(x.dtype, hidden, layer.routing.top_k)
    fields = x, call["topk_weights"].detach(), ids

    with on_device_of(x):
        if capacity is None:
            token = is_wanted.nonzero()[:, 1]  # by rank, then by token
            counts = is_wanted.sum(1)
            theirs = torch.empty_like(counts)
            dist.all_to_all_single(theirs, counts, group=group)
            sent, received = torch.stack([counts, theirs]).tolist()
            outbox = message.pack(*(field[token] for field in fields))
        else:
            # Token t has row t of every rank's part. Where it is not wanted, the row has zeros and names no expert.
            sent = received = [capacity] * ranks
            outbox = message.blank(ranks * capacity, x.device)
            parts = outbox.view(ranks, capacity, message.size)[:, :tokens]
            torch.where(is_wanted[:, :, None], message.pack(*fields), parts, out=parts)

        inbox = outbox.new_empty(sum(received), message.size)
        transfer = dist.all_to_all_single(inbox, outbox, received, sent, group=group, async_op=True)
        if overlap_fn is not None:
            overlap_fn()
        transfer.wait()
        rows, weights, ids = message.fields(inbox)
        local = {"x": rows, "router_logits": None, "topk_weights": weights, "topk_ids": ids}
        sizes = {"num_tokens_global": None, "max_num_tokens_per_gpu": None}
        answers = kernel(**call | local | sizes).detach().contiguous() if len(rows) else x.new_empty(0, hidden)
        replies = x.new_empty(sum(sent), hidden)
        dist.all_to_all_single(replies, answers, sent, received, group=group)

    # Rank by rank, and no token twice in one step, so that the order of the sum is fixed.
    total: torch.Tensor = x.new_zeros(x.shape, dtype=torch.float32)
    if capacity is None:
        for reply, places in zip(replies.split(sent), token.split(sent), strict=True):
            total[places] += reply
    else:
        for reply in replies.view(ranks, capacity, hidden):
            total += reply[:tokens]
    return total.to(x.dtype)


class _Message:
    """The layout of one token's row of bytes: x, then float32 weights, then int32 ids."""

    def __init__(self, dtype: torch.dtype, hidden: int, top_k: int) -> None:
        self._spans: list[tuple[torch.dtype, int, int]] = []
        self.size = 0
        for kind, width in (dtype, hidden), (torch.float32, top_k), (torch.int32, top_k):
            self._spans.append((kind, self.size // kind.itemsize, width))
            self.size += ceil_div(width * kind.itemsize, _ALIGNMENT) * _ALIGNMENT

    def fields(self, rows: torch.Tensor) -> list[torch.Tensor]:
        return [rows.view(kind).narrow(1, start, width) for kind, start, width in self._spans]

    def blank(self, count: int, device: torch.device) -> torch.Tensor:
        rows = torch.zeros(count, self.size, dtype=torch.uint8, device=device)
        self.fields(rows)[2].fill_(-1)
        return rows

    def pack(self, *values: torch.Tensor) -> torch.Tensor:
        rows = values[0].new_empty(len(values[0]), self.size, dtype=torch.uint8)
        for field, value in zip(self.fields(rows), values, strict=True):
            field.copy_(value)
        return rows


def _checked_ranks(group: Any, layer: Layer) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(f"{OP}: a2a_backend='torch' needs a process group; call torch.distributed.init_process_group")
    ranks, rank = layer.ranks, layer.rank
    if (dist.get_rank(group), dist.get_world_size(group)) != (rank, ranks):
        raise ValueError(
            f"{OP}: w has ep_rank={rank} and ep_size={ranks}, but this process is rank {dist.get_rank(group)} "
            f"of {dist.get_world_size(group)} in the plan's process group"
        )
    return ranks
