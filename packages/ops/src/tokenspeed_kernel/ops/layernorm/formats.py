"""The signatures and traits of the norms."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

__all__ = ["qk_signature", "signature", "traits"]


def qk_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(q=dense_tensor_format(dtype), k=dense_tensor_format(dtype))


def traits(size: int, same_weight_dtype: bool, gemma: bool, has_residual: bool = False) -> dict[str, object]:
    """What a norm over `size` channels asks of a kernel."""
    return {
        "k_align_8": size % 8 == 0,
        "k_max_8192": size <= 8192,
        "k_max_32768": size <= 32768,
        "same_weight_dtype": same_weight_dtype,
        "gemma": gemma,
        "has_residual": has_residual,
    }
