"""The set of calls that share one tuned choice."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import attrs

Option = bool | int | float | str | None


def _sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    # The concrete types come first, as a test against an abstract one takes several times as long.
    if not isinstance(sizes, (dict, Mapping)) or not all(
        isinstance(name, str) and isinstance(size, (int, Integral)) and int(size) >= 0 for name, size in sizes.items()
    ):
        raise TypeError(f"sizes must map names to integers, none negative, such as {{'M': 16}}; got {sizes!r}")
    return {name: int(size) for name, size in sizes.items()}


def _rounded_up(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: 1 << max(size - 1, 0).bit_length() for name, size in _sizes(sizes).items()}


def plain_options(options: Mapping[str, Any]) -> dict[str, Option]:
    """As JSON holds them: a dtype or a block shape becomes its text."""
    if not isinstance(options, (dict, Mapping)):
        raise TypeError(f"options must map names to values; got {options!r}")
    return {name: _plain(value) for name, value in options.items()}


def _plain(value: Any) -> Option:
    if value is None or isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    return str(tuple(value) if isinstance(value, list) else value)


def _doublings(ours: Mapping[str, int], theirs: Mapping[str, int]) -> float:
    return sum(abs(math.log2(max(size, 1) / max(theirs[name], 1))) for name, size in ours.items())


def _items(mapping: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    return frozenset(mapping.items())


@attrs.frozen(cache_hash=True)
class ShapeClass:
    """`batch` holds the sizes that change from step to step, each rounded up to a power of two.

    `sizes` are those that the model fixes, and `options` whatever else bears on a kernel's time.
    """

    batch: Mapping[str, int] = attrs.field(factory=dict, converter=_rounded_up, eq=_items)
    sizes: Mapping[str, int] = attrs.field(factory=dict, converter=_sizes, eq=_items)
    options: Mapping[str, Option] = attrs.field(factory=dict, converter=plain_options, eq=_items)

    @property
    def largest(self) -> dict[str, int]:
        """The shape of its largest call, which is the one that is timed."""
        return {**self.batch, **self.sizes}

    def distance(self, other: ShapeClass) -> float:
        """In doublings, summed over the sizes, with the batch's counted twice. Infinite if anything else differs."""
        if (self.options, self.batch.keys(), self.sizes.keys()) != (
            other.options,
            other.batch.keys(),
            other.sizes.keys(),
        ):
            return math.inf
        return 2 * _doublings(self.batch, other.batch) + _doublings(self.sizes, other.sizes)

    def __str__(self) -> str:
        batch = (
            f"{name}={size // 2 + 1}..{size}" if size > 2 else f"{name}={size}" for name, size in self.batch.items()
        )
        return " ".join([*batch, *(f"{name}={size}" for name, size in self.sizes.items())])
