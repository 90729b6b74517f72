"""The three jobs on a row: building its kernels, verifying ours, and timing them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from scoreboard.contest import (
    Contest,
    Disqualified,
    History,
    Options,
    describe,
    require_working_device,
    time_side_by_side,
)
from scoreboard.kernels import Choice, bytes_moved, choose, own_choices, still_chosen, sweep
from scoreboard.results import SIDES, Score
from scoreboard.row import Call, CustomRow, Operands, Peer, Row, blank_score
from scoreboard.worker import WorkerLost
from tokenspeed_kernel.benchmark.timing import GraphTimer, cold_calls
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.check import check_launches
from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.platform import current_platform


def _choices(row: Row, options: Options) -> dict[str, Choice]:
    own = own_choices(row, options.skip) if options.own else []
    return {"selected": choose(row, None), **{choice.kernel.name: choice for choice in own}}


def _ours(row: Row, override: str | None, operands: Operands) -> Call:
    return partial(row.ours, **row.arguments(operands, override))


def _contenders(row: Row, ours: Mapping[str, Choice], options: Options) -> dict[str, Peer]:
    """Ours come first, since the others are checked against them."""
    sides: dict[str, Peer] = {name: partial(_ours, row, choice.override) for name, choice in ours.items()}
    return {**sides, **(row.peers if options.peers else {})}


def _output(row: Row, prepare: Peer, operands: Operands) -> torch.Tensor:
    """A contender's answer. One that works in place gets its own copies, so that all start from the same values."""
    own = {name: operands[name].clone() for name in row.written}
    result: torch.Tensor = prepare({**operands, **own})()
    return torch.stack(list(own.values())) if own else result


def _check(row: Row, choice: Choice, history: History) -> None:
    kernel = choice.kernel
    if kernel.label not in history.verified:
        (check,) = check_launches(kernel.spec, row.signature, Case(row.shape), [kernel.config])
        if check.status is not Status.PASSED:
            raise Disqualified(f"{check.status}: {check.reason}")
        history.verified.add(kernel.label)


def build(row: Row, options: Options, history: History) -> dict[str, str]:
    """Call every contender once, which compiles it. Returns what went wrong, by contender."""
    contest, operands = Contest(blank_score(row), options, history), row.operands()
    for name, prepare in _contenders(row, _choices(row, options), options).items():
        contest.turn(name, partial(_output, row, prepare, operands))
    return contest.faults


def verify(row: Row, options: Options, history: History) -> set[str]:
    """The labels of our launches that agree with the reference."""
    contest = Contest(blank_score(row), options, history)
    for name, choice in _choices(row, options).items():
        contest.turn(name, partial(_check, row, choice, history))
    return history.verified


def _timer(prepare: Peer, copies: Sequence[Operands]) -> GraphTimer:
    distinct = {id(operands): operands for operands in copies}
    calls = {key: prepare(operands) for key, operands in distinct.items()}
    return GraphTimer([calls[id(operands)] for operands in copies])


def _time(row: Row, contest: Contest, contenders: Mapping[str, Peer]) -> dict[str, float]:
    """A contender that disagrees or is not captured still gets a time, which does not count."""
    copies = cold_calls(row.operands, bytes_moved(row), current_platform())
    # Warming a timer up already overwrites its operands.
    untouched = row.operands() if row.written else copies[0]
    timers: dict[str, GraphTimer] = {}
    expected: torch.Tensor | None = None

    def enter(name: str) -> None:
        nonlocal expected
        output = _output(row, contenders[name], untouched)
        if expected is None and name not in row.peers:
            expected = output
        error = 0.0 if expected is None else row.error(untouched, expected, output)
        timers[name] = _timer(contenders[name], copies)
        if not error <= row.tolerance:
            raise Disqualified(f"disagrees with ours by {error:.3g}, more than {row.tolerance}")
        if reason := timers[name].fallback_reason:
            raise Disqualified(f"was timed without a graph: {reason}")

    for name in contenders:
        contest.turn(name, partial(enter, name))
    return time_side_by_side(timers, contest.options.samples)


def _compete(row: Row, contest: Contest) -> None:
    score, options = contest.score, contest.options
    ours = _choices(row, options)
    score.kernels["selected"] = ours["selected"].kernel.name
    if options.verify:  # A wrong kernel may write anywhere, so it goes out before it sees the operands that all share.
        for name, choice in ours.items():
            contest.turn(name, partial(_check, row, choice, contest.history))
    times = _time(row, contest, _contenders(row, ours, options))
    for name, choice in ours.items():
        if not still_chosen(row, choice):
            contest.faults.setdefault(name, "fell back to another kernel")

    score.own_us = {name: times[name] for name in ours if name != "selected" and name not in contest.faults}
    if score.own_us:
        winner = min(score.own_us, key=score.own_us.__getitem__)
        score.kernels["own"], score.us["own"] = winner, score.own_us[winner]
    elif options.own:
        score.fault("no own kernel has a time that counts", "own")
    contest.settle(times, row.peers)


def _sweep(row: Row, contest: Contest) -> None:
    score = contest.score
    score.sweep = contest.turn("the sweep", partial(sweep, row, contest.options.skip)) or []
    if fault := contest.faults.pop("the sweep", None):
        score.fault(f"the sweep {fault}")
    if untimed := sum(launch.us is None for launch in score.sweep):
        score.fault(f"{untimed} of {len(score.sweep)} launches in the sweep have no time")


def measure(row: Row | CustomRow, options: Options, history: History) -> Score:
    """Whatever the row raises becomes one of its problems, unless it leaves the device unusable."""
    contest = Contest(blank_score(row), options, history)
    try:
        if isinstance(row, CustomRow):
            row.measure(contest)
        else:
            _compete(row, contest)
    except WorkerLost:
        raise
    except Exception as error:
        require_working_device(error)
        contest.score.fault(describe(error), *SIDES)
    if options.sweep and isinstance(row, Row):
        _sweep(row, contest)
    return contest.score
