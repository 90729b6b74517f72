"""What selection aims for (the objective) and how it decides (the strategy)."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import TypeVar

import attrs

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.signature import did_you_mean

E = TypeVar("E", bound=Enum)


class SelectionObjective(Enum):
    """Prefers the kernels that carry the tag of the same name. DEBUG prefers `determinism`; DEFAULT has no tag."""

    DEFAULT = "default"
    LATENCY = "latency"
    THROUGHPUT = "throughput"
    PORTABILITY = "portability"
    DETERMINISM = "determinism"
    DEBUG = "debug"

    # Enum's own hash is written in Python, and an objective is hashed on every call of select_kernel.
    __hash__ = object.__hash__


class SelectionStrategy(Enum):
    """HEURISTIC times nothing: it goes by earlier measurements, else by the ranking. AUTOTUNE measures what is new."""

    HEURISTIC = "heuristic"
    AUTOTUNE = "autotune"


def _to_member(enum: type[E], value: object, noun: str) -> E:
    """A member of `enum`, from itself or from its value in any case."""
    if isinstance(value, enum):
        return value
    choices = [member.value for member in enum]
    if not isinstance(value, str):
        raise TypeError(f"{noun} must be a {enum.__name__} or one of {', '.join(choices)}; got {value!r}")
    if value.strip().lower() not in choices:
        raise ValueError(f"Unknown {noun} {value!r}; use one of {', '.join(choices)}.{did_you_mean(value, choices)}")
    return enum(value.strip().lower())


def require_name(value: object, noun: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{noun} must be a string; got {value!r}")
    if not value.strip():
        raise ValueError(f"{noun} must not be empty")
    return value


def to_objective(value: SelectionObjective | str) -> SelectionObjective:
    return _to_member(SelectionObjective, value, "objective")


def objective_tag(objective: SelectionObjective) -> str | None:
    """The kernel tag that an objective prefers."""
    if objective is SelectionObjective.DEFAULT:
        return None
    return "determinism" if objective is SelectionObjective.DEBUG else objective.value


def _to_strategy(value: SelectionStrategy | str) -> SelectionStrategy:
    return _to_member(SelectionStrategy, value, "strategy")


def _to_op_strategies(
    strategies: Mapping[tuple[str, str], SelectionStrategy | str],
) -> dict[tuple[str, str], SelectionStrategy]:
    for key in strategies:
        if not (isinstance(key, tuple) and len(key) == 2):
            raise TypeError(f"op_strategies is keyed by (family, mode), such as ('gemm', 'mm'); got {key!r}")
    return {key: _to_strategy(strategy) for key, strategy in strategies.items()}


@attrs.define
class AutotuneParams:
    """How a tuner should time each candidate."""

    warmup_iters: int = attrs.field(default=3, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)])
    bench_iters: int = attrs.field(default=10, validator=[attrs.validators.instance_of(int), attrs.validators.ge(1)])
    use_cuda_events: bool = True


@attrs.define
class SelectionPolicy:
    """The process-wide settings. A change takes effect when the policy is passed to `set_selection_policy`."""

    default_strategy: SelectionStrategy = attrs.field(default=SelectionStrategy.HEURISTIC, converter=_to_strategy)
    op_strategies: dict[tuple[str, str], SelectionStrategy] = attrs.field(factory=dict, converter=_to_op_strategies)
    autotune_params: AutotuneParams = attrs.field(
        factory=AutotuneParams, validator=attrs.validators.instance_of(AutotuneParams)
    )
    default_objective: SelectionObjective = attrs.field(default=SelectionObjective.DEFAULT, converter=to_objective)
    use_measurements: bool = True
    """False leaves HEURISTIC to the ranking alone, without stored or shipped times. What was wrong stays out."""

    def get_strategy(self, family: str, mode: str) -> SelectionStrategy:
        return self.op_strategies.get((family, mode), self.default_strategy)


_policy = SelectionPolicy()


def _copy(policy: SelectionPolicy) -> SelectionPolicy:
    return attrs.evolve(policy, autotune_params=attrs.evolve(policy.autotune_params))


def set_selection_policy(policy: SelectionPolicy) -> None:
    """Install a copy of `policy` for the whole process, and drop every cached selection."""
    global _policy
    if not isinstance(policy, SelectionPolicy):
        raise TypeError(f"policy must be a SelectionPolicy; got {policy!r}")
    _policy = _copy(policy)
    KernelRegistry.get().clear_cache()


def get_selection_policy() -> SelectionPolicy:
    """A copy of the policy in force."""
    return _copy(_policy)


def active_policy() -> SelectionPolicy:
    """The policy in force itself, for reading only."""
    return _policy
