"""Scores for the kernels that fit, and the oracles that adjust them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, spec_matches_traits
from tokenspeed_kernel.selection.policy import SelectionObjective, objective_tag, require_name, to_objective

_MAX_SCORE = 19
_NEUTRAL_ORACLE_SCORE = 10


@attrs.frozen
class ScoreBreakdown:
    """A kernel's three scores. The largest `sort_key()` wins."""

    priority: int
    objective: int
    oracle: int

    def sort_key(self) -> tuple[int, int, int]:
        return (self.oracle, self.objective, self.priority)

    def __str__(self) -> str:
        return f"ora={self.oracle} obj={self.objective} pri={self.priority}"


class SelectionOracle:
    """Knowledge about one family's kernels that outranks the objective and the priority."""

    def adjust(self, spec: KernelSpec, platform: PlatformInfo | None, traits: Mapping[str, Any] | None) -> int:
        """A score from 0 to 19, where 10 is neutral. Answers are cached, so depend on the arguments only."""
        return _NEUTRAL_ORACLE_SCORE


class _Oracles(dict[str, SelectionOracle]):
    """One oracle per family. Every change drops the selections that it could affect."""

    def clear(self) -> None:
        for family in list(self):
            register_oracle(family, None)


_oracles = _Oracles()


def register_oracle(family: str, oracle: SelectionOracle | None) -> None:
    """Make `oracle` the family's only oracle. None removes it."""
    if "." in require_name(family, "family"):
        raise ValueError(f"An oracle serves a whole family: pass {family.partition('.')[0]!r}, not {family!r}")
    if oracle is not None and (isinstance(oracle, type) or not callable(getattr(oracle, "adjust", None))):
        raise TypeError(f"oracle must be an instance of a SelectionOracle subclass; got {oracle!r}")
    if oracle is None:
        _oracles.pop(family, None)
    else:
        _oracles[family] = oracle
    KernelRegistry.get().invalidate(family)


def _clamp(score: float) -> int:
    return int(max(0, min(_MAX_SCORE, score)))


def _score_priority(spec: KernelSpec) -> int:
    return _clamp(spec.priority)


def _score_objective(spec: KernelSpec, objective: SelectionObjective | str) -> int:
    return int(objective_tag(to_objective(objective)) in spec.tags)


def _score_oracle(spec: KernelSpec, platform: PlatformInfo, traits: Mapping[str, Any] | None) -> int:
    oracle = _oracles.get(spec.family)
    if oracle is None:
        return _NEUTRAL_ORACLE_SCORE
    score: Any = oracle.adjust(spec, platform, traits)
    if not isinstance(score, Real) or score != score:
        raise TypeError(
            f"{type(oracle).__name__}.adjust returned {score!r} for {spec.name}; "
            f"return an int from 0 to {_MAX_SCORE} ({_NEUTRAL_ORACLE_SCORE} is neutral)"
        )
    return _clamp(float(score))


def _score(
    spec: KernelSpec, objective: SelectionObjective, platform: PlatformInfo, traits: Mapping[str, Any] | None
) -> ScoreBreakdown:
    return ScoreBreakdown(
        priority=_score_priority(spec),
        objective=_score_objective(spec, objective),
        oracle=_score_oracle(spec, platform, traits),
    )


def _rank_by_objective(
    specs: Iterable[KernelSpec], objective: SelectionObjective, platform: PlatformInfo, traits: Mapping[str, Any] | None
) -> list[tuple[KernelSpec, ScoreBreakdown]]:
    """Best first. Equal scores keep the order of `specs`."""
    scored = [(spec, _score(spec, objective, platform, traits)) for spec in specs]
    return sorted(scored, key=lambda pair: pair[1].sort_key(), reverse=True)


def _filter_by_traits(specs: Iterable[KernelSpec], traits: Mapping[str, Any]) -> list[KernelSpec]:
    return [spec for spec in specs if spec_matches_traits(spec, traits)]
