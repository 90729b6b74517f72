"""The opt-in checks of what offsets, lengths and page tables hold. They copy these to the host, and so wait for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tokenspeed_kernel.ops.attention.formats import offsets_fault
from tokenspeed_kernel.ops.core.arguments import Call
from tokenspeed_kernel.ops.tensors import is_capturing
from tokenspeed_kernel.platform import env_flag

switch = ContextVar("debug_attention", default=env_flag("TOKENSPEED_KERNEL_DEBUG_ATTENTION"))  # noqa: B039


@contextmanager
def debug_attention(enabled: bool = True) -> Iterator[None]:
    """In this thread or task, have the attention ops check offsets, lengths and page ids, except in graph capture."""
    token = switch.set(bool(enabled))
    try:
        yield
    finally:
        switch.reset(token)


def is_on() -> bool:
    return switch.get()


def outside_graphs(hook: Callable[[Call], None]) -> Callable[[Call], None]:
    """An op's `check_values`, which a CUDA graph could not capture."""
    return lambda call: None if is_capturing(call.q) else hook(call)


def lengths_between(op: str, call: Call, name: str, tensor: str, maximum: str) -> torch.Tensor:
    """Check the offsets `name` into the rows of `tensor`, and return the requests' lengths on the host."""
    offsets = _on_host(getattr(call, name))
    if fault := offsets_fault(offsets.tolist(), len(getattr(call, tensor)), tensor):
        raise ValueError(f"{op}: {name} {fault}")
    lengths = offsets.diff()
    _check_maximum(op, call, name, lengths, maximum)
    return lengths


def check_copy(op: str, name: str, copy: torch.Tensor, source: str, expected: torch.Tensor) -> None:
    copy, expected = _on_host(copy), _on_host(expected)
    if (i := _first(copy != expected)) is not None:
        raise ValueError(f"{op}: {name}[{i}] is {int(copy[i])}, but {source} gives {int(expected[i])}")


def check_pages(op: str, call: Call, cache: str, q_lens: torch.Tensor | int) -> None:
    """Check `cache_seqlens`, `cache_leftpad`, and the id of every page that holds a key which some query sees."""
    lengths = _on_host(call.cache_seqlens)
    table = torch.arange(len(lengths), device="cpu")[:, None] if call.page_table is None else _on_host(call.page_table)
    (pages, page_size), width = getattr(call, cache).shape[:2], table.shape[1]
    if (i := _first(lengths < 0)) is not None:
        raise ValueError(f"{op}: cache_seqlens[{i}] is {int(lengths[i])}, which is negative")
    if (i := _first(lengths > width * page_size)) is not None:
        room = f"a row of page_table holds {width * page_size} keys ({width} pages of {page_size})"
        if call.page_table is None:
            room = f"{cache} holds {page_size} keys for each request"
        raise ValueError(f"{op}: cache_seqlens[{i}] is {int(lengths[i])}, but {room}")
    _check_maximum(op, call, "cache_seqlens", lengths, "max_seqlen_k")

    ends = lengths * (q_lens > 0)
    page_starts = torch.arange(width, device="cpu") * page_size
    in_use = page_starts < ends[:, None]
    if (leftpad := getattr(call, "cache_leftpad", None)) is not None:
        firsts = _on_host(leftpad)
        if (i := _first((firsts < 0) | (firsts > lengths))) is not None:
            raise ValueError(
                f"{op}: cache_leftpad[{i}] is {int(firsts[i])}, but must lie between 0 and cache_seqlens[{i}], "
                f"which is {int(lengths[i])} and counts the padding"
            )
        in_use &= (page_starts + page_size > firsts[:, None]) & (firsts < lengths)[:, None]
    if call.window_left >= 0:
        in_use &= page_starts + page_size > (lengths - q_lens - call.window_left)[:, None]
    if (i := _first((in_use & ((table < 0) | (table >= pages))).flatten())) is not None:
        request, column = divmod(i, width)
        raise ValueError(
            f"{op}: page_table[{request}, {column}] is {int(table[request, column])}, but {cache} has {pages} pages"
        )


def check_tree(op: str, call: Call) -> None:
    """In each request that has keys, a node must see itself and no later node, since ancestors come first."""
    mask, nodes = call.tree_mask.cpu(), call.max_seqlen_q
    wrong = mask.triu() != torch.eye(nodes, dtype=torch.bool, device="cpu")
    for request, row, column in (wrong & (_on_host(call.cache_seqlens) > 0)[:, None, None]).nonzero()[:1].tolist():
        fault = "False, but a node sees itself" if row == column else "True, but a node's ancestors come before it"
        raise ValueError(f"{op}: tree_mask[{request}, {row}, {column}] is {fault}")


def _check_maximum(op: str, call: Call, name: str, lengths: torch.Tensor, maximum: str) -> None:
    if (i := _first(lengths > min(stated := getattr(call, maximum), 2**31))) is not None:
        raise ValueError(f"{op}: {name} gives request {i} {int(lengths[i])} tokens, but {maximum} is {stated}")


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().long()


def _first(faults: torch.Tensor) -> int | None:
    return int(faults.nonzero()[0]) if faults.any() else None
