"""Telling what has happened to prepared weights: a `Fingerprint` by their contents, a `Watch` without reading them.

Identity, addresses and version counters all change when a module is copied or moved, and none of them changes when a
loader writes through `.data`. A sample of each expert's bytes does just the opposite.

A write moves a tensor's version counter, except through `.data` and in inference tensors, and loaders use both. So a
watched tensor's `.data` shares its counter, and an inference tensor becomes an ordinary one on the same memory.
"""

from __future__ import annotations

import functools
import math
import random
import sys
import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.internals import version_of
from tokenspeed_kernel.ops.moe.attributes import Attributes, tensors_in

_SAMPLES = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By attribute: the experts whose values differ, or None if the tensor came, went, or changed its shape or dtype.
Changes = dict[str, frozenset[int] | None]

# On the stand-in for `w` that a compiled call makes, which may hold aliases: whether w's own tensors count all writes.
IN_TRACE = "_tskernel_in_trace"

_address_of = torch.Tensor.data_ptr


@attrs.frozen
class Fingerprint:
    shape: tuple[int, ...]
    dtype: torch.dtype
    digests: tuple[int, ...]  # one for each index of the first axis


# The pickles of prepared layers that users have saved name this class `marks.Mark`.
Mark, sys.modules[f"{__package__}.marks"] = Fingerprint, sys.modules[__name__]


def fingerprints_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Fingerprint]:
    """This reads the tensors on the host."""
    return {name: Fingerprint(tuple(x.shape), x.dtype, _digests(x)) for name, x in tensors.items()}


def changes(old: Mapping[str, Fingerprint], new: Mapping[str, Fingerprint]) -> Changes:
    found: Changes = {}
    for name in sorted({*old, *new}):
        a, b = old.get(name), new.get(name)
        if a is None or b is None or (a.shape, a.dtype, len(a.digests)) != (b.shape, b.dtype, len(b.digests)):
            found[name] = None
        elif a.digests != b.digests:
            found[name] = frozenset(i for i, digest in enumerate(a.digests) if digest != b.digests[i])
    return found


def not_covered(wanted: Changes, actual: Changes) -> list[str]:
    """The attributes of which some part has changed in `wanted` but not in `actual`."""

    def is_covered(name: str, experts: frozenset[int] | None) -> bool:
        changed = actual.get(name, frozenset())
        return changed is None or (experts is not None and experts <= changed)

    return [name for name, experts in wanted.items() if not is_covered(name, experts)]


def _digests(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_meta or not tensor.numel():
        return ()
    bits = torch.atleast_1d(tensor.detach().view(_INTEGERS[tensor.itemsize])).unsqueeze(-1)
    places = torch.tensor(_places(math.prod(bits.shape[1:])), device=tensor.device)
    sample = bits[(slice(None), *torch.unravel_index(places, bits.shape[1:]))]
    rows = sample.flatten().view(torch.uint8).view(len(bits), -1).tolist()
    return tuple(zlib.crc32(bytes(row)) for row in rows)


@functools.lru_cache(maxsize=64)
def _places(size: int) -> list[int]:
    """Scattered, because a regular step could fall only on places that a shuffle leaves alone."""
    generator = random.Random(0)
    # Of the generator's methods, only random() gives the same sequence in every Python.
    return list(range(size)) if size <= _SAMPLES else [int(generator.random() * size) for _ in range(_SAMPLES)]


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
