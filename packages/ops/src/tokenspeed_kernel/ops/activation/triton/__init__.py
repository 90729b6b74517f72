"""The portable gated activations, and the names under which tokenspeed-kernel's engines import the public ops."""

from functools import partial

import torch

from tokenspeed_kernel.ops.activation import act_and_mul_quantize_fp8, formats, silu_and_mul, swiglu_oai
from tokenspeed_kernel.ops.activation.triton import gated
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.ops.triton_support.declare import declare

__all__ = ["fused_swiglu_fp8_ue8m0", "silu_and_mul", "swiglu_oai"]

QUANTIZING = "activation.act_and_mul_quantize_fp8", gated.act_and_mul_quantize_fp8, formats.signature

for _activation, _mode in formats.MODES.items():
    declare(f"activation.{_mode}", partial(gated.act_and_mul, _activation), formats.signature)
declare(*QUANTIZING, TRITON, {"dtype": {torch.float8_e4m3fn}})


def fused_swiglu_fp8_ue8m0(gate_up: torch.Tensor, swiglu_limit: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """`act_and_mul_quantize_fp8` in groups of 128 with packed scales. Only a positive limit clips."""
    limit = None if swiglu_limit <= 0 else swiglu_limit
    return act_and_mul_quantize_fp8(gate_up, limit=limit, group_size=128, scale_encoding="packed_ue8m0")
