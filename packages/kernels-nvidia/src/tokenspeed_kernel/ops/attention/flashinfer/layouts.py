"""Which tensors FlashInfer can read as they lie. It checks none of this itself."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.tensors import fresh_copy


def has_aligned_heads(tensor: torch.Tensor) -> bool:
    """Whether each head is contiguous and starts on 16 bytes, as TMA and vector loads need."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % 16 == 0
        and all(tensor.shape[-1] <= stride < 2**31 and stride * tensor.itemsize % 16 == 0 for stride in outer)
    )


def with_aligned_heads(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if has_aligned_heads(tensor) else fresh_copy(tensor)


def can_read_caches(k_cache: torch.Tensor, v_cache: torch.Tensor) -> bool:
    """The paged kernels address both caches with the strides of the keys."""
    return k_cache.stride() == v_cache.stride() and has_aligned_heads(k_cache) and has_aligned_heads(v_cache)
