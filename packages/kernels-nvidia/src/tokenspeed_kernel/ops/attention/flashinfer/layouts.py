"""Which tensors FlashInfer can read as they lie. It checks none of this itself."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.core.vendor import has_aligned_heads, with_aligned_heads

__all__ = ["can_read_caches", "has_aligned_heads", "with_aligned_heads"]


def can_read_caches(k_cache: torch.Tensor, v_cache: torch.Tensor) -> bool:
    """The paged kernels address both caches with the strides of the keys."""
    return k_cache.stride() == v_cache.stride() and has_aligned_heads(k_cache) and has_aligned_heads(v_cache)
