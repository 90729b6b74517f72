"""Softmax attention over a batch, one request and one tile of scores at a time.

The tiles follow from a request's own sizes and start on fresh memory, so its bits do not depend on the batch.
"""

import math
from collections.abc import Callable, Iterable

import attrs
import torch

from tokenspeed_kernel.ops.attention.options import Scale

Fetch = Callable[[int, int], tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]
"""Gives a request's keys and values, each [keys, Hkv, D], for a half-open range of positions, and which are missing."""

_TILE_KEYS = 4096
# A CPU wants a tile that stays near its cache, and a GPU one that outweighs the launches.
_TILE_SCORES = {"cpu": 2**21, "cuda": 2**26}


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
def attend(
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
