"""The portable Triton quantizers."""

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.quantization.triton.microscaled import quantize_mxfp4, quantize_mxfp8, quantize_nvfp4
from tokenspeed_kernel.ops.quantization.triton.per_tensor import quantize_per_tensor
from tokenspeed_kernel.ops.quantization.triton.registration import SIGNATURES, TAGS, register_with_scale
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.registry import Priority, register_kernel

register_kernel(
    "quantization",
    "fp8",
    name="triton_quantize_fp8",
    solution="triton",
    capability=TRITON,
    evidence=portable_evidence(TRITON),
    signatures=SIGNATURES,
    priority=Priority.PORTABLE,
    tags=TAGS,
)(quantize_per_tensor)
register_with_scale(torch.float8_e4m3fn, TRITON)
for _mode, _kernel in ("mxfp8", quantize_mxfp8), ("mxfp4", quantize_mxfp4), ("nvfp4", quantize_nvfp4):
    register_kernel(
        "quantization",
        _mode,
        name=f"triton_quantize_{_mode}",
        solution="triton",
        features={"pdl"},
        capability=TRITON,
        evidence=portable_evidence(TRITON),
        signatures=SIGNATURES,
        priority=Priority.PORTABLE,
        tags=TAGS,
    )(_kernel)
