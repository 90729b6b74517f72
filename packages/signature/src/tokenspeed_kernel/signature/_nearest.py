"""The supported signature that is closest to a wanted one, and how it differs."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from tokenspeed_kernel.signature._formats import TensorFormat
from tokenspeed_kernel.signature._sets import SignatureSet
from tokenspeed_kernel.signature._signature import FormatSignature

# What it costs for one role to differ in each respect. A cast is a smaller step than quantizing in another way.
_COSTS = {"format": 4, "storage": 2, "scale granularity": 2, "scale storage": 1, "scale block": 1}
_ABSENT_ROLE_COST = sum(_COSTS.values()) + 1


@attrs.frozen
class NearestSignature:
    """A supported signature, what sets it apart from the wanted one, and the weighted sum of those differences."""

    signature: FormatSignature
    differences: tuple[str, ...]
    distance: int


def _respects(fmt: TensorFormat) -> dict[str, str]:
    values = dict.fromkeys(_COSTS, "none") | {"format": fmt.format, "storage": str(fmt.dtype)}
    if fmt.scale is not None:
        values["scale granularity"] = fmt.scale.granularity
        values["scale storage"] = str(fmt.scale.dtype)
        if fmt.scale.granularity == "block":
            values["scale block"] = str(fmt.scale.block_shape or "dynamic")
    return values


def _compare(wanted: FormatSignature, supported: FormatSignature) -> NearestSignature:
    ours, theirs = dict(wanted.roles), dict(supported.roles)
    differences, distance = [], 0
    for role in sorted(ours.keys() | theirs.keys()):
        if role not in ours or role not in theirs:
            differences.append(f"{role}: role is {'not accepted' if role in ours else 'required'}")
            distance += _ABSENT_ROLE_COST
            continue
        given, needed = _respects(ours[role]), _respects(theirs[role])
        changed = [respect for respect in _COSTS if given[respect] != needed[respect]]
        distance += sum(_COSTS[respect] for respect in changed)
        for respect in changed:
            # A block or scale dtype that only one side has follows from the granularity, which is reported.
            if respect not in ("scale storage", "scale block") or "none" not in (given[respect], needed[respect]):
                differences.append(f"{role}: {respect} is {given[respect]}, needs {needed[respect]}")
    return NearestSignature(supported, tuple(differences), distance)


def nearest_signature(wanted: FormatSignature, supported: Iterable[FormatSignature]) -> NearestSignature | None:
    """The member of ``supported`` closest to ``wanted`` (the first in text order on a tie), or None if it is empty."""
    if not isinstance(wanted, FormatSignature):
        raise TypeError(f"wanted must be a FormatSignature, such as format_signature(a=..., b=...); got {wanted!r}")
    comparisons = (_compare(wanted, signature) for signature in SignatureSet(supported))
    return min(comparisons, key=lambda nearest: nearest.distance, default=None)
