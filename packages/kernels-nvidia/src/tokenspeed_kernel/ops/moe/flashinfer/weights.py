"""A layer's weights, activation and NVFP4 global scales, as FlashInfer takes them."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.moe.layer import Activation, layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, refusal, replace_weights
from tokenspeed_kernel.ops.quantization.microscaling import swizzle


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


@attrs.frozen
class GlobalScales:
    """Multipliers from stored to true values, each float32 [E]. FlashInfer's quantizers take their reciprocals."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    x: torch.Tensor  # Gate and up read one copy of x, so this is the larger of their input scales.
    h: torch.Tensor


def global_scales(w: Any) -> GlobalScales:
    def read(name: str) -> torch.Tensor:
        scale: torch.Tensor = getattr(w, name)
        if not (scale.isfinite() & (scale > 0)).all():
            raise refusal(f"FlashInfer divides by the global scales, so w.{name} must be positive and finite")
        return scale

    weights = read("w13_weight_scale_2")
    return GlobalScales(
        gate=weights[:, 0],
        up=weights[:, 1],
        down=read("w2_weight_scale_2"),
        x=read("w13_input_scale").amax(dim=1),
        h=read("w2_input_scale"),
    )


def check_one_limit_serves(w: Any, scales: GlobalScales) -> None:
    """The fused kernels clamp both halves at one value, before they correct for a difference in their scales."""
    if layer_of(w).activation.limit != math.inf and not torch.equal(scales.gate, scales.up):
        raise refusal("with a SwiGLU limit, FlashInfer needs w.w13_weight_scale_2 to be the same for gate and up")


def with_bias_in(projection: Projection, *units: torch.Tensor) -> Projection:
    """Divide the bias by one unit [E] for each equal block of rows."""
    if projection.bias is None:
        return projection
    blocks = projection.bias.unflatten(1, (len(units), -1))
    return projection._replace(bias=(blocks / torch.stack(units, dim=1)[..., None]).flatten(1))
