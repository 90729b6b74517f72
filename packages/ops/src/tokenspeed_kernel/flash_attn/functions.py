"""The three calls. Their positional arguments are flash-attn 2's, and `either_order` adds those of flash-attn 3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tokenspeed_kernel.flash_attn import attend
from tokenspeed_kernel.flash_attn.append import append, checked_rotary, checked_tokens
from tokenspeed_kernel.flash_attn.arguments import (
    CACHE,
    PADDED,
    RAGGED,
    bound,
    check_axes,
    check_indices,
    count_requests,
    options,
    page_table_of,
    refuse_gradients,
    refuse_unsupported,
)
from tokenspeed_kernel.flash_attn.attend import Batch, Cache
from tokenspeed_kernel.flash_attn.positional import either_order
from tokenspeed_kernel.flash_attn.results import as_flash_attn, check_results
from tokenspeed_kernel.ops.core.scalars import count

_SECOND = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
_THIRD = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)


@either_order(3, _SECOND, _THIRD)
def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    fa_version: int = 3,
    **others: Any,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k [B, Sk, Hkv, D] and v [B, Sk, Hkv, Dv]. Masks line up their ends.

    Returns [B, Sq, Hq, Dv], and with `return_softmax_lse` also the LSE [B, Hq, Sq].
    """
    op = "flash_attn_func"
    refuse_unsupported(op, others, dropout_p=dropout_p, alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs)
    refuse_gradients(op, q=q, k=k, v=v, s_aux=s_aux)
    check_axes(op, PADDED, q=q)
    check_axes(op, PADDED, k=k, v=v)
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"{op}: q has a batch of {q.shape[0]}, but k has one of {k.shape[0]}")
    check_results(op, q, v, out, fa_version)
    descales = q_descale, k_descale, v_descale
    how = options(op, (q, k, v), descales, softmax_scale, causal, window_size, softcap, s_aux, return_softmax_lse)
    return as_flash_attn(op, attend.padded(q, k, v, how), q, out, fa_version)


@either_order(7, f"{_SECOND} block_table", f"seqused_q seqused_k {_THIRD}")
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen_q: int | torch.Tensor | None = None,
    max_seqlen_k: int | torch.Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    *,
    seqused_k: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    fa_version: int = 3,
    **others: Any,
) -> Any:
    """Attention of a ragged batch q [T, Hq, D]. Returns [T, Hq, Dv], and with `return_softmax_lse` also [Hq, T].

    k and v are ragged too, or pages that `block_table` lists. `cu_seqlens_k` may be left out only beside `seqused_k`,
    and without a table k and v are then [B, Sk, Hkv, D or Dv]. `cu_seqlens_q` and both maxima are required.
    """
    op = "flash_attn_varlen_func"
    refuse_unsupported(op, others, dropout_p=dropout_p, alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs)
    refuse_gradients(op, q=q, k=k, v=v, s_aux=s_aux)
    check_axes(op, RAGGED, q=q)
    batch = count_requests(op, q, cu_seqlens_q)
    check_indices(op, q, batch + 1, cu_seqlens_k=cu_seqlens_k)
    check_indices(op, q, batch, seqused_k=seqused_k)
    table = page_table_of(op, q, batch, block_table, page_table)
    is_ragged = table is None and cu_seqlens_k is not None
    if seqused_k is None:
        if cu_seqlens_k is None:
            raise ValueError(f"{op}: the keys' lengths are missing; pass cu_seqlens_k or seqused_k")
        seqused_k = None if is_ragged else cu_seqlens_k.diff()
    check_axes(op, RAGGED if is_ragged else CACHE, k=k, v=v)
    check_results(op, q, v, out, fa_version)
    descales = q_descale, k_descale, v_descale
    how = options(op, (q, k, v), descales, softmax_scale, causal, window_size, softcap, s_aux, return_softmax_lse)

    queries = Batch(q, cu_seqlens_q, bound(op, "max_seqlen_q", max_seqlen_q, q.shape[0]))
    longest_k = bound(op, "max_seqlen_k", max_seqlen_k, k.shape[0] if is_ragged else attend.capacity(k, table))
    if is_ragged or seqused_k is None:
        result = attend.ragged(queries, Batch(k, cu_seqlens_k, longest_k), v, seqused_k, how)
    else:
        result = attend.cached(queries, Cache(k, v, table, seqused_k), longest_k, how)
    return as_flash_attn(op, result, q, out, fa_version)


