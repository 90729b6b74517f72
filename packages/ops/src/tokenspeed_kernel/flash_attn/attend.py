"""The choice of an attention op for each layout of queries and keys. Results are the ops': [tokens, heads, ...]."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.flash_attn.arguments import Options
from tokenspeed_kernel.ops.attention import (
    debug,
    mha_decode_with_kvcache,
    mha_extend_with_kvcache,
    mha_prefill,
    mla_prefill,
)

# Decode suits a request with up to so many queries, and pairs of query and head on each KV head.
_DECODE_QUERIES, _DECODE_ROWS = 8, 32


class Batch(NamedTuple):
    """[batch, length, heads, size], or with `offsets` [tokens, heads, size]."""

    data: torch.Tensor
    offsets: torch.Tensor | None
    longest: int

    @property
    def rows(self) -> torch.Tensor:
        return self.data.flatten(0, 1) if self.offsets is None else self.data


class Cache(NamedTuple):
    """Without a table, request b has page b. Its keys lie from `leftpad` to `lengths`."""

    k: torch.Tensor
    v: torch.Tensor
    table: torch.Tensor | None
    lengths: torch.Tensor
    leftpad: torch.Tensor | None = None


def capacity(k_cache: torch.Tensor, table: torch.Tensor | None) -> int:
    """The most keys that a request can have."""
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def _even_offsets(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    batch, length = x.shape[:2]
    if length == 0:
        return torch.zeros(batch + 1, dtype=torch.int32, device=device)
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device)


def padded(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options) -> Any:
    """Tensors of [batch, length, heads, size]. Keys of another length than the queries are often a cache."""
    batch, length = k.shape[:2]
    if q.shape[1] != length:
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
        return cached(Batch(q, None, q.shape[1]), Cache(k, v, None, lengths), length, options)
    offsets = _even_offsets(q, q.device), _even_offsets(q, "cpu")
    return mha_prefill(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, length, **options._asdict())


def ragged(q: Batch, k: Batch, v: torch.Tensor, used: torch.Tensor | None, options: Options) -> Any:
    """Both have offsets. With `used`, only so many of each request's keys count."""
    assert q.offsets is not None and k.offsets is not None
    keywords = options._asdict()
    is_self_attention = used is None and q.offsets is k.offsets and q.data.shape[0] == k.data.shape[0]
    if is_self_attention and (torch.compiler.is_compiling() or not debug.is_on()):
        # Kernels only plan by the host's offsets, and obey the device's. `debug_attention` would compare the two.
        unknown = torch.zeros(q.offsets.shape, dtype=torch.int32, device="cpu")
        return mha_prefill(q.data, k.data, v, q.offsets, unknown, q.longest, **keywords)
    if used is None and keywords.pop("window_right") < 0:
        if options.softmax_scale is None:
            keywords["softmax_scale"] = max(q.data.shape[-1], 1) ** -0.5
        return mla_prefill(q.data, k.data, v, q.offsets, k.offsets, q.longest, k.longest, **keywords)
    # Each row of the keys is a page of one token.
    columns = torch.arange(min(k.longest, k.data.shape[0]), dtype=torch.int32, device=v.device)
    lengths = k.offsets.diff() if used is None else used
    return cached(q, Cache(k.data[:, None], v[:, None], k.offsets[:-1, None] + columns, lengths), k.longest, options)


def cached(q: Batch, cache: Cache, longest_k: int, options: Options) -> Any:
    rows, batch = q.rows, cache.lengths.shape[0]
    if q.offsets is None:
        few_rows = q.longest * rows.shape[1] <= _DECODE_ROWS * cache.k.shape[2]
        if q.longest == 1 or (0 < q.longest <= _DECODE_QUERIES and few_rows):
            return _decode(rows, q.longest, cache, longest_k, options)
    elif q.longest == 1 and rows.shape[0] == batch:
        return _decode_ragged(rows, q.offsets, cache, longest_k, options)
    offsets = _even_offsets(q.data, rows.device) if q.offsets is None else q.offsets
    operands = rows, offsets, None, cache.k, cache.v, cache.table, cache.lengths
    return mha_extend_with_kvcache(*operands, q.longest, longest_k, cache_leftpad=cache.leftpad, **options._asdict())


def _decode(q: torch.Tensor, length: int, cache: Cache, longest_k: int, options: Options) -> Any:
    keywords = options._asdict()
    if length == 1:  # No key follows a lone query, and more kernels take the causal mask.
        keywords.update(is_causal=True, window_right=-1)
    operands = q, cache.k, cache.v, cache.table, cache.lengths
    return mha_decode_with_kvcache(*operands, longest_k, length, cache_leftpad=cache.leftpad, **keywords)


def _decode_ragged(q: torch.Tensor, offsets: torch.Tensor, cache: Cache, longest_k: int, options: Options) -> Any:
    """If q ends in padding, some request has no query, and those after it are not in the rows of their numbers."""
    batch = q.shape[0]
    if batch <= 1:
        return _decode(q, 1, cache, longest_k, options)
    bits = q.view(torch.uint8) if q.itemsize == 1 else q  # Not every device can index FP8.
    by_request = bits.index_select(0, offsets[:-1].clamp(0, batch - 1))
    result = _decode(by_request.view(q.dtype) if q.itemsize == 1 else by_request, 1, cache, longest_k, options)
    requests = _requests_of(torch.arange(batch, dtype=offsets.dtype, device=q.device), offsets)
    return (
        tuple(x.index_select(0, requests) for x in result) if options.return_lse else result.index_select(0, requests)
    )


def _requests_of(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The request of each row of a ragged batch. Padding counts to the last one."""
    if torch.compiler.is_compiling():  # On a GPU, Inductor's `searchsorted` ignores where a slice starts.
        return (rows[:, None] >= offsets[1:-1]).sum(1)
    return torch.searchsorted(offsets[1:-1].contiguous(), rows, right=True)
