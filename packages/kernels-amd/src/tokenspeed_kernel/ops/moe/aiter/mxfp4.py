"""GPT-OSS's MXFP4 experts through aiter, on gfx950. From 256 tokens on, aiter rounds the activations to MXFP8.

Its other MXFP4 forms round the activations to FP4, which the op does not allow.
"""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import GFX950, call
from tokenspeed_kernel.ops.moe.aiter.layer import HIDDEN_STEP, Format, register
from tokenspeed_kernel.ops.moe.layer import Activation, layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, projections, refusal

_BUILT_IN = Activation(alpha=1.702, limit=7.0, beta=1.0)
_K_TILE = 256


def _shuffled(projection: Projection, gate_up: bool) -> Projection:
    """With `gate_up`, 16 gate rows alternate with their 16 up rows. The bias stays in halves."""
    values, scales, bias = projection
    assert scales is not None
    experts, rows = values.shape[:2]
    codes = call("ops.shuffle.shuffle_weight_a16w4", (), values, src=values, NLane=16, gate_up=gate_up)
    flat = scales.flatten(0, 1)
    flat = call("ops.shuffle.shuffle_scale_a16w4", (), values, src=flat, experts_cnt=experts, gate_up=gate_up)
    bias = values.new_zeros((experts, rows), dtype=torch.float32) if bias is None else bias
    return Projection(codes, flat.view_as(scales), bias)


def _arrange(w: Any) -> tuple[Projection, Projection]:
    if (activation := layer_of(w).activation) != _BUILT_IN:
        raise refusal(f"aiter's MXFP4 kernels compute {_BUILT_IN}, but this layer has {activation}")
    first, second = projections(w, HIDDEN_STEP, _K_TILE, gate_first=True)
    return _shuffled(first, gate_up=True), _shuffled(second, gate_up=False)


register(
    "mxfp4_moe_apply",
    GFX950,
    Format(
        arrange=_arrange,
        quant_type="per_1x32",
        activation="Swiglu",
        gate_mode="interleave",
        values_dtype=torch.float4_e2m1fn_x2,
        scales="weight_scale",
    ),
    (torch.bfloat16,),
    {
        "weight_dtype": {"mxfp4"},
        "activation": {"swiglu"},
        "internal_activation_dtype": {"fp8"},
        "activation_rounding": {"fp8"},
        "supports_bias": {False, True},
    },
)
