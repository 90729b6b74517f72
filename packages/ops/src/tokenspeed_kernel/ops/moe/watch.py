"""Telling, without reading them, that prepared weights may have been written or replaced.

A write moves a tensor's version counter, except through `.data` and in inference tensors, and loaders use both. So a
watched tensor's `.data` shares its counter, and an inference tensor becomes an ordinary one on the same memory.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.attributes import Attributes

IN_TRACE = "_tskernel_in_trace"  # marks the stand-in for `w` that a compiled call makes


class Watch:
    """It keeps none of the tensors' memory alive."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._locate(tensors)
        self._has_all_counters = True
        with torch.inference_mode(False), torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            # The node lets go of what it has saved when its output dies.
            self._output = _Saving.apply(anchor, *map(_counter_of, tensors.values()))  # type: ignore[no-untyped-call]
        self._node = self._output.grad_fn

    def _locate(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._addresses = [(name, x.data_ptr()) for name, x in tensors.items()]
        # New weights may get the address of freed ones.
        self._freed: list[object] = []
        self._storages = [weakref.ref(x.untyped_storage(), self._freed.append) for x in tensors.values()]

    def following(self, aliases: Mapping[str, torch.Tensor]) -> Watch:
        """Inside an operator, where counters are out of reach: those that have not moved, and the new addresses."""
        watch = self
        try:
            self._node.saved_tensors  # noqa: B018
        except RuntimeError:
            watch = Watch({})
        watch._locate(aliases)
        watch._has_all_counters = False
        return watch

    def is_untouched(self, found: Attributes) -> bool:
        try:
            self._node.saved_tensors  # noqa: B018
        except RuntimeError:
            return False
        for name, address in self._addresses:
            if found[name].data_ptr() != address:
                return False
        return not self._freed and (self._has_all_counters or IN_TRACE in found)


class _Saving(torch.autograd.Function):
    """torch's public way to compare version counters: saved tensors raise when they are read after a write."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def _counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares the version counter."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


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
