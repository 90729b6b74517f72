"""The names under which tokenspeed-kernel's engines import the public activations."""

import torch

from tokenspeed_kernel.ops.activation import act_and_mul_quantize_fp8, silu_and_mul, swiglu_oai

__all__ = ["fused_swiglu_fp8_ue8m0", "silu_and_mul", "swiglu_oai"]


def fused_swiglu_fp8_ue8m0(gate_up: torch.Tensor, swiglu_limit: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """`act_and_mul_quantize_fp8` in groups of 128 with packed scales. Only a positive limit clips."""
    limit = None if swiglu_limit <= 0 else swiglu_limit
    return act_and_mul_quantize_fp8(gate_up, limit=limit, group_size=128, scale_encoding="packed_ue8m0")
