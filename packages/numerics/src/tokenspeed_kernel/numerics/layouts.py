"""Places in memory that break careless kernels. Each takes a tensor and returns it laid out that way.

The gaps are poisoned: a kernel that reads one gives NaN, and one that writes there is caught by the check.
"""

import math
from collections.abc import Callable

import torch

from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.runners import SkipCase, require_memory

__all__ = [
    "AWKWARD",
    "Layout",
    "broadcast",
    "far",
    "framed",
    "heads_first",
    "misaligned",
    "odd_pitch",
    "padded",
    "strided",
    "transposed",
]

Layout = Callable[[torch.Tensor], torch.Tensor]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _view(buffer: torch.Tensor, tensor: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
    view = buffer.as_strided(tensor.shape, strides, offset)
    bits(view).copy_(bits(tensor))
    return view


def _place(tensor: torch.Tensor, *, step: int = 1, gap: int = 16, shift: int = 0) -> torch.Tensor:
    """Elements `step` apart, rows `gap` past a multiple of 16 apart, the first `shift` past an aligned address."""
    strides: list[int] = []
    span = step
    for size in reversed(tensor.shape):
        strides.insert(0, span)
        span = _round_up(span * size, 16) + gap
    guard = _round_up(2 * max(strides, default=1), 256)
    buffer = poison(tensor.new_empty(guard + shift + span + guard))
    return _view(buffer, tensor, strides, guard + shift)


def padded(tensor: torch.Tensor) -> torch.Tensor:
    """Some columns of a wider tensor, with every row aligned: a slice of a fused projection."""
    return _place(tensor)


def misaligned(tensor: torch.Tensor) -> torch.Tensor:
    """Aligned strides from an address that is one element off."""
    return _place(tensor, shift=1)


def odd_pitch(tensor: torch.Tensor) -> torch.Tensor:
    """An aligned first row, and an odd distance between rows."""
    return _place(tensor, gap=3)


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """Every second element: no axis has stride 1."""
    return _place(tensor, step=2)


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    """The last two axes swapped in memory. A vector is strided instead."""
    return tensor.mT.contiguous().mT if tensor.ndim >= 2 else strided(tensor)


def heads_first(tensor: torch.Tensor) -> torch.Tensor:
    """[..., tokens, heads, channels] with each head's tokens together in memory."""
    return tensor.transpose(-3, -2).contiguous().transpose(-3, -2)


def framed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, in the middle of a larger buffer."""
    return padded(tensor.flatten()).view(tensor.shape)


def broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """The first entry of the first axis, repeated with stride 0. This layout changes the values."""
    return padded(tensor[:1])[0].expand(tensor.shape)


AWKWARD = (misaligned, odd_pitch, strided, transposed)
"""Those that defeat vector loads, and that an output can have too."""


def far(axis: int) -> Layout:
    """Offsets past 2^31 elements along an axis, in a buffer that is never initialised.

    With three or more entries the stride still fits in 32 bits, and only its product with an index does not.
    """

    def place(tensor: torch.Tensor) -> torch.Tensor:
        front = tensor.movedim(axis, 0)
        if len(front) == 1:
            return tensor
        stride = _round_up(2**31 // (len(front) - 1) + 1, 16)
        # An offset that wraps round lands before the tensor. Owning that memory turns a crash of the whole process's
        # GPU context into a failed case.
        size = 2**31 + stride * (len(front) - 1) + front[0].numel()
        require_memory(size * tensor.element_size(), tensor.device)
        try:
            buffer = tensor.new_empty(size)
        except torch.OutOfMemoryError:
            raise SkipCase("another process took the GPU memory that this case needs") from None
        inner = [math.prod(front.shape[later:]) for later in range(2, front.ndim + 1)]
        return _view(buffer, front, [stride, *inner], 2**31).movedim(0, axis)

    return place
