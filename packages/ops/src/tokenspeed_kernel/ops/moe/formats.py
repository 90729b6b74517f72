"""The signatures and traits of the mixture-of-experts ops."""

from __future__ import annotations

import torch

from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

WEIGHT_DTYPES = ("unquant", "fp8", "mxfp4", "nvfp4")
FP8_BLOCK = (128, 128)
LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def signature(dtype: torch.dtype) -> FormatSignature:
    """The signature of `moe.apply`. The weights' format is a trait, since a plan is made before they exist."""
    return format_signature(x=dense_tensor_format(dtype))


def router_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(router_logits=dense_tensor_format(dtype))
