"""Reference attention. It computes in fp32 and rounds once, or in float64 when `out_dtype` asks for that.

Only the keys that some query sees are read. Lengths are read on the host, so of these kernels only the merge can be
captured in a CUDA graph.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.numerics.reference.attention_tiles import Options, Request, attend
from tokenspeed_kernel.ops.attention.formats import (
    FP8_DTYPES,
    PLAIN_DTYPES,
    fp8_signatures,
    output_dtype,
    plain_signatures,
)
from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = [
    "torch_attn_merge_state",
    "torch_mha_decode",
    "torch_mha_extend",
    "torch_mha_prefill",
    "torch_mla_decode",
    "torch_mla_prefill",
]

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
Pair = tuple[torch.Tensor, torch.Tensor]
Result = torch.Tensor | Pair


def _reference(mode: str) -> Callable[[Kernel], Kernel]:
    signatures = plain_signatures(mode, PLAIN_DTYPES)
    if mode != "attn_merge_state":
        signatures += [signature for fp8 in FP8_DTYPES for signature in fp8_signatures(mode, fp8)]
    return register_kernel(
        "attention",
        mode,
        name=f"torch_{mode.removesuffix('_with_kvcache')}",
        solution="reference",
        signatures=signatures,
        priority=Priority.REFERENCE,
        tags={"determinism", "portability"},
    )


def _run(
    q: torch.Tensor,
    requests: Iterable[Request],
    v_dim: int,
    *,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Result:
    rows = q.flatten(0, -3)
    out, lse = attend(rows, requests, v_dim, out_dtype or output_dtype(q.dtype), Options(**options))
    out = out.view(*q.shape[:-1], v_dim)
    return (out, lse.view(q.shape[:-1])) if return_lse else out


def _within(offsets: torch.Tensor, tensor: torch.Tensor) -> list[int]:
    return list(itertools.accumulate(offsets.clamp(0, len(tensor)).tolist(), max))


def _ragged(q_offsets: Sequence[int], kv_offsets: Sequence[int], k: torch.Tensor, v: torch.Tensor) -> list[Request]:
    def fetch(origin: int, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor, None]:
        return k[origin + start : origin + end], v[origin + start : origin + end], None

    spans = zip(itertools.pairwise(q_offsets), itertools.pairwise(kv_offsets), strict=True)
    return [Request(*rows, end - origin, len(k), partial(fetch, origin)) for rows, (origin, end) in spans]


def _paged(
    q_offsets: Sequence[int], page_table: torch.Tensor, cache_seqlens: torch.Tensor, *caches: torch.Tensor
) -> list[Request]:
    """`caches` are those of the keys and of the values."""
    count, page_size = caches[0].shape[:2]

    def fetch(request: int, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        positions = torch.arange(start, end, device=page_table.device)
        pages, offsets = page_table[request][positions // page_size].long(), positions % page_size
        nearest = pages.clamp(0, count - 1)
        k, v = (cache[nearest, offsets] for cache in caches)
        return k, v, nearest != pages

    capacity = page_table.shape[1] * page_size
    spans = zip(itertools.pairwise(q_offsets), cache_seqlens.tolist(), strict=True)
    return [Request(*rows, length, capacity, partial(fetch, request)) for request, (rows, length) in enumerate(spans)]


@_reference("mha_prefill")
def torch_mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    max_seqlen: int,
    **options: Any,
) -> Result:
    offsets = _within(cu_seqlens, q)
    return _run(q, _ragged(offsets, offsets, k, v), v.shape[-1], **options)


@_reference("mha_extend_with_kvcache")
def torch_mha_extend(
    q: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Result:
    requests = _paged(_within(cu_seqlens_q, q), page_table, cache_seqlens, k_cache, v_cache)
    return _run(q, requests, v_cache.shape[-1], **options)


@_reference("mha_decode_with_kvcache")
def torch_mha_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    **options: Any,
) -> Result:
    requests = _paged(range(0, len(q) + 1, max_seqlen_q), page_table, cache_seqlens, k_cache, v_cache)
    return _run(q, requests, v_cache.shape[-1], **options)


@_reference("mla_prefill")
def torch_mla_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    **options: Any,
) -> Result:
    return _run(q, _ragged(_within(cu_seqlens_q, q), _within(cu_seqlens_kv, k), k, v), v.shape[-1], **options)


@_reference("mla_decode_with_kvcache")
def torch_mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    kv_lora_rank: int,
    k_scale: Scale = None,
    **options: Any,
) -> Result:
    batch, q_len = q.shape[:2]
    offsets = range(0, batch * q_len + 1, q_len)
    requests = _paged(offsets, page_table, cache_seqlens, kv_cache, kv_cache[..., :kv_lora_rank])
    return _run(q, requests, kv_lora_rank, k_scale=k_scale, v_scale=k_scale, **options)


@_reference("attn_merge_state")
@torch.no_grad()
def torch_attn_merge_state(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    lse_scale_log2: float = math.log2(math.e),
    inplace: bool = False,
    enable_pdl: bool = False,
) -> Pair:
    """The weights are float64: a CPU's vector and scalar `exp` differ in the last bit, and the batch decides which."""
    lses, to_natural = torch.stack([lse_a, lse_b]).double(), lse_scale_log2 * math.log(2)
    peak = lses.amax(dim=0)
    weights = ((lses - peak.masked_fill(peak == -math.inf, 0.0)) * to_natural).exp()
    total = weights.sum(dim=0)
    lse = (peak + total.log() / to_natural).to(lse_a.dtype)

    shares = (weights / total).to(lse_a.dtype)[..., None]
    a, b = (
        torch.where(side_lse[..., None] == -math.inf, 0.0, side * share)
        for side, side_lse, share in zip((out_a, out_b), lses, shares, strict=True)
    )
    if inplace:
        return out_a.copy_(a + b), lse_a.copy_(lse)
    return (a + b).to(out_a.dtype).contiguous(), lse.contiguous()
