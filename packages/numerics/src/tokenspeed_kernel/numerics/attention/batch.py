"""The requests in a kernel's keyword arguments, whichever attention op they are for."""

import itertools
from collections.abc import Sequence

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.memory import bits

OFFSETS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv")


def by_request(inputs: Inputs) -> list[str]:
    """The names of the tensors that have one entry for each request."""
    names = ("page_table", "cache_seqlens", "cache_leftpad", "tree_mask")
    scales = [name for name in inputs if name.endswith("_scale") and getattr(inputs[name], "ndim", 0) == 2]
    return [name for name in names if inputs.get(name) is not None] + scales


def page_table(inputs: Inputs) -> torch.Tensor:
    """The given one, or the one that None stands for."""
    table, lengths = inputs["page_table"], inputs["cache_seqlens"]
    return torch.arange(len(lengths), device=lengths.device)[:, None] if table is None else table


def _spans(offsets: torch.Tensor) -> list[range]:
    return [range(*span) for span in itertools.pairwise(offsets.tolist())]


def _key_offsets(inputs: Inputs) -> torch.Tensor:
    offsets: torch.Tensor = inputs["cu_seqlens" if "cu_seqlens" in inputs else "cu_seqlens_kv"]
    return offsets


def query_rows(inputs: Inputs) -> list[range]:
    """Each request's rows of `q.flatten(0, -3)`."""
    if (offsets := inputs.get("cu_seqlens", inputs.get("cu_seqlens_q"))) is not None:
        return _spans(offsets)
    q_len = inputs["q"].shape[1] if "kv_cache" in inputs else inputs["max_seqlen_q"]
    return [range(request * q_len, (request + 1) * q_len) for request in range(len(inputs["cache_seqlens"]))]


def key_rows(inputs: Inputs) -> list[range]:
    """Each request's rows of k, or its positions in a cache."""
    if "page_table" in inputs:
        return [range(length) for length in inputs["cache_seqlens"].tolist()]
    return _spans(_key_offsets(inputs))


def keys_and_values(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    if "kv_cache" in inputs:
        return inputs["kv_cache"], inputs["kv_cache"][..., : inputs["kv_lora_rank"]]
    return (inputs["k"], inputs["v"]) if "k" in inputs else (inputs["k_cache"], inputs["v_cache"])


def key_index(
    inputs: Inputs, requests: Sequence[int], positions: range
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """An index into the stored keys or values that gives [requests, positions, Hkv, D], and which of them are missing.

    A key is missing if it is left padding, or lies past its row of the page table or in a page that the cache lacks.
    """
    device = inputs["q"].device
    chosen, at = torch.tensor(requests, device=device), torch.arange(positions.start, positions.stop, device=device)
    if "page_table" not in inputs:
        rows = _key_offsets(inputs)[chosen, None] + at
        return (rows,), torch.zeros_like(rows, dtype=torch.bool)
    (count, page_size), table = keys_and_values(inputs)[0].shape[:2], page_table(inputs)
    pages = table[chosen[:, None], (at // page_size).clamp_max(table.shape[1] - 1)].long()
    missing = (pages < 0) | (pages >= count) | (at >= table.shape[1] * page_size)
    index = pages.masked_fill(missing, 0), at % page_size
    if "cache_leftpad" in inputs:
        missing |= at < inputs["cache_leftpad"][chosen, None]
    return index, missing


def _take(tensor: torch.Tensor, spans: Sequence[range]) -> torch.Tensor:
    return torch.cat([bits(tensor[span.start : span.stop]) for span in spans]).view(tensor.dtype)


def with_lengths(inputs: Inputs, q_lens: Sequence[int], kv_lens: Sequence[int]) -> Inputs:
    """The same call with these lengths, and the hints that go with them."""
    q_offsets, kv_offsets = ([0, *itertools.accumulate(lengths)] for lengths in (q_lens, kv_lens))
    listed = dict(zip(OFFSETS, (q_offsets, q_offsets, kv_offsets), strict=True)) | {"cache_seqlens": list(kv_lens)}
    changed: Inputs = {name: inputs[name].new_tensor(values) for name, values in listed.items() if name in inputs}
    changed |= {"cu_seqlens_cpu": q_offsets} | dict.fromkeys(("max_seqlen", "max_seqlen_q"), max(q_lens))
    changed |= dict.fromkeys(("max_seqlen_k", "max_seqlen_kv"), max(kv_lens))
    return {name: changed.get(name, value) for name, value in inputs.items()}


def select(inputs: Inputs, requests: Sequence[int]) -> Inputs:
    """A call of only these requests, which may repeat. It has no `out`, and shares a cache that has a page table."""
    rows, keys = ([spans[request] for request in requests] for spans in (query_rows(inputs), key_rows(inputs)))
    chosen = with_lengths(inputs, [len(span) for span in rows], [len(span) for span in keys])
    chosen.pop("out", None)
    q = inputs["q"]
    chosen["q"] = _take(q.flatten(0, -3), rows).view(-1, *q.shape[1:])
    chosen |= {name: inputs[name][list(requests)] for name in by_request(inputs)}
    if "page_table" not in inputs:
        return chosen | {name: _take(inputs[name], keys) for name in ("k", "v")}
    if inputs["page_table"] is None:  # Indexing keeps the order of the axes in memory.
        caches = inputs.keys() & {"k_cache", "v_cache", "kv_cache"}
        return chosen | {name: bits(inputs[name])[list(requests)].view(inputs[name].dtype) for name in caches}
    width = -(-chosen["max_seqlen_k"] // keys_and_values(inputs)[0].shape[1])
    return chosen | {"page_table": chosen["page_table"][:, :width]}
