"""The norms in float64, and what fp32 arithmetic may add."""

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.rowwise.bound import APPROXIMATION, ROUNDING, Exact
from tokenspeed_kernel.numerics.rowwise.definition import Results

# A sum of squares may be shared by as few lanes as this, each adding its part in turn, and joined in a tree this deep.
_LANES, _TREE = 256, 16


def _norm(x: torch.Tensor, weight: torch.Tensor, inputs: Inputs) -> Exact:
    K = x.shape[-1]
    root = torch.sqrt(torch.einsum("...k,...k->...", x, x) / K + inputs["eps"])
    value = x / root[..., None] * (weight.double() + inputs["gemma"])
    # Squares are positive, so nothing cancels: squaring, each addition on the way, the mean and eps count once each.
    mean = (1 + K / _LANES + _TREE + 2) * ROUNDING + APPROXIMATION
    # The root halves that. It may be a square root and a division, and then come 1 + weight and two products.
    return Exact(value, value.abs() * (mean / 2 + 2 * APPROXIMATION + 3 * ROUNDING))


def rows(inputs: Inputs) -> Results:
    """The fp32 sum is what is normalised, and what is rounded into `residual_out`."""
    x, residual = inputs["x"].double(), inputs["residual"]
    if residual is None:
        return {"out": _norm(x, inputs["weight"], inputs)}
    total = (x + residual.double()).float()
    return {"out": _norm(total.double(), inputs["weight"], inputs), "residual_out": total}


def heads(inputs: Inputs) -> Results:
    return {f"{name}_out": _norm(inputs[name].double(), inputs[f"{name}_weight"], inputs) for name in "qk"}
