"""Telling, without reading them, that prepared weights may have been written or replaced.

A write moves a tensor's version counter, except through `.data` and in inference tensors, and loaders use both. So a
watched tensor's `.data` shares its counter, and an inference tensor becomes an ordinary one on the same memory.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.internals import version_of
from tokenspeed_kernel.ops.moe.attributes import Attributes
from tokenspeed_kernel.ops.moe.weights import tensors_in

# On the stand-in for `w` that a compiled call makes, which may hold aliases: whether w's own tensors count all writes.
IN_TRACE = "_tskernel_in_trace"


_address_of = torch.Tensor.data_ptr


class Watch:
    """It keeps none of the tensors' memory alive. A tensor whose writes are not all counted always seems touched."""

    def __init__(self, found: Attributes, names: Iterable[str]) -> None:
        tensors, is_counted = tensors_in(found, names), found.get(IN_TRACE, True)
        self._states = []
        for name, x in tensors.items():
            version = version_of(x) if is_counted and not x.is_inference() else None
            counter = None if IN_TRACE in found else _counter_of(x)
            self._states.append((name, _address_of(x), counter, version, type(x)))
        # New weights may get the address of freed ones.
        self._freed: list[object] = []
        self._storages = [weakref.ref(x.untyped_storage(), self._freed.append) for x in tensors.values()]

    def is_untouched(self, found: Attributes) -> bool:
        try:
            for name, address, counter, version, kind in self._states:
                x = found[name]
                if _address_of(x) != address or version_of(x if counter is None else counter) != version:
                    return False
                if type(x) is not kind and not found.get(IN_TRACE):
                    return False
        except RuntimeError:  # an inference tensor
            return False
        return not self._freed

    def covers(self, tensor: torch.Tensor) -> bool:
        return any(storage() is tensor.untyped_storage() for storage in self._storages)

    def is_in_place(self, found: Attributes) -> bool:
        """Whether each tensor still has its memory, whatever was written there."""
        return not self._freed and all(
            isinstance(x := found.get(name), torch.Tensor) and x.data_ptr() == address
            for name, address, *_ in self._states
        )


def _counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty, plain tensor that shares the version counter and is quicker to ask. An operator cannot make one."""
    with torch.inference_mode(False):
        alias = tensor.detach()
        alias.data = alias.new_empty(0)
    return alias


def are_counted(tensors: Iterable[object]) -> bool:
    """Whether `count_all_writes` has been at these, or at the tensors that they were copied from."""
    return all(x is None or isinstance(x, _Counting) for x in tensors)


def count_all_writes(w: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """These attributes of `w` stay the same objects where torch allows it, with whatever a loader has attached."""
    for name, tensor in tensors.items():
        if tensor.is_inference():
            with torch.inference_mode(False):
                twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                twin.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                twin.requires_grad_(tensor.requires_grad)
            twin.__class__, twin.__dict__ = tensor.__class__, dict(vars(tensor))
            try:
                torch.utils.swap_tensors(tensor, twin)
            except RuntimeError:  # Something else refers to it, as a compiled function does.
                setattr(w, name, tensor := twin)
        is_plain = type(tensor) is torch.Tensor and tensor.is_leaf
        if (is_plain or isinstance(tensor, torch.nn.Parameter)) and not isinstance(tensor, _Counting):
            # The only subclasses that torch.compile runs as plain tensors are those of `Parameter`.
            tensor.__class__ = _counting(torch.nn.Parameter if is_plain else type(tensor))


class _Counting:
    __slots__ = ()


@functools.cache
def _counting(kind: Any) -> Any:
    """A subclass that differs only in `.data`. A parameter's pickle does not name its class."""
    return type(kind.__name__, (kind, _Counting), {"data": property(kind.detach, kind.data.__set__)})
