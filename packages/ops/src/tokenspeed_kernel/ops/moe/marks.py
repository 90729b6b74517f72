"""Telling what has happened to weights from their contents.

Identity, addresses and version counters all change when a module is copied or moved, and none of them changes when a
loader writes through `.data`. A sample of each expert's bytes does just the opposite.
"""

from __future__ import annotations

import functools
import math
import random
import zlib
from collections.abc import Mapping

import attrs
import torch

_SAMPLES = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By attribute: the experts whose values differ, or None if the tensor came, went, or changed its shape or dtype.
Changes = dict[str, frozenset[int] | None]


@attrs.frozen
class Mark:
    shape: tuple[int, ...]
    dtype: torch.dtype
    digests: tuple[int, ...]  # one for each index of the first axis


def marks_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Mark]:
    """This reads the tensors on the host."""
    return {name: Mark(tuple(x.shape), x.dtype, _digests(x)) for name, x in tensors.items()}


def changes(old: Mapping[str, Mark], new: Mapping[str, Mark]) -> Changes:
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
