"""Whether a kernel fits a request and, if not, why. One that proved wrong or unbuildable here is withdrawn."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Literal

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry.spec import KernelSpec, name_set
from tokenspeed_kernel.signature import FormatSignature, nearest_signature

_ALIGNMENT_TRAIT = re.compile(r"([nk])_align_([1-9]\d*)")


@attrs.frozen(eq=False)
class Withdrawal:
    """It holds on one architecture, for one signature and, if they are given, for exactly these traits."""

    spec: KernelSpec
    target: str
    format_signature: FormatSignature
    traits: Mapping[str, Any] | None
    solution: str | None
    """If set, it holds only for a selection that asks for this solution, where "" asks for none."""
    reason: str


# By kernel name. Replaced rather than changed, so that readers need no lock.
withdrawals: dict[str, tuple[Withdrawal, ...]] = {}


@attrs.frozen
class Misfit:
    """One reason why a kernel cannot serve a request."""

    kind: Literal["platform", "signature", "features", "solution", "traits", "tags", "withdrawn"]
    message: str

    def __str__(self) -> str:
        return self.message


def misfits(
    spec: KernelSpec,
    *,
    platform: PlatformInfo | None = None,
    format_signature: FormatSignature | None = None,
    features: str | Iterable[str] | None = None,
    solution: str | None = None,
    traits: Mapping[str, Any] | None = None,
    tags: str | Iterable[str] | None = None,
) -> list[Misfit]:
    """Every reason why ``spec`` does not fit; an empty list means that it does. None skips a check."""
    found: list[Misfit] = []
    if platform is not None:
        if not isinstance(platform, PlatformInfo):
            raise TypeError(f"platform must be a PlatformInfo, such as builtin_platform('h100'); got {platform!r}")
        found += [Misfit("platform", reason) for reason in spec.capability.unmet(platform)]
    if format_signature is not None:
        if not isinstance(format_signature, FormatSignature):
            raise TypeError(f"format_signature must be one FormatSignature; got {format_signature!r}")
        if format_signature not in spec.format_signatures:
            found.append(Misfit("signature", _signature_mismatch(spec, format_signature)))
    if missing := name_set(features, "features") - spec.features:
        found.append(Misfit("features", f"missing features: the kernel lacks {', '.join(sorted(missing))}"))
    if solution is not None and solution != spec.solution:
        found.append(Misfit("solution", f"solution mismatch: the kernel's is {spec.solution!r}, not {solution!r}"))
    if traits is not None:
        found += [Misfit("traits", f"trait mismatch: {reason}") for reason in _trait_mismatches(spec, traits)]
    if missing := name_set(tags, "tags") - spec.tags:
        found.append(Misfit("tags", f"missing tags: the kernel lacks {', '.join(sorted(missing))}"))
    if platform is not None and format_signature is not None:
        found += withdrawn(spec, platform, format_signature, traits)
    return found


def withdrawn(
    spec: KernelSpec,
    platform: PlatformInfo,
    signature: FormatSignature,
    traits: Mapping[str, Any] | None,
    solution: str | None = None,
) -> list[Misfit]:
    """The first withdrawal that holds, if any. One that names a solution keeps the kernel out of selection alone."""
    for each in withdrawals.get(spec.name, ()):
        same = each.spec is spec and (each.target, each.format_signature) == (platform.target, signature)
        if same and each.traits in (None, traits) and each.solution in (None, solution):
            return [Misfit("withdrawn", f"withdrawn: {each.reason}")]
    return []


def _signature_mismatch(spec: KernelSpec, wanted: FormatSignature) -> str:
    nearest = nearest_signature(wanted, spec.format_signatures)
    if nearest is None:
        return "format signature mismatch: the kernel declares none"
    return f"format signature mismatch: {'; '.join(nearest.differences)} (nearest: {nearest.signature})"


def show_values(values: Iterable[Any]) -> str:
    """A set of trait values in a stable order, numbers ascending."""
    ordered = sorted(values, key=lambda value: (0, value) if isinstance(value, int | float) else (1, repr(value)))
    return "{" + ", ".join(map(repr, ordered)) + "}"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _requested_values(trait: str, value: Any) -> frozenset[Any]:
    """A set asks for each of its members. Anything else, a sequence included, is one value."""
    try:
        return frozenset(value if isinstance(value, Set) else [_frozen(value)])
    except TypeError:
        raise TypeError(f"requested trait {trait!r} must be hashable, a list or a set; got {value!r}") from None


def _trait_mismatches(spec: KernelSpec, traits: Mapping[str, Any], *, require_all: bool = False) -> Iterator[str]:
    if not isinstance(traits, Mapping):
        raise TypeError(f"traits must map names to values, such as {{'head_dim': 128}}; got {traits!r}")
    for trait, value in traits.items():
        wanted = _requested_values(trait, value)
        accepted = spec.traits.get(trait)
        alignments = spec.traits.get("ispp_alignment") if trait == "ispp" else None
        if alignments and not all(_is_multiple(size, alignments) for size in wanted):
            yield f"ispp={value!r} is not a multiple of any of {show_values(alignments)}"
        if accepted is None:
            if require_all and not alignments:
                yield f"the kernel does not declare {trait}"
        elif not wanted <= accepted:
            shown = show_values(wanted) if isinstance(value, Set) else repr(value)
            yield f"{trait}={shown} requested, the kernel accepts {show_values(accepted)}"


def _is_multiple(size: Any, alignments: Iterable[int]) -> bool:
    return hasattr(size, "__index__") and any(step and size % step == 0 for step in alignments)


def spec_matches_traits(spec: KernelSpec, traits: Mapping[str, Any], *, require_all_traits: bool = False) -> bool:
    """Whether the kernel accepts every requested trait. One that it omits passes, unless ``require_all_traits``."""
    return not any(_trait_mismatches(spec, traits, require_all=require_all_traits))


def spec_matches_shape_traits(spec: KernelSpec, shape: Mapping[str, Any]) -> bool:
    """Whether ``N`` and ``K``, where given, meet the kernel's ``n_align_X`` and ``k_align_X`` traits."""
    for trait, accepted in spec.traits.items():
        match = _ALIGNMENT_TRAIT.fullmatch(trait)
        # {True, False} accepts any size, as it does in selection.
        if match and accepted == {True}:
            size = shape.get(match[1].upper())
            if size is not None and size % int(match[2]):
                return False
    return True


def ref_compatible_with_spec(ref: KernelSpec, spec: KernelSpec) -> bool:
    """Whether ``spec`` declares each trait of the reference ``ref``, with at least its values."""
    return all(trait in spec.traits and values <= spec.traits[trait] for trait, values in ref.traits.items())
