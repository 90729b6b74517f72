"""The portable Triton quantizers."""

import torch

from tokenspeed_kernel.ops.quantization.triton.per_tensor import quantize_per_tensor
from tokenspeed_kernel.ops.quantization.triton.registration import SIGNATURES, TAGS, register_with_scale
from tokenspeed_kernel.ops.triton_support import FP8_TRITON
from tokenspeed_kernel.registry import Priority, register_kernel

register_kernel(
    "quantization",
    "fp8",
    name="triton_quantize_fp8",
    solution="triton",
    capability=FP8_TRITON,
    signatures=SIGNATURES,
    priority=Priority.PORTABLE,
    tags=TAGS,
)(quantize_per_tensor)
register_with_scale(torch.float8_e4m3fn, FP8_TRITON)
