"""Verify and time one row of the scoreboard."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import attrs
import torch

from scoreboard_row import Call, Operands, Peer, Row
from tokenspeed_kernel.benchmark.timing import GraphTimer, cold_calls
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.classes import explain_call
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.results import Status
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.selection import NoKernelFoundError

SIDES = ("selected", "own")


@attrs.define
class Score:
    row: str
    kernels: dict[str, str] = attrs.Factory(dict)  # "selected" and "own"
    us: dict[str, float] = attrs.Factory(dict)  # those two, and each peer
    best_peer: str | None = None
    problems: list[str] = attrs.Factory(list)
    in_mean: bool = True

    def ratio(self, side: str) -> float | None:
        if self.best_peer is None or side not in self.us:
            return None
        return self.us[self.best_peer] / self.us[side]

    def judge(self, peers: Iterable[str], selected_target: float | None, own_target: float | None = None) -> None:
        """Find the fastest of the peers that were timed, and note each side that misses its target."""
        self.best_peer = min((peer for peer in peers if peer in self.us), key=self.us.__getitem__, default=None)
        for side, target in zip(SIDES, (selected_target, own_target), strict=True):
            if target is not None and (ratio := self.ratio(side)) is not None and ratio < target:
                self.problems.append(f"{side} reaches {ratio:.3f}, under its target of {target}")


@attrs.frozen
class CustomRow:
    """A workload that is no single op, and so verifies and times itself."""

    name: str
    measure: Callable[[int, bool], Score]  # takes the number of samples, and whether to verify
    needs: tuple[str, ...] = ()  # the libraries that the peers load


def time_side_by_side(timers: Mapping[str, GraphTimer], samples: int) -> dict[str, float]:
    """Median microseconds. The contenders take turns in a rotating order, so clock and heat drift hit all alike."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(samples if names else 0):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(timers[name].sample())
    return {name: statistics.median(values) for name, values in times.items()}


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest relative distance between two vectors along the last axis. NaN if either holds one."""
    ours, theirs = ours.float(), theirs.reshape(ours.shape).float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


def _ours(row: Row, override: str | None, operands: Operands) -> Call:
    return partial(row.ours, **row.arguments(operands, override))


def _select(row: Row, score: Score, verify: bool) -> dict[str, Peer]:
    op, checked = get_definition(*row.op.split(".")), set[str]()
    sides: dict[str, Peer] = {}
    for side, override in zip(SIDES, (None, row.own_solution), strict=True):
        decision = explain_call(op, row.signature, row.shape, override=override)
        if decision.selected is None:
            raise NoKernelFoundError(decision.error)
        kernel = decision.candidates[0]
        if verify and kernel.label not in checked:
            checked.add(kernel.label)
            (check,) = check_launches(kernel.spec, row.signature, Case(row.shape), [kernel.config])
            if check.status is not Status.PASSED:
                score.problems.append(f"{kernel.name} {check.status}: {check.reason}")
        score.kernels[side] = kernel.name
        sides[side] = partial(_ours, row, override)
    return sides


def _output(row: Row, prepare: Peer, operands: Operands) -> torch.Tensor:
    """A contender's answer. One that works in place gets its own copies, so that all start from the same values."""
    own = {name: operands[name].clone() for name in row.written}
    result: torch.Tensor = prepare({**operands, **own})()
    return torch.stack(list(own.values())) if own else result


def _disagreements(row: Row, outputs: Mapping[str, torch.Tensor]) -> list[str]:
    if row.agreement is None:
        return []
    return [
        f"{side} differs from {peer} by {apart:.3g}, more than {row.agreement}"
        for side in SIDES
        for peer in row.peers
        if side in outputs and peer in outputs
        if not (apart := distance(outputs[side], outputs[peer])) <= row.agreement
    ]


def measure(row: Row | CustomRow, samples: int, verify: bool = True) -> Score:
    if isinstance(row, CustomRow):
        return row.measure(samples, verify)
    score = Score(row.name, in_mean=row.in_mean)
    contenders = {**row.peers, **_select(row, score, verify)}
    cost = get_definition(*row.op.split(".")).cost(row.signature, row.shape)
    assert cost is not None
    copies = cold_calls(row.operands, cost.bytes, current_platform())
    distinct = {id(operands): operands for operands in copies}
    # Warming a timer up already overwrites its operands.
    untouched = row.operands() if row.written else copies[0]

    timers, outputs = {}, {}
    for name, prepare in contenders.items():
        try:
            outputs[name] = _output(row, prepare, untouched)
            calls = {key: prepare(operands) for key, operands in distinct.items()}
            timers[name] = GraphTimer([calls[id(operands)] for operands in copies])
        except Exception as error:  # one broken contender must not cost the others
            score.problems.append(f"{name} failed: {type(error).__name__}: {error}")
        else:
            if reason := timers[name].fallback_reason:
                score.problems.append(f"{name} was timed without a graph: {reason}")
    score.problems += _disagreements(row, outputs)

    score.us = time_side_by_side(timers, samples)
    score.judge(row.peers, row.selected_target, row.own_target)
    return score
