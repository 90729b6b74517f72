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
    e5m2_signatures,
    fp8_signatures,
    output_dtype,
    plain_signatures,
)
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.ops.core.kernel import reference_kernel

Fetch = Callable[[int, int], tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]
"""Gives a request's keys and values, each [keys, Hkv, D], for a half-open range of positions, and which are missing."""

_TILE_KEYS = 4096
# A CPU wants a tile that stays near its cache, and a GPU one that outweighs the launches.
_TILE_SCORES = {"cpu": 2**21, "cuda": 2**26}
_SCALES = ("q_scale", "k_scale", "v_scale")
# Past any cache, and a window added to it is still an int64.
_LONGEST = 2**40


@attrs.frozen
class Request:
    """Rows `first_row` to `end_row` of q are the tail of a sequence of `kv_len` keys. At most `capacity` are stored.

    The keys before `first_key` are padding. `tree` [rows, rows] says which of the tail's own keys each row sees.
    """

    first_row: int
    end_row: int
    kv_len: int
    capacity: int
    fetch: Fetch
    first_key: int = 0
    tree: torch.Tensor | None = None


@attrs.frozen(kw_only=True)
class Options:
    softmax_scale: float
    is_causal: bool = True
    window_left: int = -1
    window_right: int = -1
    logit_cap: float = 0.0
    sinks: torch.Tensor | None = None
    q_scale: Scale = None
    k_scale: Scale = None
    v_scale: Scale = None

    @property
    def ahead(self) -> int:
        """How many later keys a query sees, or -1 for all."""
        return 0 if self.is_causal else self.window_right

    def of_request(self, request: int, q_heads: int) -> "Options":
        """With each scale that is a tensor as one factor, or as [q_heads, 1, 1]."""
        scales: dict[str, Any] = {}
        for name in _SCALES:
            if isinstance(scale := getattr(self, name), torch.Tensor) and scale.numel() > 1:
                own = scale[request] if scale.ndim == 2 else scale
                scales[name] = own.repeat_interleave(q_heads // len(own))[:, None, None]
        return attrs.evolve(self, **scales)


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
    ahead = 0 <= options.ahead < keys - 1 - lead
    behind = 0 <= options.window_left < lead + rows - 1
    if ahead or behind:
        visible = torch.ones(rows, keys, dtype=torch.bool, device=scores.device)
        if ahead:
            visible.tril_(lead + options.ahead)
        if behind:
            visible.triu_(lead - options.window_left)
        scores.masked_fill_(~visible, -math.inf)


def _mask_tree(scores: torch.Tensor, tree: torch.Tensor, row: int, node: int, window: int) -> None:
    """The same by a tree. The first row is node `row`, and the first key node `node`: negative if it precedes all."""
    rows, keys = scores.shape[1:]
    nodes = torch.arange(node, node + keys, device=scores.device)
    visible = (nodes < 0) | tree[row : row + rows, nodes.clamp_min(0)]
    if window >= 0:
        depths = (tree.sum(dim=1) - 1).clamp_min(0)
        visible &= depths[row : row + rows, None] - nodes.where(nodes < 0, depths[nodes.clamp_min(0)]) <= window
    scores.masked_fill_(~visible, -math.inf)


def _attend_rows(
    q: torch.Tensor, position: int, request: Request, v_dim: int, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    """The online softmax of q [heads, rows, D], whose first row sits at `position`."""
    heads, rows, _ = q.shape
    tree, root = request.tree, request.kv_len - request.end_row + request.first_row
    lowest, highest = (position, position + rows) if tree is None else (root, request.kv_len)
    first = max(request.first_key, lowest - options.window_left if options.window_left >= 0 else 0)
    end = min(highest + options.ahead if options.ahead >= 0 else request.kv_len, request.kv_len, request.capacity)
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
        if tree is None:
            _mask(scores, position - start, options)
        else:
            _mask_tree(scores, tree, position - root, start - root, options.window_left)
        if missing is not None:
            scores.masked_fill_(missing, -math.inf)
            v.masked_fill_(missing[:, None], 0.0)
        earlier, peak = peak, torch.maximum(peak, scores.amax(dim=-1, keepdim=True))
        base = peak.masked_fill(peak == -math.inf, 0.0)
        weights, decay = scores.sub_(base).exp_(), (earlier - base).exp_()
        total = total * decay + weights.sum(dim=-1, keepdim=True)
        out = out * decay + torch.bmm(weights.view(len(v), -1, v.shape[1]), v).view_as(out)
    if first < end:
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
        for index, request in enumerate(requests):
            own = options.of_request(index, heads)
            step = max(16, budget // (heads * min(max(request.kv_len, v_dim), _TILE_KEYS)))
            for row in range(request.first_row, request.end_row, step):
                rows, position = slice(row, min(row + step, request.end_row)), request.kv_len - request.end_row + row
                out[rows], lse[rows] = _attend_rows(_by_head(q[rows], wide), position, request, v_dim, own)
    return out, lse


def _reference(mode: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    fp8 = [each for dtype in FP8_DTYPES for each in fp8_signatures(mode, dtype)]
    return reference_kernel(
        f"attention.{mode}",
        name=f"torch_{mode.removesuffix('_with_kvcache')}",
        formats=[*plain_signatures(mode, PLAIN_DTYPES), *fp8, *e5m2_signatures(mode)],
        features=FEATURES[mode],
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
    q_offsets: Sequence[int],
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    *caches: torch.Tensor,
    leftpad: torch.Tensor | None = None,
    trees: torch.Tensor | None = None,
) -> list[Request]:
    """`caches` are those of the keys and of the values."""
    (count, page_size), batch = caches[0].shape[:2], len(cache_seqlens)
    table = torch.arange(batch, device=cache_seqlens.device)[:, None] if page_table is None else page_table

    def fetch(request: int, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        positions = torch.arange(start, end, device=table.device)
        pages, offsets = table[request][positions // page_size].long(), positions % page_size
        nearest = pages.clamp(0, count - 1)
        k, v = (cache[nearest, offsets] for cache in caches)
        return k, v, nearest != pages

    capacity, lengths = table.shape[1] * page_size, cache_seqlens.long().clamp(0, _LONGEST).tolist()
    firsts = [0] * batch if leftpad is None else leftpad.clamp_min(0).tolist()
    return [
        Request(*rows, lengths[b], capacity, partial(fetch, b), firsts[b], None if trees is None else trees[b])
        for b, rows in enumerate(itertools.pairwise(q_offsets))
    ]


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
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    cache_leftpad: torch.Tensor | None = None,
    **options: Any,
) -> Result:
    requests = _paged(_within(cu_seqlens_q, q), page_table, cache_seqlens, k_cache, v_cache, leftpad=cache_leftpad)
    return _run(q, requests, v_cache.shape[-1], **options)


@_reference("mha_decode_with_kvcache")
def torch_mha_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    cache_leftpad: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    **options: Any,
) -> Result:
    offsets = range(0, len(q) + 1, max_seqlen_q)
    requests = _paged(offsets, page_table, cache_seqlens, k_cache, v_cache, leftpad=cache_leftpad, trees=tree_mask)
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
    page_table: torch.Tensor | None,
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
