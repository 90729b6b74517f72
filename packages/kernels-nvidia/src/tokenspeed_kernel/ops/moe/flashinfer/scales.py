"""The global scales of an NVFP4 layer whose activations are quantized too."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.moe.flashinfer.library import refusal
from tokenspeed_kernel.ops.moe.flashinfer.weights import Projection
from tokenspeed_kernel.ops.moe.layer import layer_of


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
