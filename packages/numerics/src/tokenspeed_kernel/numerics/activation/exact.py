"""The gated activations in float64, and what fp32 arithmetic may add."""

import math

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.rowwise.bound import APPROXIMATION, FLUSHED, ROUNDING, Exact
from tokenspeed_kernel.numerics.rowwise.definition import Results

# An exponential, a division, and the sums and products around them.
_RELATIVE = 2 * APPROXIMATION + 8 * ROUNDING
# The exponent's factors and their products each round, and exp turns that absolute error into a relative one.
_PER_UNIT_OF_EXPONENT = 4 * ROUNDING
# 1 + erf and 1 + tanh cancel for negative gates, and keep the absolute error of a number near 1.
_CANCELLATION = 8 * ROUNDING


def gated(activation: str | None, inputs: Inputs) -> Results:
    """`activation` is None for the op whose inputs name it."""
    activation, limit, x = activation or inputs["activation"], inputs.get("limit", math.inf), inputs["x"].double()
    K = x.shape[1] // 2
    gate, up = x[:, :K], x[:, K:]
    gate = torch.where(gate > limit, limit, gate)
    up = torch.where(up.abs() > limit, up.sign() * limit, up) + (activation == "swiglu_oai")
    if activation in ("gelu", "gelu_tanh"):
        inner = (2 / math.pi) ** 0.5 * gate * (1 + 0.044715 * gate * gate)
        value = gate * (1 + (torch.erf(gate / 2**0.5) if activation == "gelu" else torch.tanh(inner))) / 2 * up
        error = _CANCELLATION * (gate * up).abs()
    else:
        exponent = inputs.get("alpha", 1.0) * gate
        value = gate / (1 + torch.exp(-exponent)) * up
        error = _PER_UNIT_OF_EXPONENT * (value * exponent).abs() / (1 + torch.exp(exponent))
    # The sigmoid, or its product with the gate, may be flushed before the remaining factors apply.
    return {"out": Exact(value, error + _RELATIVE * value.abs() + FLUSHED * (1 + gate.abs()) * up.abs())}
