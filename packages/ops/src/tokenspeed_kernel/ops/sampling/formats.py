"""The signature of `argmax` and `sample`. They ask for no traits."""

from __future__ import annotations

from functools import cache

import torch

from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ID_DTYPES = (torch.int32, torch.int64)


@cache
def signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(logits=dense_tensor_format(dtype))


SIGNATURES = tuple(map(signature, LOGIT_DTYPES))
