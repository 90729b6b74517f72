"""The signatures of the rotary embeddings."""

from __future__ import annotations

from functools import cache

import torch

from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature


@cache
def signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(q=dense_tensor_format(dtype), k=dense_tensor_format(dtype))


@cache
def mla_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(**dict.fromkeys(("q_rope", "k_rope", "q_nope", "k_nope"), dense_tensor_format(dtype)))
