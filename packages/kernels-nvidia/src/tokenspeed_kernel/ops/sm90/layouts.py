"""Which tensors TMA can read as they lie."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.tensors import fresh_copy


def suits_tma(tensor: torch.Tensor) -> bool:
    """The channels are contiguous, and each other axis that moves does so by a multiple of 16 bytes below 2^40."""
    steps = [stride * tensor.itemsize for stride in strides_of(tensor)[:-1]]
    return tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0 and all(0 < s < 2**40 and s % 16 == 0 for s in steps)


def for_tma(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if suits_tma(tensor) else fresh_copy(tensor)


def strides_of(tensor: torch.Tensor) -> list[int]:
    """An axis of one element can have any stride, which TMA would check all the same."""
    return [
        stride if size > 1 else tensor.shape[-1] for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
