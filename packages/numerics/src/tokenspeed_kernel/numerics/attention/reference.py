"""Reference softmax attention. It computes in fp32 and rounds once, or in float64 when `out_dtype` asks for that.

It takes one request and one tile of scores at a time. The tiles follow from a request's own sizes and start on fresh
memory, so its bits do not depend on the batch. Only the keys that some query sees are read. Lengths are read on the
host, so these kernels cannot be captured in a CUDA graph.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.attention.formats import (
    FP8_DTYPES,
    PLAIN_DTYPES,
    Result,
    Scale,
    fp8_signatures,
    output_dtype,
    plain_signatures,
)
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.signature import FormatSignature

Fetch = Callable[[int, int], tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]
"""Gives a request's keys and values, each [keys, Hkv, D], for a half-open range of positions, and which are missing."""

_TILE_KEYS = 4096
# A CPU wants a tile that stays near its cache, and a GPU one that outweighs the launches.
_TILE_SCORES = {"cpu": 2**21, "cuda": 2**26}

_reference = partial(reference_kernel, tags={"determinism", "portability"})


@attrs.frozen
class Request:
    """Rows `first_row` to `end_row` of q are the tail of a sequence of `kv_len` keys. At most `capacity` are stored."""

    first_row: int
    end_row: int
    kv_len: int
    capacity: int
    fetch: Fetch


@attrs.frozen(kw_only=True)
class Options:
    softmax_scale: float
    is_causal: bool = True
    window_left: int = -1
    logit_cap: float = 0.0
    sinks: torch.Tensor | None = None
    q_scale: Scale = None
    k_scale: Scale = None
    v_scale: Scale = None


def _product(*factors: Scale, dtype: torch.dtype) -> float | torch.Tensor:
    product: float | torch.Tensor = 1.0
    for factor in factors:
        if factor is not None:
            product = product * (factor.to(dtype) if isinstance(factor, torch.Tensor) else factor)
    return product


def _by_head(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _mask(scores: torch.Tensor, lead: int, options: Options) -> None:
    """Hides keys in `scores` [heads, rows, keys], whose first row sits `lead` positions after its first key."""
    rows, keys = scores.shape[1:]
    ahead = options.is_causal and keys - 1 > lead
    behind = 0 <= options.window_left < lead + rows - 1
    if ahead or behind:
        visible = torch.ones(rows, keys, dtype=torch.bool, device=scores.device)
        if ahead:
            visible.tril_(lead)
        if behind:
            visible.triu_(lead - options.window_left)
        scores.masked_fill_(~visible, -math.inf)


def _attend_rows(
    q: torch.Tensor, position: int, request: Request, v_dim: int, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    """The online softmax of q [heads, rows, D], whose first row sits at `position`."""
    heads, rows, _ = q.shape
    first = max(0, position - options.window_left) if options.window_left >= 0 else 0
    end = min(position + rows if options.is_causal else request.kv_len, request.capacity)
    scale = _product(options.softmax_scale, options.q_scale, options.k_scale, dtype=q.dtype)

    # The state starts as the sink: one logit of weight 1, without a value.
    peak, total, out = (
        q.new_full((heads, rows, 1), -math.inf),
        q.new_ones(heads, rows, 1),
        q.new_zeros(heads, rows, v_dim),
    )
    if options.sinks is not None:
        peak[:] = options.sinks[:, None, None]
    for start in range(first, end, _TILE_KEYS):
        k, v, missing = request.fetch(start, min(start + _TILE_KEYS, end))
        k, v = _by_head(k, q.dtype), _by_head(v, q.dtype)
        scores = torch.bmm(q.view(len(k), -1, q.shape[2]), k.mT).view(heads, rows, -1).mul_(scale)
        if options.logit_cap > 0:
            scores.div_(options.logit_cap).tanh_().mul_(options.logit_cap)
        _mask(scores, position - start, options)
        if missing is not None:
            scores.masked_fill_(missing, -math.inf)
            v.masked_fill_(missing[:, None], 0.0)
        earlier, peak = peak, torch.maximum(peak, scores.amax(dim=-1, keepdim=True))
        base = peak.masked_fill(peak == -math.inf, 0.0)
        weights, decay = scores.sub_(base).exp_(), (earlier - base).exp_()
        total = total * decay + weights.sum(dim=-1, keepdim=True)
        out = out * decay + torch.bmm(weights.view(len(v), -1, v.shape[1]), v).view_as(out)
    out = out / total.masked_fill(total == 0, 1.0) * _product(options.v_scale, dtype=q.dtype)
    return out.transpose(0, 1), (peak + total.log())[..., 0].T


@torch.no_grad()
def _attend(
    q: torch.Tensor, requests: Iterable[Request], v_dim: int, out_dtype: torch.dtype, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE of q [T, Hq, D], in fp32 unless `out_dtype` is float64. Rows of no request see no key."""
    wide = torch.promote_types(out_dtype, torch.float32)
    tokens, heads, _ = q.shape
    out, lse = q.new_zeros((tokens, heads, v_dim), dtype=out_dtype), q.new_full((tokens, heads), -math.inf, dtype=wide)
    if options.sinks is not None:
        lse[:] = options.sinks
    budget = _TILE_SCORES.get(q.device.type, _TILE_SCORES["cpu"])
    with torch.autocast(q.device.type, enabled=False):
        for request in requests:
            step = max(16, budget // (heads * min(max(request.kv_len, v_dim), _TILE_KEYS)))
            for row in range(request.first_row, request.end_row, step):
                rows, position = slice(row, min(row + step, request.end_row)), request.kv_len - request.end_row + row
                out[rows], lse[rows] = _attend_rows(_by_head(q[rows], wide), position, request, v_dim, options)
    return out, lse


def _signatures(mode: str) -> list[FormatSignature]:
    return [*plain_signatures(mode, PLAIN_DTYPES), *(each for fp8 in FP8_DTYPES for each in fp8_signatures(mode, fp8))]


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
    out, lse = _attend(rows, requests, v_dim, out_dtype or output_dtype(q.dtype), Options(**options))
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


@_reference("attention.mha_prefill", name="torch_mha_prefill", formats=_signatures("mha_prefill"))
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


@_reference(
    "attention.mha_extend_with_kvcache", name="torch_mha_extend", formats=_signatures("mha_extend_with_kvcache")
)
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


@_reference(
    "attention.mha_decode_with_kvcache", name="torch_mha_decode", formats=_signatures("mha_decode_with_kvcache")
)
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


@_reference("attention.mla_prefill", name="torch_mla_prefill", formats=_signatures("mla_prefill"))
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


@_reference(
    "attention.mla_decode_with_kvcache", name="torch_mla_decode", formats=_signatures("mla_decode_with_kvcache")
)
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
