"""Which activations a kernel's threads can copy 16 bytes at a time."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.tensors import fresh_copy, has_aligned_rows


def for_gathering(x: torch.Tensor) -> torch.Tensor:
    """Triton knows that rows start on 16 bytes only from a stride that is a multiple of 16 elements."""
    return x if has_aligned_rows(x) and x.stride(0) % 16 == 0 else fresh_copy(x)
