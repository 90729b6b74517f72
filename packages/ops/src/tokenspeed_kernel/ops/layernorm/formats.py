"""The signatures and traits of the norms."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

__all__ = ["limits", "qk_signature", "signature"]


def qk_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(q=dense_tensor_format(dtype), k=dense_tensor_format(dtype))


def limits(size: int) -> dict[str, object]:
    """The traits of a norm over `size` channels. Its options add same_weight_dtype, gemma and has_residual."""
    return {"k_align_8": size % 8 == 0, "k_max_8192": size <= 8192, "k_max_32768": size <= 32768}
