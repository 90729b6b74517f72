"""The signature of `store_kv_cache`, its one trait, and its features."""

from __future__ import annotations

from functools import cache

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

Scale = torch.Tensor | float | None

# How a store changes the values: not at all, or into one of the FP8 types.
CONVERSIONS = {"none": None, "fp8": torch.float8_e4m3fn, "fp8_fnuz": torch.float8_e4m3fnuz, "e5m2": torch.float8_e5m2}
# Where a store into each of those saturates.
CACHE_MAX = FP8_MAX | {torch.float8_e5m2: 57344.0}


@cache
def signature(dtype: torch.dtype) -> FormatSignature:
    """`dtype` is that of the new keys and values."""
    return format_signature(k=dense_tensor_format(dtype), v=dense_tensor_format(dtype))


def conversion(source: torch.dtype, target: torch.dtype) -> str:
    if source in FP8_MAX or target not in CACHE_MAX:
        return "none"
    return next(name for name, dtype in CONVERSIONS.items() if dtype == target)


FEATURES = frozenset({"e5m2_cache", "head_scales"})
"""What a kernel must declare to get a float8_e5m2 cache, or a contiguous float32 scale for each head."""
