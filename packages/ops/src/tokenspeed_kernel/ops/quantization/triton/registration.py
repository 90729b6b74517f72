"""Declaring the Triton quantizer. The AMD package declares it again for e4m3fnuz."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.per_group import quantize_per_group
from tokenspeed_kernel.ops.quantization.triton.per_tensor import quantize_per_tensor
from tokenspeed_kernel.ops.triton_support import replayed
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel

SIGNATURES = [formats.signature(dtype) for dtype in formats.FLOAT_DTYPES]
TAGS = frozenset({"determinism", "portability"})


@replayed()
def quantize_with_scale(
    x: torch.Tensor,
    *,
    granularity: str,
    group_size: int | None,
    scale_encoding: str,
    dtype: torch.dtype,
    column_major_scales: bool = False,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    M, K = x.shape
    shape, scale_dtype = formats.scale_shape(M, K, granularity, group_size), formats.SCALE_ENCODINGS[scale_encoding]
    if granularity == "tensor":
        scales = x.new_empty(shape, dtype=scale_dtype)
        return quantize_per_tensor(x, scales, dtype, find_scale=True), scales
    if column_major_scales:
        scales = formats.empty_column_major(M, shape[1], scale_dtype, x.device)
    else:
        scales = x.new_empty(shape, dtype=scale_dtype)
    return quantize_per_group(x, scales, group_size or K, dtype, enable_pdl), scales


def register_with_scale(dtype: torch.dtype, capability: CapabilityRequirement, suffix: str = "") -> None:
    register_kernel(
        "quantization",
        "fp8_with_scale",
        name=f"triton_quantize_fp8_with_scale{suffix}",
        solution="triton",
        features={"column_major_scales", "pdl"},
        capability=capability,
        evidence=portable_evidence(capability),
        signatures=SIGNATURES,
        traits={"dtype": {dtype}},
        priority=Priority.PORTABLE,
        tags=TAGS,
    )(quantize_with_scale)
