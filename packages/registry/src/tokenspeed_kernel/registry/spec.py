"""What a kernel declares about itself, including what has been shown of it on each GPU architecture."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from tokenspeed_kernel.platform import CapabilityRequirement, PlatformInfo
from tokenspeed_kernel.signature import DType, DTypeLike, FormatSignature, SignatureSet

_Value = TypeVar("_Value")
_TARGET = re.compile(r"sm_\d{2,3}|gfx\d{1,2}[0-9a-f][0-9a-fx]")


class Shown(enum.StrEnum):
    """The kinds of evidence, strongest first. Only the first says anything about races or a miscompile."""

    RAN = "ran"
    """It ran on this architecture and passed its op's checks."""
    INTERPRETED = "interpreted"
    """Its logic passed those checks in Triton's interpreter, on a CPU."""
    COMPILED = "compiled"
    """`tskernel compile` builds its launches for this architecture."""
    CALL_CHECKED = "call-checked"
    """Its call binds to the library's signature, and a stand-in for the library gives the right answer."""


DeclaredEvidence = Mapping[str, str | Iterable[str]]


def _kinds(target: str, kinds: str | Iterable[str]) -> tuple[Shown, ...]:
    if not isinstance(target, str) or not _TARGET.fullmatch(target):
        raise ValueError(f"evidence is given by architecture, such as 'sm_90' or 'gfx942'; got {target!r}")
    given = list(kinds) if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    if unknown := [kind for kind in given if kind not in list(Shown)]:
        raise ValueError(f"unknown evidence {unknown[0]!r} for {target}: use {', '.join(Shown)}")
    return tuple(kind for kind in Shown if kind in given)


class _FrozenMapping(Mapping[str, _Value]):
    """Unlike a mapping proxy, it can be pickled and copied."""

    def __init__(self, values: dict[str, _Value]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> _Value:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class KernelEvidence(_FrozenMapping[tuple[Shown, ...]]):
    """For each architecture, such as "sm_90", what has been shown there, strongest first. Read-only."""

    def __init__(self, declared: DeclaredEvidence | None = None) -> None:
        if declared is not None and not isinstance(declared, Mapping):
            raise TypeError(f"evidence must be a mapping, such as {{'sm_90': 'ran'}}; got {declared!r}")
        kinds = {target: _kinds(target, given) for target, given in (declared or {}).items()}
        super().__init__({target: shown for target, shown in kinds.items() if shown})

    def __repr__(self) -> str:
        return repr({target: [kind.value for kind in kinds] for target, kinds in self.items()})


if TYPE_CHECKING:
    import torch

LaunchConfigs = Callable[[FormatSignature, Mapping[str, Any], PlatformInfo], Iterable[Mapping[str, Any]]]
"""The launches worth timing for a shape class, given its largest sizes and its options. Each maps names to JSON values.

Tuning may pass one to the kernel as `config=`, in any call of that class.
"""


class Priority(enum.IntEnum):
    """The start of each band of four priorities. Higher wins."""

    REFERENCE = 0
    PORTABLE = 4
    PERFORMANT = 8
    SPECIALIZED = 12
    PLUGIN = 16


PRIORITIES = range(Priority.PLUGIN + 4)

MAY_HANG = "may_hang"
"""The tag of a kernel that waits on barriers of its own. Without a record it is first checked in a child process."""


def name_set(values: str | Iterable[str] | None, what: str) -> frozenset[str]:
    """Features, tags or roles as a frozenset. A lone string is one name, not its letters."""
    if values is None:
        return frozenset()
    names = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if isinstance(values, Mapping) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name or a set of names; got {values!r}")
    return frozenset(names)


def _accepted_values(trait: str, values: object) -> frozenset[Any]:
    try:
        accepted = frozenset(values if isinstance(values, Set | list | range | Iterator | ValuesView) else [values])
    except TypeError:
        raise TypeError(f"trait {trait!r} must be a set of hashable values; got {values!r}") from None
    # (128, 128) could be a block shape and (64, 128) two head sizes, and a wrong guess would hide the kernel.
    if isinstance(values, tuple) or (isinstance(values, list) and len(accepted) < len(values)):
        raise TypeError(
            f"trait {trait!r} is ambiguous: write set({values!r}) to accept each item, "
            f"or {{{tuple(values)!r}}} to accept the sequence as one value"
        )
    return accepted


def _traits(traits: Mapping[str, Any] | None) -> Mapping[str, frozenset[Any]]:
    if traits is not None and not (isinstance(traits, Mapping) and all(isinstance(name, str) for name in traits)):
        raise TypeError(f"traits must map names to accepted values, such as {{'head_dim': {{128}}}}; got {traits!r}")
    return _FrozenMapping({trait: _accepted_values(trait, values) for trait, values in (traits or {}).items()})


def _features(values: str | Iterable[str] | None) -> frozenset[str]:
    return name_set(values, "features")


def _tags(values: str | Iterable[str] | None) -> frozenset[str]:
    return name_set(values, "tags")


def _signatures(values: FormatSignature | Iterable[FormatSignature]) -> frozenset[FormatSignature]:
    if isinstance(values, FormatSignature):
        return frozenset({values})
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"signatures must be FormatSignatures, such as format_signatures(...) gives; got {values!r}")
    return frozenset(SignatureSet(values))


