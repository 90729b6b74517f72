"""How far a right attention kernel can be from the float64 result. docs/numerics.md explains it."""

import math
from functools import partial

import torch

from tokenspeed_kernel.numerics.attention.exact import Block, Pair, gather
from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP, accumulation_step
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.attention.formats import FP8_DTYPES, output_dtype

# Scaling a logit, changing its base and subtracting the maximum round at the logit's size. exp2 and log2 lose two steps
# each, whatever the size.
_LOGIT_ERROR = 4 * FP32_STEP
# The relative error of the instruction tanh.approx.
_TANH_ERROR = 2.0**-11
# Past this error in a score, only finiteness is left to check.
_LARGEST_SCORE_ERROR = 30.0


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
