"""Sets of signatures, built as products over roles, and the member that is nearest to a wanted signature."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import attrs

from tokenspeed_kernel.signature.dtype import is_one_dtype
from tokenspeed_kernel.signature.formats import FormatSignature, TensorFormat
from tokenspeed_kernel.signature.parser import parse_products

_Product = tuple[frozenset[TensorFormat], ...]


def _expand(roles: Sequence[tuple[str, Iterable[TensorFormat]]]) -> Iterator[FormatSignature]:
    names = [name for name, _ in roles]
    for formats in itertools.product(*(choices for _, choices in roles)):
        yield FormatSignature(zip(names, formats, strict=True))


def _factor(rows: Iterable[tuple[TensorFormat, ...]], width: int) -> list[_Product]:
    """Cover ``rows`` with disjoint products, by merging along each role in turn. A pure product comes out as one."""
    products: list[_Product] = [tuple(frozenset({fmt}) for fmt in row) for row in rows]
    for axis in reversed(range(width)):
        merged: dict[_Product, set[TensorFormat]] = defaultdict(set)
        for product in products:
            merged[product[:axis] + product[axis + 1 :]] |= product[axis]
        products = [(*rest[:axis], frozenset(choices), *rest[axis:]) for rest, choices in merged.items()]
    return products


class SignatureSet(Set[FormatSignature]):
    """An immutable set of signatures. It equals, and hashes as, the frozenset of its members.

    It has the operators of a frozenset, and ``*``, which combines sets whose roles differ. Iteration is in text order.
    """

    __slots__ = ("_members",)

    def __init__(self, signatures: Iterable[FormatSignature] = ()) -> None:
        if isinstance(signatures, str):
            raise TypeError("SignatureSet takes signatures; for text, use SignatureSet.parse(text)")
        members = [signatures] if isinstance(signatures, FormatSignature) else list(signatures)
        for member in members:
            if not isinstance(member, FormatSignature):
                raise TypeError(f"expected a FormatSignature, such as format_signature(a=..., b=...); got {member!r}")
        self._members = frozenset(members)

    @classmethod
    def product(cls, /, **roles: TensorFormat | Iterable[TensorFormat]) -> SignatureSet:
        """Every combination of the roles' choices: ``SignatureSet.product(x=[bf16, fp16], weight=mxfp4)``."""
        choices: list[tuple[str, Any]] = [
            # A lone dtype is passed on whole, for FormatSignature to refuse by name.
            (name, formats if isinstance(formats, Iterable) and not is_one_dtype(formats) else [formats])
            for name, formats in roles.items()
        ]
        return cls(_expand(choices))

    @classmethod
    def parse(cls, text: str) -> SignatureSet:
        """The inverse of ``str(signature_set)``."""
        return cls(signature for product in parse_products(text) for signature in _expand(product))

    def formats_for(self, role: str) -> frozenset[TensorFormat]:
        """Every format that ``role`` has in some member."""
        return frozenset(fmt for member in self._members if (fmt := member.format_for(role)) is not None)

    def __contains__(self, signature: object) -> bool:
        return signature in self._members

    def __iter__(self) -> Iterator[FormatSignature]:
        return iter(sorted(self._members, key=str))

    def __len__(self) -> int:
        return len(self._members)

    def __hash__(self) -> int:
        return hash(self._members)

    def __or__(self, other: Iterable[FormatSignature]) -> SignatureSet:  # type: ignore[override]
        return SignatureSet(self._members | SignatureSet(other)._members)

    def __and__(self, other: Iterable[FormatSignature]) -> SignatureSet:
        return SignatureSet(self._members & SignatureSet(other)._members)

    def __sub__(self, other: Iterable[FormatSignature]) -> SignatureSet:
        return SignatureSet(self._members - SignatureSet(other)._members)

    def __mul__(self, other: Iterable[FormatSignature]) -> SignatureSet:
        pairs = itertools.product(self._members, SignatureSet(other)._members)
        return SignatureSet(FormatSignature(left.roles + right.roles) for left, right in pairs)

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (tuple(self),)

    def __str__(self) -> str:
        rows: dict[tuple[str, ...], list[tuple[TensorFormat, ...]]] = defaultdict(list)
        for member in self._members:
            rows[tuple(name for name, _ in member.roles)].append(tuple(fmt for _, fmt in member.roles))
        texts = [
            ", ".join(
                f"{name}={' | '.join(sorted(map(str, choices)))}" for name, choices in zip(names, product, strict=True)
            )
            for names, formats in rows.items()
            for product in _factor(formats, len(names))
        ]
        return "; ".join(sorted(text or "none" for text in texts)) or "empty"

    def __repr__(self) -> str:
        return f"SignatureSet.parse({str(self)!r})"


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
