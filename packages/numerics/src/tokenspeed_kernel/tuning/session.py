"""Tuning a list of workloads ahead of time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

import attrs
import torch

from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.classes import class_of
from tokenspeed_kernel.platform import current_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import (
    CannotTune,
    Explanation,
    SelectionObjective,
    Trial,
    TuningFile,
    autotune_frozen,
    current_tuning_file,
    explain,
    is_tuned,
    tuning_request,
    without_tuning,
)
from tokenspeed_kernel.tuning.tuner import device_of, measure_class


@attrs.frozen
class Tuned:
    """One shape class. "kept" means that the tuning file had it already. `decision` is what selection now makes."""

    workload: Workload
    status: Literal["measured", "kept", "untimed"]
    decision: Explanation
    reason: str = ""

    @property
    def trials(self) -> tuple[Trial, ...]:
        evidence = self.decision.evidence
        return evidence.trials if evidence and self.status != "untimed" else ()

    @property
    def gain(self) -> float | None:
        """The time of the best-ranked kernel's own launch, over that of the choice."""
        first = [candidate.name for candidate in self.decision.candidates if candidate.rank == 0]
        own = [t.time_us for t in self.trials if t.kernel in first and t.config is None and t.status == "timed"]
        chosen = self.decision.candidates[0].time_us if own else None
        return own[0] / chosen if chosen else None


def tune(
    workloads: Iterable[Workload],
    *,
    device: torch.device | str | None = None,
    objective: SelectionObjective | str = SelectionObjective.DEFAULT,
    force: bool = False,
    on_progress: Callable[[int, int, str], None] = lambda done, total, label: None,
) -> list[Tuned]:
    """Measure each shape class among the workloads that the tuning file lacks, or with `force` every one.

    Each is stored as soon as it is done, so a run that was interrupted goes on where it stopped. A tuning
    file that is damaged, newer or read-only raises `TuningFileError` before anything is timed.
    """
    if autotune_frozen():
        raise RuntimeError("Tuning is frozen in this process; call unfreeze_autotuning() first")
    TuningFile(current_tuning_file()).check_writable()
    load_builtin_kernels()
    device = torch.device(device or ("cpu" if current_platform().is_cpu else "cuda"))

    def decide(workload: Workload) -> Explanation:
        op, signature = workload.definition, workload.signature
        with without_tuning():
            return explain(
                op.family,
                op.mode,
                signature,
                platform=platform_for_device(device),
                objective=objective,
                traits=op.traits(signature, workload.shape),
                shape=class_of(op, signature, workload.shape),
            )

    classes: dict[object, Workload] = {}
    for workload in workloads:
        decision = decide(workload)
        request = tuning_request(decision)
        classes.setdefault((workload.definition.name, workload.signature, (request or decision).shape), workload)

    outcomes = []
    for done, workload in enumerate(classes.values()):
        on_progress(done, len(classes), workload.label)
        status, reason = _tune_class(decide(workload), device, force)
        outcomes.append(Tuned(workload, status, decide(workload), reason))
    return outcomes


def _tune_class(
    decision: Explanation, device: torch.device, force: bool
) -> tuple[Literal["measured", "kept", "untimed"], str]:
    request = tuning_request(decision)
    if request is None:
        return "untimed", (decision.error or "no candidate is deterministic").splitlines()[0]
    request = attrs.evolve(request, device=device)
    try:
        if not force and is_tuned(request):
            return "kept", ""
        trials = measure_class(request, device_of(request), strict=True).trials
    except CannotTune as reason:
        return "untimed", str(reason)
    finally:
        KernelRegistry.get().invalidate(request.family, request.mode)
    if any(trial.status == "timed" for trial in trials):
        return "measured", ""
    return "untimed", "; ".join(f"{trial.label}: {trial.reason}" for trial in trials)
