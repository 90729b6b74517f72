"""Appending keys and values to a cache, with flash-attn's rotary embedding of them and of the queries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.flash_attn.arguments import PADDED, RAGGED, check_axes, check_indices
from tokenspeed_kernel.flash_attn.attend import Batch, Cache, capacity, requests_of
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.embedding import FusedSetKVBufferArg, apply_rope
from tokenspeed_kernel.ops.kvcache import store_kv_cache
from tokenspeed_kernel.ops.tensors import check_tensors

# `apply_rope` takes one table. Up to so many cosines, joining all costs less than picking the rows in use.
_SMALL_TABLE = 1 << 21


class Rotary(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool
    starts: torch.Tensor | None  # each request's first position, unless that is its length
    advances_queries: bool  # else all of a request's queries have its first position


def checked_rotary(
    op: str, q: torch.Tensor, k: torch.Tensor | None, cos: Any, sin: Any, interleaved: Any, starts: Any, is_masked: bool
) -> Rotary | None:
    if cos is None and sin is None and starts is None:
        return None
    check_axes(op, "positions, rotary_dim / 2", rotary_cos=cos, rotary_sin=sin)
    check_tensors(op, {"q": q, "rotary_cos": cos, "rotary_sin": sin}, {})
    if k is None:
        raise ValueError(f"{op}: rotary_cos and rotary_sin apply only when k and v are appended")
    if cos.shape != sin.shape or cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"{op}: rotary_cos and rotary_sin must have one shape, with at least one row and 1 to {q.shape[-1] // 2} "
            f"columns, got {list(cos.shape)} and {list(sin.shape)}"
        )
    if q.itemsize == 1 or k.itemsize == 1:
        raise NotImplementedError(f"{op}: rotary_cos is not supported in FP8; call apply_rope before quantizing")
    if q.shape[-1] != k.shape[-1] or q.dtype != k.dtype:
        raise ValueError(
            f"{op}: q has heads of {q.shape[-1]} in {q.dtype}, but k has heads of {k.shape[-1]} in {k.dtype}"
        )
    return Rotary(cos, sin, flag(op, "rotary_interleaved", interleaved), starts, is_masked)


def checked_tokens(
    op: str, batch: int, k: Any, v: Any, offsets: Any, k_cache: torch.Tensor, v_cache: torch.Tensor
) -> tuple[Batch, Batch]:
    check_axes(op, PADDED if offsets is None else RAGGED, k=k, v=v)
    _check_fit(op, "k", k, k_cache)
    _check_fit(op, "v", v, v_cache)
    check_indices(op, k, batch + 1, cu_seqlens_k_new=offsets)
    if offsets is None and k.shape[0] != batch:
        raise ValueError(f"{op}: q has a batch of {batch}, but k has one of {k.shape[0]}")
    return Batch(k, offsets, k.shape[-3]), Batch(v, offsets, k.shape[-3])


def _check_fit(op: str, name: str, new: torch.Tensor, cache: torch.Tensor) -> None:
    check_tensors(op, {f"{name}_cache": cache, name: new}, {})
    if new.shape[-2:] != cache.shape[-2:]:
        raise ValueError(
            f"{op}: {name} must have the heads and head size of {name}_cache, {list(cache.shape[-2:])}, "
            f"got shape {list(new.shape)}"
        )
    if new.dtype != cache.dtype:
        raise ValueError(
            f"{op}: {name} is {new.dtype} but {name}_cache is {cache.dtype}; to quantize as you append, "
            "call store_kv_cache first"
        )


def append(q: Batch, k: Batch, v: Batch, cache: Cache, rotary: Rotary | None) -> tuple[Batch, Cache]:
    """Returns the queries to attend with, and the cache with its new lengths."""
    positions, requests = _positions(k, cache.lengths)
    slots = _slots(positions, requests, cache).flatten()
    if rotary is None:
        store_kv_cache(k.rows, v.rows, cache.k, cache.v, slots)
    else:
        store = FusedSetKVBufferArg(v.rows, cache.k, cache.v, None, None, slots)
        starts = cache.lengths
        if rotary.starts is not None:
            starts, positions = rotary.starts, _positions(k, rotary.starts)[0]
        is_aligned = q.offsets is k.offsets and q.data.shape[:-2] == k.data.shape[:-2]
        if is_aligned and (rotary.advances_queries or q.longest == 1):
            rotated = _rotate(rotary, positions, q.rows, k.rows, store)
        else:  # The op rotates a pair, so each goes with a head that is then dropped.
            _rotate(rotary, positions, k.rows[:, :1], k.rows, store)
            rotated = _rotate(rotary, _positions(q, starts, rotary.advances_queries)[0], q.rows, q.rows[:, :1], None)
        q = Batch(rotated.view(q.data.shape), q.offsets, q.longest)
    lengths = cache.lengths + (k.longest if k.offsets is None else k.offsets.diff())
    return q, Cache(cache.k, cache.v, cache.table, lengths, cache.leftpad)


def _positions(x: Batch, starts: torch.Tensor, advances: bool = True) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each token's int64 position, and in a ragged batch its request. Padding has the position -1."""
    if x.offsets is None:
        if x.longest == 1 or not advances:
            return starts.long()[:, None].expand(-1, x.longest), None
        return starts[:, None] + torch.arange(x.longest, device=starts.device), None
    rows = torch.arange(x.data.shape[0], device=starts.device)
    if starts.shape[0] == 0:
        return torch.full_like(rows, -1), None
    requests = requests_of(rows, x.offsets)
    positions = (starts - x.offsets[:-1])[requests] + rows if advances else starts[requests].long()
    return positions.masked_fill_(rows >= x.offsets[-1], -1), requests


def _slots(positions: torch.Tensor, requests: torch.Tensor | None, cache: Cache) -> torch.Tensor:
    """A position outside its request's pages gets a negative slot, which is skipped, and so spills into no other."""
    table, page_size = cache.table, cache.k.shape[1]
    if cache.lengths.shape[0] == 0:
        return positions
    inside = positions.clamp(0, capacity(cache.k, table) - 1)
    if table is None:
        pages = torch.arange(inside.shape[0], device=inside.device)[:, None] if requests is None else requests
        offsets = inside
    elif table.shape[1] == 1:
        pages, offsets = table if requests is None else table[requests, 0], inside
    else:
        columns, offsets = inside // page_size, inside % page_size
        pages = table.gather(1, columns) if requests is None else table[requests, columns]
    return offsets.add(pages, alpha=page_size).masked_fill_(inside != positions, -1)


def _rotate(
    rotary: Rotary, positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, store: FusedSetKVBufferArg | None
) -> torch.Tensor:
    """Returns the rotated q. Neither q nor k changes."""
    cos, sin, positions = rotary.cos, rotary.sin, positions.flatten()
    if q.shape[0] == 0:
        return q
    if cos.numel() > _SMALL_TABLE:
        rows = positions.clamp(0, cos.shape[0] - 1)
        cos, sin = cos.index_select(0, rows), sin.index_select(0, rows)
        positions = torch.arange(q.shape[0], device=q.device).masked_fill_(rows != positions, -1)
    table, outputs = torch.cat([cos, sin], dim=1), (q.new_empty(q.shape), k.new_empty(k.shape))
    return apply_rope(positions, q, k, q.shape[2], table, not rotary.interleaved, store, *outputs)[0]
