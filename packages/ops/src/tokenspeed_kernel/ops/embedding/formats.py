"""The signatures and traits of the rotary embeddings."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.kvcache import formats as kvcache
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature


def signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(q=dense_tensor_format(dtype), k=dense_tensor_format(dtype))


def mla_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(**dict.fromkeys(("q_rope", "k_rope", "q_nope", "k_nope"), dense_tensor_format(dtype)))


def traits(
    dtype: torch.dtype,
    head_size: int,
    rotary_dim: int,
    table_dtype: torch.dtype,
    is_neox: bool,
    cache_dtype: torch.dtype | None = None,
    has_q_out: bool = False,
    has_k_out: bool = False,
) -> dict[str, object]:
    """What `apply_rope` asks of a kernel. `cache_dtype` is None unless it also stores the keys and values."""
    return kvcache.traits(dtype, cache_dtype or dtype) | {
        "head_size": head_size,
        "rotary_dim": rotary_dim,
        "partial_rotary": rotary_dim < head_size,
        "table_dtype": table_dtype,
        "is_neox": is_neox,
        "has_fused_kv": cache_dtype is not None,
        "has_q_out": has_q_out,
        "has_k_out": has_k_out,
    }


def mla_traits(
    rotary_dim: int,
    nope_dim: int,
    table_dtype: torch.dtype,
    is_neox: bool,
    quantize_dtype: torch.dtype,
    has_scale_q_tensor: bool = False,
    has_scale_kv_tensor: bool = False,
) -> dict[str, object]:
    """What `apply_rope_mla` asks of a kernel."""
    return {
        "rotary_dim": rotary_dim,
        "nope_dim": nope_dim,
        "table_dtype": table_dtype,
        "is_neox": is_neox,
        "quantize_dtype": quantize_dtype,
        "has_scale_q_tensor": has_scale_q_tensor,
        "has_scale_kv_tensor": has_scale_kv_tensor,
    }