def _capability(value: CapabilityRequirement | None) -> CapabilityRequirement:
    if value is not None and not isinstance(value, CapabilityRequirement):
        raise TypeError(f"capability must be a CapabilityRequirement or None; got {value!r}")
    return CapabilityRequirement() if value is None else value


def _priority(value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"priority must be an integer, such as Priority.PERFORMANT + 1; got {value!r}")
    return int(value)


@attrs.frozen
class KernelSpec:
    """A kernel's name, its operator (``family.mode``), what it accepts and how strongly it is preferred."""

    name: str
    family: str
    mode: str
    features: frozenset[str] = attrs.field(default=frozenset(), converter=_features)
    solution: str = ""
    capability: CapabilityRequirement = attrs.field(default=None, converter=_capability)
    format_signatures: frozenset[FormatSignature] = attrs.field(default=frozenset(), converter=_signatures)
    # Unhashable, and so is the spec: key on the name.
    traits: Mapping[str, frozenset[Any]] = attrs.field(default=None, converter=_traits)
    priority: int = attrs.field(default=10, converter=_priority)
    tags: frozenset[str] = attrs.field(default=frozenset(), converter=_tags)
    weight_preprocessor: Callable[..., Any] | None = None
    launch_configs: LaunchConfigs | None = None
    evidence: KernelEvidence = attrs.field(default=None, converter=KernelEvidence)

    def __attrs_post_init__(self) -> None:
        for field in ("family", "mode", "solution", "name"):
            value = getattr(self, field)
            if not isinstance(value, str):
                raise TypeError(f"a kernel's {field} must be a string; got {value!r}")
            if value != value.strip() or (not value and field != "solution"):
                raise ValueError(f"a kernel's {field} must be a name without surrounding spaces; got {value!r}")
        if "." in self.family:
            raise ValueError(f"family {self.family!r} has a dot; give family and mode apart, as in ('gemm', 'mm')")
        for field in ("weight_preprocessor", "launch_configs"):
            if (value := getattr(self, field)) is not None and not callable(value):
                raise TypeError(f"{field} must be callable or None; got {value!r}")

    def has_run_on(self, platform: PlatformInfo) -> bool:
        """Whether its evidence says that it has run on this platform's architecture."""
        return Shown.RAN in self.evidence.get(platform.target, ())

    def supports_format_signature(self, format_signature: FormatSignature) -> bool:
        """Whether exactly this signature is declared."""
        return format_signature in self.format_signatures

    def format_signatures_for_storage_dtype(
        self, storage_dtype: DTypeLike, roles: str | Iterable[str]
    ) -> tuple[FormatSignature, ...]:
        """The signatures in which any of ``roles`` is stored as ``storage_dtype``, in text order."""
        dtype, names = DType(storage_dtype), _roles(roles)
        return tuple(
            signature
            for signature in sorted(self.format_signatures, key=str)
            if any(role in names and fmt.dtype == dtype for role, fmt in signature.roles)
        )

    def format_signature_for_storage_dtype(
        self, storage_dtype: DTypeLike, roles: str | Iterable[str]
    ) -> FormatSignature | None:
        """The only such signature, or None if there is none."""
        matches = self.format_signatures_for_storage_dtype(storage_dtype, roles)
        if len(matches) > 1:
            raise ValueError(
                f"kernel {self.name!r} has multiple format signatures for {storage_dtype}: "
                f"{'; '.join(map(str, matches))}. Use format_signatures_for_storage_dtype to get them all"
            )
        return matches[0] if matches else None

    def storage_dtypes_for_role(self, roles: str | Iterable[str]) -> frozenset[torch.dtype]:
        """Every dtype that any of ``roles`` may be stored as."""
        names = _roles(roles)
        return frozenset(
            fmt.storage_dtype for signature in self.format_signatures for role, fmt in signature.roles if role in names
        )


def _roles(roles: str | Iterable[str]) -> frozenset[str]:
    names = name_set(roles, "roles")
    if not names:
        raise ValueError("roles must name at least one role, such as 'a'")
    return names
