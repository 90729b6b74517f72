"""The record of one decision: who won, who lost and why, as data and as text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, Misfit
from tokenspeed_kernel.selection.files import printable_lines
from tokenspeed_kernel.selection.measurement import launch_label
from tokenspeed_kernel.selection.policy import SelectionObjective, SelectionStrategy
from tokenspeed_kernel.selection.ranking import ScoreBreakdown
from tokenspeed_kernel.selection.request import Override
from tokenspeed_kernel.selection.shape_class import ShapeClass
from tokenspeed_kernel.selection.tuning_lookup import Evidence
from tokenspeed_kernel.signature import FormatSignature

DecidedBy = Literal["ranking", "measurement", "tuner", "override"]

SEE_EXPLAIN = "For every kernel's reason, run"


@attrs.frozen
class Candidate:
    """A kernel that fits. If it was timed, `time_us` is that of its fastest launch, which `config` describes."""

    spec: KernelSpec
    score: ScoreBreakdown
    time_us: float | None = None
    config: Mapping[str, Any] | None = None
    set_aside: str | None = None
    """How it went wrong when it was tuned."""
    rank: int = attrs.field(default=0, eq=False)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def label(self) -> str:
        return launch_label(self.name, self.config)


@attrs.frozen
class Rejection:
    """A kernel that does not fit, with every reason."""

    spec: KernelSpec
    misfits: tuple[Misfit, ...]

    @property
    def name(self) -> str:
        return self.spec.name

    def __str__(self) -> str:
        return f"{self.name}: {'; '.join(misfit.message for misfit in self.misfits)}"


@attrs.frozen(kw_only=True)
class Explanation:
    """How a request is decided. The selected kernel is the first candidate, and the rest follow in ranking order.

    When nothing is selected, `error` is the message of the NoKernelFoundError that selection raises.
    """

    family: str
    mode: str
    format_signature: FormatSignature
    platform: PlatformInfo
    features: frozenset[str]
    traits: Mapping[str, Any]
    solution: str | None
    objective: SelectionObjective
    objective_source: str | None
    strategy: SelectionStrategy
    override: Override | None
    candidates: tuple[Candidate, ...]
    rejected: tuple[Rejection, ...]
    selected: str | None = None
    decided_by: DecidedBy | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None
    shape: ShapeClass | None = None
    evidence: Evidence | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return {
            "op": f"{self.family}.{self.mode}",
            "format_signature": str(self.format_signature),
            "platform": self.platform.device_name,
            "features": sorted(self.features),
            "traits": {name: _plain(value) for name, value in sorted(self.traits.items())},
            "solution": self.solution,
            "objective": self.objective.value,
            "objective_source": self.objective_source,
            "strategy": self.strategy.value,
            "override": attrs.asdict(self.override) if self.override else None,
            "selected": self.selected,
            "decided_by": self.decided_by,
            "shape_class": attrs.asdict(self.shape) if self.shape else None,
            "evidence": self.evidence.to_dict() if self.evidence else None,
            "candidates": [
                {
                    "name": candidate.name,
                    "solution": candidate.spec.solution,
                    "score": attrs.asdict(candidate.score),
                    "time_us": candidate.time_us,
                    "config": candidate.config and dict(candidate.config),
                    "set_aside": candidate.set_aside,
                }
                for candidate in self.candidates
            ],
            "rejected": [
                {
                    "name": rejection.name,
                    "solution": rejection.spec.solution,
                    "misfits": [{"kind": misfit.kind, "message": misfit.message} for misfit in rejection.misfits],
                }
                for rejection in self.rejected
            ],
            "notes": list(self.notes),
            "error": self.error,
        }

    def __str__(self) -> str:
        lines = [*self._request_lines(), "", *self._candidate_lines()]
        if self.evidence:
            lines += ["", f"Measured {self.evidence}:"]
            for trial in self.evidence.trials:
                timed = f"{trial.time_us:9.2f} us  {trial.label}"
                lines.append(
                    f"  {timed}" if trial.status == "timed" else f"  {trial.status:>12}  {trial.label}: {trial.reason}"
                )
        if self.rejected:
            lines += ["", "Filtered out:", *(f"  - {rejection}" for rejection in self.rejected)]
        closing = [f"Note: {note}" for note in self.notes]
        if self.error:
            # The error's list repeats the one above, and its last line points here.
            said = (line for line in self.error.splitlines() if not line.startswith((" ", SEE_EXPLAIN)))
            closing += [line for line in said if not line.endswith(":")]
        return printable_lines("\n".join([*lines, "", *closing] if closing else lines))

    def _request_lines(self) -> list[str]:
        lines = [
            f"Op: {self.family}.{self.mode}",
            f"Signature: {self.format_signature}",
            f"Platform: {self.platform.device_name}",
        ]
        if self.features:
            lines.append(f"Features: {', '.join(sorted(self.features))}")
        if self.traits:
            lines.append(f"Traits: {format_traits(self.traits)}")
        if self.shape:
            lines.append(f"Shape class: {self.shape}")
        source = f" (from {self.objective_source})" if self.objective_source else ""
        lines += [f"Solution: {self.solution or 'any'}", f"Objective: {self.objective.value}{source}"]
        if self.override:
            lines.append(f"Override: {self.override.target} (from {self.override.source})")
        lines.append("Ranking: oracle (ora), then objective (obj), then priority (pri)")
        if self.decided_by:
            lines.append(f"Decided by: {self.decided_by}")
        return lines

    def _candidate_lines(self) -> list[str]:
        matched = len(self.candidates)
        lines = [f"Candidates ({matched} matched, {matched + len(self.rejected)} registered):"]
        width = max((len(candidate.name) for candidate in self.candidates), default=0)
        for rank, candidate in enumerate(self.candidates, start=1):
            time = "" if candidate.time_us is None else f"  {candidate.time_us:.2f} us"
            if candidate.set_aside:
                time = "  set aside"
            mark = "  [SELECTED]" if candidate.name == self.selected else ""
            lines.append(f"  {rank}. {candidate.name:<{width}}  {candidate.score}{time}{mark}")
        return lines


def format_traits(traits: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_text(value)}" for name, value in sorted(traits.items()))


def _text(value: Any) -> str:
    return f"{{{', '.join(sorted(map(str, value)))}}}" if isinstance(value, frozenset) else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, frozenset | tuple):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, frozenset) else value)]
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)
