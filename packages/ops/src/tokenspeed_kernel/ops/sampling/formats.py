"""The signature of `argmax` and `sample`. They ask for no traits."""

from __future__ import annotations

import torch

from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature


def signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(logits=dense_tensor_format(dtype))
