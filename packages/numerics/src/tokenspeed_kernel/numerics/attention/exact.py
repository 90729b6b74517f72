"""Attention in float64, and how far a right kernel can be from it.

The truth is a plain softmax over all of a row's keys, for a block of rows at a time.
docs/numerics.md explains the bound.
"""

import collections
import math
from collections.abc import Callable, Iterator
from functools import partial

import attrs
import torch

from tokenspeed_kernel.numerics.attention.batch import key_index, key_rows, keys_and_values, query_rows
from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP, accumulation_step
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.attention.formats import FP8_DTYPES, output_dtype

Pair = tuple[torch.Tensor, torch.Tensor]

# The most elements in a block's scores. A GPU wants enough of them to outweigh the launches.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**24
# Scaling a logit, changing its base and subtracting the maximum round at the logit's size. exp2 and log2 lose two steps
# each, whatever the size.
_LOGIT_ERROR = 4 * FP32_STEP
# The relative error of the instruction tanh.approx.
_TANH_ERROR = 2.0**-11
# Past this error in a score, only finiteness is left to check.
_LARGEST_SCORE_ERROR = 30.0


@attrs.frozen(kw_only=True)
class Block:
    """Queries of requests that have the same lengths. Each tensor is [requests, Hkv, rows or keys, columns].

    A KV head's rows are its query heads for one token, then for the next. Every scale has been applied.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dots: torch.Tensor
    """The scores before the cap and the mask."""
    scores: torch.Tensor
    sink: torch.Tensor
    lse: torch.Tensor
    weights: torch.Tensor
    out: torch.Tensor


def _factors(inputs: Inputs, batch: int, *names: str) -> torch.Tensor:
    """[requests, Hkv]: the product of these scales."""
    product: torch.Tensor = inputs["q"].new_ones((batch, keys_and_values(inputs)[0].shape[-2]), dtype=torch.float64)
    for name in names:
        if inputs.get(name) is not None:
            product *= inputs[name]
    return product


def _ahead(inputs: Inputs) -> int:
    """How many later keys a query sees, or -1 for all."""
    return 0 if inputs.get("is_causal", True) else int(inputs.get("window_right", -1))


def _hidden(inputs: Inputs, requests: list[int], root: int, tokens: range, keys: range) -> torch.Tensor:
    """[requests or 1, tokens, keys]: what the windows and the tree hide. Token 0 is key `root`."""
    device, window, ahead = inputs["q"].device, inputs.get("window_left", -1), _ahead(inputs)
    token, key = (torch.arange(each.start, each.stop, device=device) for each in (tokens, keys))
    if "tree_mask" in inputs:
        tree, node = inputs["tree_mask"][requests], (key - root).clamp_min(0)
        place = root + (tree.sum(dim=2) - 1).clamp_min(0)
        age = place[:, token, None] - key.where(key < root, place[:, node])[:, None]
        hidden = (key >= root) & ~tree[:, token][:, :, node]
    else:
        age = (root + token[:, None] - key)[None]
        hidden = (age < -ahead) & (ahead >= 0)
    result: torch.Tensor = hidden | (age > window) & (window >= 0)
    return result


def _sinks(inputs: Inputs) -> torch.Tensor:
    q, sinks = inputs["q"], inputs.get("sinks")
    wide: torch.Tensor = q.new_full(q.shape[-2:-1], -math.inf, dtype=torch.float64) if sinks is None else sinks.double()
    return wide


def _softmax(inputs: Inputs, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, hidden: torch.Tensor) -> Block:
    """q is [requests, tokens, Hkv, query heads of each, D], and `hidden` [requests, tokens, keys]."""
    (tokens, kv_heads, group), cap = q.shape[1:4], inputs.get("logit_cap", 0.0)
    q, hidden = q.transpose(1, 2).flatten(2, 3), hidden.repeat_interleave(group, dim=1)[:, None]
    dots = q @ k.mT
    scores = ((dots / cap).tanh() * cap if cap > 0 else dots).masked_fill(hidden, -math.inf)
    sink = _sinks(inputs).view(1, kv_heads, -1, 1).repeat(1, 1, tokens, 1)
    lse = scores.logsumexp(dim=-1, keepdim=True).logaddexp(sink)
    weights = (scores - lse).exp_().masked_fill_(hidden, 0.0)
    return Block(q=q, k=k, v=v, dots=dots, scores=scores, sink=sink, lse=lse, weights=weights, out=weights @ v)


def _blocks(inputs: Inputs) -> Iterator[tuple[torch.Tensor, Block]]:
    """Each block that sees a key, after the rows [requests, tokens] of q that it holds."""
    q, stored, rows = inputs["q"].flatten(0, -3), keys_and_values(inputs), query_rows(inputs)
    budget, window = _CPU_BLOCK if q.is_cpu else _GPU_BLOCK, inputs.get("window_left", -1)
    q_factors = _factors(inputs, len(rows), "softmax_scale", "q_scale", "k_scale")
    v_factors = _factors(inputs, len(rows), "k_scale" if "kv_cache" in inputs else "v_scale")
    ahead, has_tree = _ahead(inputs), "tree_mask" in inputs
    alike = collections.defaultdict(list)
    for request, (own_rows, keys) in enumerate(zip(rows, key_rows(inputs), strict=True)):
        if own_rows and keys:
            alike[len(own_rows), len(keys)].append(request)

    def first_key(position: int) -> int:
        return max(0, position - window) if window >= 0 else 0

    for (q_len, kv_len), requests in alike.items():
        read = range(first_key(kv_len - q_len), kv_len)
        tokens = min(q_len, max(1, budget // (q.shape[1] * max(len(read), q.shape[2]))))
        together = max(1, budget // (len(read) * max(q.shape[1] * tokens, stored[0].shape[-2] * q.shape[2])))
        for group in (requests[start : start + together] for start in range(0, len(requests), together)):
            index, missing = key_index(inputs, group, read)
            k, v = (part[index].double().masked_fill_(missing[..., None, None], 0.0) for part in stored)
            k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous() * v_factors[group, :, None, None]
            origins = torch.tensor([rows[request].start for request in group], device=q.device)
            for token in range(0, q_len, tokens):
                count, position = min(tokens, q_len - token), kv_len - q_len + token
                first = read.start if has_tree else first_key(position)
                end = kv_len if has_tree or ahead < 0 else min(position + count + ahead, kv_len)
                if first < end:
                    held = origins[:, None] + torch.arange(token, token + count, device=q.device)
                    seen = slice(first - read.start, end - read.start)
                    queries = q[held].double().unflatten(2, (k.shape[1], -1)) * q_factors[group, None, :, None, None]
                    hidden = _hidden(inputs, group, kv_len - q_len, range(token, token + count), range(first, end))
                    yield held, _softmax(inputs, queries, k[:, :, seen], v[:, :, seen], hidden | missing[:, None, seen])


@torch.no_grad()
def gather(inputs: Inputs, of_block: Callable[[Block], Pair], lse_without_keys: Callable[..., torch.Tensor]) -> Pair:
    """Assembles, in the shapes of the output and the LSE, what `of_block` gives for each block.

    A row in no block gets zeros, and `lse_without_keys` of the sinks.
    """
    q, v_dim = inputs["q"], keys_and_values(inputs)[1].shape[-1]
    out = q.new_zeros((*q.shape[:-1], v_dim), dtype=torch.float64)
    lse = lse_without_keys(_sinks(inputs)).expand(q.shape[:-1]).clone(memory_format=torch.contiguous_format)
    for held, block in _blocks(inputs):
        for whole, part in zip((out, lse[..., None]), of_block(block), strict=True):
            whole.flatten(0, -3)[held] = part.unflatten(2, (held.shape[1], -1)).transpose(1, 2).flatten(2, 3)
    return out, lse


def evaluate(inputs: Inputs) -> torch.Tensor | Pair:
    out, lse = gather(inputs, lambda block: (block.out, block.lse), lambda sinks: sinks)
    return (out, lse) if inputs.get("return_lse") else out


def logit_error(logits: torch.Tensor) -> torch.Tensor:
    """What fp32 adds to a logit on its way into an exponential or out of a logarithm. Nothing for -inf."""
    return (_LOGIT_ERROR * (1 + logits.abs())).nan_to_num_(posinf=0.0)


def _score_error(block: Block, q_dtype: torch.dtype, cap: float) -> torch.Tensor:
    size = block.dots.abs()
    step = accumulation_step(block.q.shape[-1], fp8=q_dtype in FP8_DTYPES)
    error = (block.q.square() @ block.k.square().mT).sqrt_().mul_(2).add_(size).mul_(step)
    if cap > 0:
        slope = 1 - ((size - error).clamp_min_(0) / cap).tanh_().square_()
        # A tanh built from exp2 has an absolute error instead, which the cap multiplies.
        error = error * slope + (size / cap).tanh_() * (cap * _TANH_ERROR) + cap * _LOGIT_ERROR
    return error.add_(logit_error(block.scores)).add_(logit_error(block.lse)).clamp_max_(_LARGEST_SCORE_ERROR)


def _bounds(q_dtype: torch.dtype, cap: float, block: Block) -> Pair:
    weights, v, out = block.weights, block.v, block.out
    p_limits = torch.finfo(torch.float16 if q_dtype in FP8_DTYPES else q_dtype)
    limits = torch.finfo(output_dtype(q_dtype))
    sink_weight = (block.sink - block.lse).exp().nan_to_num(nan=0.0)

    # A wrong score moves the output towards its key's value, or away: by Cauchy-Schwarz, no further than `shift`.
    score_error = _score_error(block, q_dtype, cap)
    moved = weights * score_error.expm1()
    total = moved.sum(dim=-1, keepdim=True) + sink_weight * (logit_error(block.sink) + logit_error(block.lse))
    squares = moved @ v.square() - 2 * out * (moved @ v) + out.square() * total
    shift = (total * squares.clamp_min(0)).sqrt() * (weights * score_error).sum(dim=-1, keepdim=True).exp()

    # A weight far below the largest is subnormal once rounded, or zero.
    largest = weights.amax(dim=-1, keepdim=True).maximum(sink_weight)
    lost = weights.minimum(largest * (p_limits.smallest_normal * p_limits.eps / 2))
    lost_total = lost.sum(dim=-1, keepdim=True)

    # The terms of the sum, rounded one by one or split by split: their errors add up at most, and mostly cancel.
    size = out.abs()
    terms = (weights @ v.abs()).minimum(size + 4 * (weights.square() @ v.square()).sqrt())
    step = p_limits.eps / 2 + FP32_STEP * ((block.scores > -math.inf).sum(dim=-1, keepdim=True) + 16)
    weighting = step * (terms + size) + lost @ v.abs() + lost_total * size
    rounding = limits.eps / 2 * (terms + 2 * size.clamp_min(limits.smallest_normal))
    # Each rounding also applies to the error made before it.
    out_bound = (shift + weighting + rounding) * (1 + limits.eps / 2) ** 4
    return out_bound, total.log1p() - (-step - lost_total).log1p() + logit_error(block.lse)


def tolerance(inputs: Inputs) -> tuple[Tolerance, ...]:
    """For the output, and for the LSE if the call returns it. That is -inf for a query without keys or a sink."""
    of_block = partial(_bounds, inputs["q"].dtype, inputs.get("logit_cap", 0.0))
    out, lse = (bound.nan_to_num_(nan=0.0, posinf=0.0) for bound in gather(inputs, of_block, logit_error))
    bounds = Tolerance(out, 0.0), Tolerance(lse, 0.0, match_nonfinite=True)
    return bounds if inputs.get("return_lse") else bounds[:1]