@either_order(
    5,
    "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale causal window_size "
    "softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    "qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new "
    "max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal window_size attention_chunk "
    "softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
)
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | torch.Tensor | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    fa_version: int = 3,
    **others: Any,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over a cache, after any k and v [B, Sn, Hkv, D or Dv] are appended to it in place.

    The caches are [B, Sk, Hkv, D or Dv], or pages that `block_table` lists. `cache_seqlens` is where each request ends
    before the append, and is not updated. `cu_seqlens_q` makes q ragged, and `cu_seqlens_k_new` does so for k and v.
    Returns q's shape with Dv, and with `return_softmax_lse` also the LSE [B, Hq, Sq], or [Hq, T] if q is ragged.
    """
    op = "flash_attn_with_kvcache"
    refuse_unsupported(op, others, alibi_slopes=alibi_slopes)
    refuse_gradients(op, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, s_aux=s_aux)
    check_axes(op, PADDED if cu_seqlens_q is None else RAGGED, q=q)
    check_axes(op, CACHE, k_cache=k_cache, v_cache=v_cache)
    check_results(op, q, v_cache, out, fa_version)
    tensors, descales = (q, k_cache, v_cache), (q_descale, k_descale, v_descale)
    how = options(op, tensors, descales, softmax_scale, causal, window_size, softcap, s_aux, return_softmax_lse)
    if cu_seqlens_q is None:
        batch, queries = q.shape[0], Batch(q, None, q.shape[1])
    else:
        batch = count_requests(op, q, cu_seqlens_q)
        queries = Batch(q, cu_seqlens_q, bound(op, "max_seqlen_q", max_seqlen_q, q.shape[0]))
    check_indices(op, q, batch, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    check_indices(op, q, batch, rotary_seqlens=rotary_seqlens)
    new = None if k is None and v is None else checked_tokens(op, batch, k, v, cu_seqlens_k_new, k_cache, v_cache)
    is_masked = how.is_causal or how.window_left >= 0 or how.window_right >= 0
    rotary = checked_rotary(op, q, k, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, is_masked)

    table = page_table_of(op, q, batch if cache_batch_idx is None else None, block_table, page_table)
    if cache_batch_idx is not None:
        table = _rows_of(table, cache_batch_idx)
    elif table is None and k_cache.shape[0] < batch:
        raise ValueError(f"{op}: q has a batch of {batch}, but k_cache has one of {k_cache.shape[0]}")
    room = attend.capacity(k_cache, table)
    cache = Cache(k_cache, v_cache, table, _lengths(op, q, batch, cache_seqlens, room, new), cache_leftpad)
    if new is not None:
        queries, cache = append(queries, *new, cache, rotary)
    return as_flash_attn(op, attend.cached(queries, cache, room, how), q, out, fa_version)


def _rows_of(table: torch.Tensor | None, indices: torch.Tensor) -> torch.Tensor:
    """The page table for a `cache_batch_idx`. An index outside the cache or the table gives pages that do not exist."""
    if table is None:
        return indices[:, None]
    if table.shape[0] == 0:
        return table.new_full((indices.shape[0], table.shape[1]), -1)
    inside = indices.clamp(0, table.shape[0] - 1)
    return table.index_select(0, inside).masked_fill_((inside != indices)[:, None], -1)


def _lengths(op: str, q: torch.Tensor, batch: int, given: Any, room: int, new: Sequence[Batch] | None) -> torch.Tensor:
    """`cache_seqlens` as a tensor. What the host can tell will not fit is refused."""
    if given is None and new is not None:
        raise ValueError(f"{op}: to append k and v, pass cache_seqlens, which says where they go")
    known = 0 if isinstance(given, torch.Tensor) else room if given is None else count(op, "cache_seqlens", given)
    added = 0 if new is None else new[0].longest if new[0].offsets is None else min(new[0].longest, 1)
    if batch > 0 and known + added > room:
        raise ValueError(f"{op}: the cache holds {room} keys for a request, but the call needs {known + added}")
    if isinstance(given, torch.Tensor):
        check_indices(op, q, batch, cache_seqlens=given)
        return given
    return torch.full((batch,), known, dtype=torch.int32, device=q.device)
