"""Which of our kernels run for a row."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from scoreboard.results import Launch
from scoreboard.row import DEVICE, Row
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.definition import OpDefinition, get_definition
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.platform import PlatformInfo, mark_library_failed
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import (
    Candidate,
    Explanation,
    NoKernelFoundError,
    SelectionOracle,
    register_oracle,
    tuning_request,
)
from tokenspeed_kernel.tuning.trials import is_alias, run_trials

OWN_SOLUTIONS = ("triton", "gluon")


@attrs.frozen
class Choice:
    """A kernel with its launch, and the override that makes the public op run it."""

    kernel: Candidate
    override: str | None


def hide_vendor_libraries() -> None:
    """From here on selection chooses as in a plain install. The peers import their libraries behind its back."""
    with warnings.catch_warnings(action="ignore"):
        for name, library in LIBRARIES.items():
            if library.module.partition(".")[0] != "triton":
                mark_library_failed(name, "the scoreboard times a plain install")


def definition(row: Row) -> OpDefinition:
    return get_definition(*row.op.split("."))


def bytes_moved(row: Row) -> int:
    cost = definition(row).cost(row.signature, row.shape)
    assert cost is not None
    return cost.bytes


def _explain(row: Row, override: str | None) -> Explanation:
    return explain_call(definition(row), row.signature, row.shape, override=override)


def choose(row: Row, override: str | None) -> Choice:
    decision = _explain(row, override)
    if decision.selected is None:
        raise NoKernelFoundError(decision.error)
    return Choice(decision.candidates[0], override)


def still_chosen(row: Row, choice: Choice) -> bool:
    """False once the kernel has dropped out, in which case the public op has run another."""
    return _explain(row, choice.override).selected == choice.kernel.name


def own_choices(row: Row, skip: Collection[str] = ()) -> list[Choice]:
    """The best-ranked kernel of each own solution."""
    choices = []
    for solution in OWN_SOLUTIONS:
        decision = _explain(row, solution)
        fitting = [each for each in decision.candidates if each.spec.solution == solution and each.name not in skip]
        for best in fitting[:1]:
            # A name pins the kernel, but only a solution leaves it its measured launch.
            is_tuned = best.name == decision.selected and best.config is not None
            choices.append(choose(row, solution if is_tuned else best.name))
    return choices


def sweep(row: Row, skip: Collection[str] = ()) -> list[Launch]:
    """Every own kernel that fits, with each launch that it offers. The tuner checks each, and times the right ones."""
    workload, decision = Workload(definition(row), row.signature, row.shape), _explain(row, None)
    specs: list[KernelSpec] = []
    for spec in (candidate.spec for candidate in decision.candidates):
        is_wanted = spec.solution in OWN_SOLUTIONS and spec.name not in skip
        if is_wanted and not any(is_alias(spec, other, workload) for other in specs):
            specs.append(spec)
    if not specs or (request := tuning_request(decision)) is None:
        return []
    request = attrs.evolve(request, candidates=tuple(specs))
    return [
        Launch(trial.kernel, config, trial.time_us)
        if trial.status == "timed"
        else Launch(trial.kernel, config, None, f"{trial.status}: {trial.reason}")
        for trial in run_trials(request, workload.definition, [row.shape], torch.device(DEVICE))
        for config in [None if trial.config is None else dict(trial.config)]
    ]


class _OwnFirst(SelectionOracle):
    def adjust(self, spec: KernelSpec, platform: PlatformInfo | None, traits: Mapping[str, Any] | None) -> int:
        return super().adjust(spec, platform, traits) if spec.solution in OWN_SOLUTIONS else 0


@contextmanager
def own_first() -> Iterator[None]:
    """Every op selects among our own kernels. An override would allow only one of their solutions."""
    families = {family for family, _ in KernelRegistry.get().list_operators()}
    for family in families:
        register_oracle(family, _OwnFirst())
    try:
        yield
    finally:
        for family in families:
            register_oracle(family, None)
