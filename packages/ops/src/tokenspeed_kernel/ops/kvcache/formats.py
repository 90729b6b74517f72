"""The signature of `store_kv_cache`, and its one trait."""

from __future__ import annotations

from functools import cache

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

Scale = torch.Tensor | float | None

# How a store changes the values: not at all, or into one of the FP8 types.
CONVERSIONS = {"none": None, "fp8": torch.float8_e4m3fn, "fp8_fnuz": torch.float8_e4m3fnuz}


@cache
def signature(dtype: torch.dtype) -> FormatSignature:
    """`dtype` is that of the new keys and values."""
    return format_signature(k=dense_tensor_format(dtype), v=dense_tensor_format(dtype))


def conversion(source: torch.dtype, target: torch.dtype) -> str:
    if source in FP8_MAX or target not in FP8_MAX:
        return "none"
    return next(name for name, dtype in CONVERSIONS.items() if dtype == target)
