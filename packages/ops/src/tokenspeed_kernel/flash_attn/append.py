"""Appending keys and values to a cache, with flash-attn's rotary embedding of them and of the queries."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.flash_attn.arguments import PADDED, RAGGED, check_axes, check_indices
from tokenspeed_kernel.flash_attn.attend import Batch, Cache
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.kvcache.append import append_kv_cache, check_fit, check_rotary
from tokenspeed_kernel.ops.tensors import check_tensors


def checked_rotary(
    op: str, q: torch.Tensor, k: torch.Tensor | None, cos: Any, sin: Any, interleaved: Any, starts: Any, is_masked: bool
) -> dict[str, Any]:
    """Keywords of `append_kv_cache`. Without a mask, all of a request's queries have its first new position."""
    if cos is None and sin is None and starts is None:
        return {}
    check_axes(op, "positions, rotary_dim / 2", rotary_cos=cos, rotary_sin=sin)
    check_tensors(op, {"q": q, "rotary_cos": cos, "rotary_sin": sin}, {})
    if k is None:
        raise ValueError(f"{op}: rotary_cos and rotary_sin apply only when k and v are appended")
    if q.itemsize == 1 or k.itemsize == 1:
        raise NotImplementedError(f"{op}: rotary_cos is not supported in FP8; call apply_rope before quantizing")
    check_rotary(op, q, k, cos, sin)
    tensors = {"q": q, "rotary_cos": cos, "rotary_sin": sin, "rotary_seqlens": starts}
    return tensors | {"interleaved": flag(op, "rotary_interleaved", interleaved), "advance_queries": is_masked}


def checked_tokens(
    op: str, batch: int, k: Any, v: Any, offsets: Any, k_cache: torch.Tensor, v_cache: torch.Tensor
) -> tuple[Batch, Batch]:
    check_axes(op, PADDED if offsets is None else RAGGED, k=k, v=v)
    check_tensors(op, {"k_cache": k_cache, "k": k, "v_cache": v_cache, "v": v}, {})
    check_fit(op, "k", k, k_cache)
    check_fit(op, "v", v, v_cache)
    check_indices(op, k, batch + 1, cu_seqlens_k_new=offsets)
    if offsets is None and k.shape[0] != batch:
        raise ValueError(f"{op}: q has a batch of {batch}, but k has one of {k.shape[0]}")
    return Batch(k, offsets, k.shape[-3]), Batch(v, offsets, k.shape[-3])


def append(q: Batch, k: Batch, v: Batch, cache: Cache, rotary: dict[str, Any]) -> tuple[Batch, Cache]:
    """Returns the queries to attend with, and the cache with its new lengths."""
    operands = k.data, v.data, cache.k, cache.v, cache.lengths, cache.table
    q_offsets = q.offsets if rotary else None
    lengths, rotated = append_kv_cache(*operands, cu_seqlens_k=k.offsets, cu_seqlens_q=q_offsets, **rotary)
    queries = q if rotated is None else Batch(rotated, q.offsets, q.longest)
    return queries, Cache(cache.k, cache.v, cache.table, lengths, cache.leftpad)
