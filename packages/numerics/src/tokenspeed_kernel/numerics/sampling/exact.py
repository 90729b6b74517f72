"""`argmax` and `sample` in float64, and which other tokens a right fp32 kernel could draw."""

import math
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.harness.runners import KernelFault
from tokenspeed_kernel.numerics.sampling.noise import uniforms
from tokenspeed_kernel.ops.sampling.settings import INTEGERS

# Relative in a mass or a weight, and so absolute in a score. It covers approximate exp2 and log2, and long fp32 sums.
SLACK = 1e-5
# Of a logarithm's own size: a subtraction, a reciprocal, a product, a change of base and the final sum.
_LOG_ERROR = 4 * FP32_STEP
# Finite stand-ins for NaN and -inf, below every float32.
_NAN, _MASKED = -2e300, -1e300


class Candidates(NamedTuple):
    """The tokens of each row, best first. A filter's edge may round either way, so there are three kept sets."""

    ids: torch.Tensor
    log_weights: torch.Tensor
    surely: torch.Tensor
    kept: torch.Tensor
    possibly: torch.Tensor


def column(inputs: Inputs, name: str, off: float = 0) -> torch.Tensor:
    """A setting as [rows, 1]: int64, or float64 that holds its float32 value."""
    logits, value = inputs["logits"], off if inputs[name] is None else inputs[name]
    dtype = torch.int64 if name in INTEGERS else torch.float32
    values = torch.as_tensor(value, dtype=dtype, device=logits.device).expand(len(logits))[:, None]
    return values.double() if values.is_floating_point() else values


def _keys(logits: torch.Tensor) -> torch.Tensor:
    keys = logits.double().nan_to_num(nan=_NAN, neginf=_MASKED, posinf=math.inf)
    return keys.masked_fill(keys == 0, 0.0)


def _lowest_id_of_best(values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return ids.where(values == values.amax(1, keepdim=True), values.shape[1]).amin(1)


def candidates(inputs: Inputs) -> Candidates:
    values, ids = (-_keys(inputs["logits"])).sort(dim=1, stable=True)
    values, ranks = -values, torch.arange(ids.shape[1], device=ids.device)
    temperature, top_k = column(inputs, "temperature"), column(inputs, "top_k")
    top_p, min_p = column(inputs, "top_p", 1).nan_to_num(nan=1.0), column(inputs, "min_p").nan_to_num(nan=0.0)

    random = (temperature > 0) & (values[:, :1] > _MASKED) & (values[:, :1] < math.inf)
    eligible = random & (values > _MASKED) & ((top_k <= 0) | (ranks < top_k))
    log_weights = ((values - values[:, :1]) / temperature).where(eligible, -math.inf).where(ranks > 0, 0.0)
    weights = log_weights.exp()
    ahead, total = weights.cumsum(1) - weights, weights.sum(1, keepdim=True)
    # A tie with the best token weighs exactly 1 in any precision.
    weight_error = (SLACK + _LOG_ERROR * log_weights.abs()) * (values < values[:, :1])

    def kept(lean: int) -> torch.Tensor:
        nucleus = (top_p >= 1) | (ahead < top_p * total * (1 + lean * SLACK))
        likely = (min_p <= 0) | (log_weights + lean * weight_error >= min_p.log())
        return (eligible & nucleus & likely) | (ranks == 0)

    return Candidates(ids, log_weights, kept(-1), kept(0), kept(1))


def draws(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The right token of each row, and [rows, V] of whether a token could win in fp32."""
    ids, log_weights, surely, kept, possibly = candidates(inputs)
    u = uniforms(ids.shape[1], column(inputs, "seed"), column(inputs, "offset")).gather(1, ids)
    noise = -torch.log1p(-u)
    scores = log_weights - noise.log()
    # Rounding u to fp32 moves log(noise) by up to an ulp, and by far more as u nears 1.
    error = SLACK + _LOG_ERROR * (log_weights.abs() + noise.log().abs()) + FP32_STEP * u / ((1 - u) * noise)
    to_beat = (scores - error).where(surely, -math.inf).amax(1, keepdim=True)
    could_win = possibly & (scores + error >= to_beat)
    return _lowest_id_of_best(scores.where(kept, -math.inf), ids), torch.empty_like(kept).scatter_(1, ids, could_win)


def evaluate(inputs: Inputs) -> torch.Tensor:
    if "seed" in inputs:
        return draws(inputs)[0]
    keys = _keys(inputs["logits"])
    return _lowest_id_of_best(keys, torch.arange(keys.shape[1], device=keys.device))


def canonical(result: Any, inputs: Inputs) -> Any:
    """Replaces a token that could win at a near-tie with the one that wins in float64."""
    rows, size = inputs["logits"].shape
    if not isinstance(result, torch.Tensor) or result.shape != (rows,) or result.is_floating_point():
        return result
    if bool(((result < 0) | (result >= size)).any()):
        raise KernelFault("gave a token id that is out of range")
    right, could_win = draws(inputs)
    near_tie = could_win.gather(1, result.long()[:, None])[:, 0]
    # In place, because the check goes on to ask whether this tensor is the kernel's `out`.
    return result.copy_(right.where(near_tie, result))
