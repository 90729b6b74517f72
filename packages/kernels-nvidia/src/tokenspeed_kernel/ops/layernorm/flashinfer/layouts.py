"""What FlashInfer's norms can address. It has them in the CuTe DSL and, where that is missing, in CUDA.

Which one runs is not ours to choose, so operands meet the assumptions of both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from tokenspeed_kernel.ops.core.vendor import has_aligned_heads
from tokenspeed_kernel.ops.tensors import fresh_copy

# The CUDA kernels compute offsets in 32 bits.
_MAX_ELEMENTS = 2**31


def fits(tensor: torch.Tensor) -> bool:
    if not has_aligned_heads(tensor):
        return False
    if tensor.is_contiguous():
        # The CuTe kernels assume that a contiguous matrix starts as well aligned as its rows are long.
        return tensor.data_ptr() % math.gcd(128, tensor.shape[-1] * tensor.itemsize) == 0
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) < _MAX_ELEMENTS


def readable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if fits(tensor) else fresh_copy(tensor)


def in_parts(*tensors: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    """Tensors of one shape, cut along the first axis so that a contiguous part can be addressed."""
    first = tensors[0]
    if first.numel() <= _MAX_ELEMENTS:
        return (tensors,)
    rows = _MAX_ELEMENTS // first[0].numel()
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
