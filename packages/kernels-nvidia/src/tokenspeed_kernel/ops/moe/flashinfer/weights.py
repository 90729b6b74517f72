"""An expert layer's weights and activation, as FlashInfer takes them."""

from __future__ import annotations

import math
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.layer import Activation
from tokenspeed_kernel.ops.moe.padding import Projection, projections, replace_weights, round_up
from tokenspeed_kernel.ops.quantization.microscaling import swizzle

__all__ = ["Projection", "activation_operands", "projections", "round_up", "store", "swizzled"]


def swizzled(projection: Projection) -> Projection:
    """With its scales in the 128x4 order. FlashInfer wants the dtype e4m3 even for UE8M0 bytes."""
    assert projection.scales is not None
    return projection._replace(scales=swizzle(projection.scales).view(torch.float8_e4m3fn))


def activation_operands(
    activation: Activation, first: Projection, unit: torch.Tensor | float = 1.0
) -> dict[str, torch.Tensor | None]:
    """alpha, beta and limit for each expert, or None at their defaults. The last two count in the up rows' `unit`."""

    def per_expert(value: float) -> torch.Tensor:
        return torch.full((len(first.values),), value, dtype=torch.float32, device=first.values.device)

    return {
        "alpha": None if activation.alpha == 1 else per_expert(activation.alpha),
        "beta": None if activation.beta == 0 else per_expert(activation.beta) / unit,
        "limit": None if activation.limit == math.inf else per_expert(activation.limit) / unit,
    }


def store(w: Any, first: Projection, second: Projection, /, **operands: torch.Tensor | None) -> None:
    """Replace the layer's tensors, and add each operand as `flashinfer_<name>`."""
    replace_weights(w, first, second, {f"flashinfer_{name}": operand for name, operand in operands.items()})
