"""A caller's request in canonical form, and the settings that bear on it at one moment."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import attrs

from tokenspeed_kernel.selection.overrides import _get_config_override, override_variable
from tokenspeed_kernel.selection.policy import (
    SelectionObjective,
    SelectionStrategy,
    active_policy,
    require_name,
    to_objective,
)
from tokenspeed_kernel.selection.scope import Scope
from tokenspeed_kernel.selection.shape_class import ShapeClass
from tokenspeed_kernel.signature import FormatSignature

_SCALARS = frozenset({bool, int, float, str, type(None)})


def _freeze(value: Any) -> Any:
    if isinstance(value, Set):
        return frozenset(value)
    if isinstance(value, list) or type(value) is tuple:
        return tuple(_freeze(item) for item in value)
    return value


def _are_names(names: Iterable[object]) -> bool:
    return all(type(name) is str and name.strip() for name in names)


def _freeze_traits(traits: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if traits is None:
        return None
    if type(traits) is dict and _SCALARS.issuperset(map(type, traits.values())) and _are_names(traits):
        return dict(traits)  # As ops give them, on each first call at a new length.
    if not isinstance(traits, Mapping):
        raise TypeError(f"traits must map names to values, such as {{'head_dim': 128}}; got {traits!r}")
    frozen = {require_name(name, "a trait's name"): _freeze(value) for name, value in traits.items()}
    for name, value in frozen.items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"Trait {name!r} must be a hashable value, a list or a set; got {value!r}") from None
    return frozen


def _freeze_features(features: Iterable[str] | None) -> frozenset[str]:
    if features is None:
        return frozenset()
    names = [features] if isinstance(features, str) or not isinstance(features, Iterable) else features
    return frozenset(require_name(name, "a feature") for name in names)


def optional_name(value: str | None) -> str | None:
    """Trimmed, with blank meaning not given, as it does for an environment variable."""
    if value is not None and not isinstance(value, str):
        raise TypeError(f"A kernel or a solution is named by a string; got {value!r}")
    return (value or "").strip() or None


@attrs.frozen(eq=False)
class Request:
    family: str
    mode: str
    format_signature: FormatSignature
    features: frozenset[str] = attrs.field(default=None, converter=_freeze_features)
    objective: SelectionObjective = attrs.field(default=SelectionObjective.DEFAULT, converter=to_objective)
    traits: dict[str, Any] | None = attrs.field(default=None, converter=_freeze_traits)
    solution: str | None = attrs.field(default=None, converter=optional_name)
    override: str | None = attrs.field(default=None, converter=optional_name)
    shape: ShapeClass | None = None
    kernel: str | None = attrs.field(default=None, converter=optional_name)
    device: Any = None

    def __attrs_post_init__(self) -> None:
        require_name(self.family, "family")
        require_name(self.mode, "mode")
        if not isinstance(self.format_signature, FormatSignature):
            raise TypeError(
                "format_signature must be one FormatSignature, from format_signature(...) or parse_signature(...); "
                f"got {self.format_signature!r}"
            )
        if self.shape is not None and not isinstance(self.shape, ShapeClass):
            raise TypeError(f"shape must be a ShapeClass, such as ops.tuning.shape_class gives; got {self.shape!r}")

    @property
    def op(self) -> str:
        return f"{self.family}.{self.mode}"

    @property
    def override_variable(self) -> str:
        return override_variable(self.family, self.mode)


@attrs.frozen
class Override:
    """A kernel name or a solution that was forced, and where."""

    target: str
    source: str


@attrs.frozen
class Settings:
    """The override, objective and strategy that won."""

    override: Override | None
    objective: SelectionObjective
    objective_source: str | None
    strategy: SelectionStrategy


def settings_for(request: Request, scope: Scope, variable_value: str | None) -> Settings:
    """Apply both orders of precedence: each list below has the strongest source first."""
    entry = _get_config_override(request.family, request.mode)
    policy = active_policy()

    overrides = [
        (None if scope.ignores_variables else optional_name(variable_value), request.override_variable),
        (scope.overrides.get((request.family.lower(), request.mode.lower())), "kernel_override()"),
        (request.override, "the override argument"),
    ]
    if entry is not None and request.solution is None:
        overrides.append((entry.name or entry.solution, entry.location))
    override = next((Override(target, source) for target, source in overrides if target and not request.kernel), None)

    objective: SelectionObjective
    source: str | None
    if request.objective is not SelectionObjective.DEFAULT:
        objective, source = request.objective, "the objective argument"
    elif scope.objective is not None:
        objective, source = scope.objective, "kernel_objective()"
    elif entry is not None and entry.objective is not None:
        objective, source = to_objective(entry.objective), entry.location
    else:
        objective = policy.default_objective
        source = None if objective is SelectionObjective.DEFAULT else "the policy"

    strategy = SelectionStrategy.HEURISTIC if scope.tuning else policy.get_strategy(request.family, request.mode)
    return Settings(override, objective, source, strategy)


def _make_cache_key(
    family: str,
    mode: str,
    format_signature: FormatSignature,
    arch: str,
    objective: SelectionObjective,
    features: Iterable[str] | None,
    traits: Mapping[str, Any] | None,
    solution: str | None = None,
) -> tuple[Hashable, ...]:
    """The request's part of a selection cache key. `arch` is the platform's fingerprint."""
    trait_items = frozenset(
        (name, value if type(value) in _SCALARS else _freeze(value)) for name, value in (traits or {}).items()
    )
    return (family, mode, format_signature, arch, objective, _freeze_features(features), trait_items, solution)
