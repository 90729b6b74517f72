"""Poisoned memory, and watching what a kernel writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALLOCATORS = frozenset(
    {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided}
)
# A larger buffer is there to give its tensor huge offsets. It is neither initialised nor copied.
_LARGEST_WATCHED = 2**31


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, in which a NaN equals itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Set every bit. That is NaN in each float dtype but e4m3fnuz, where it is -240: past the working range."""
    bits(tensor).fill_(255 if tensor.element_size() == 1 else -1)
    return tensor


def _buffer(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory around a tensor, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what `torch.empty` and its kin return in this thread.

    The allocator recycles memory, so an output that a kernel forgot to write may hold an earlier call's right answer.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS and result.numel():
            _buffer(result).fill_(255)
        return result


class Snapshot:
    """A tensor's bits, and those of the buffer around it, as they were before a call."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._view = view = bits(tensor)
        self._values = view.clone()
        guarded = view.numel() * view.element_size() < view.untyped_storage().nbytes() <= _LARGEST_WATCHED
        self._around = _buffer(view).clone() if guarded else None

    def changed(self) -> bool:
        return not torch.equal(bits(self._tensor), self._values)

    def changed_around(self) -> bool:
        if self._around is None:
            return False
        view = self._view
        if self.changed():
            self._around.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view)
        return not torch.equal(_buffer(view), self._around)
