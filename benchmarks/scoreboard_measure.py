"""Verify and time one row of the scoreboard."""

from __future__ import annotations

import random
import statistics
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import torch

from scoreboard_own import Choice, choose, definition, own_choices, still_chosen, sweep
from scoreboard_row import Call, CustomRow, Operands, Peer, Row, blank_score
from scoreboard_score import SIDES, Score
from tokenspeed_kernel.benchmark.timing import GraphTimer, Timer, cold_calls
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.results import Status
from tokenspeed_kernel.platform import current_platform

Fault = tuple[str, str]
"""A contender, and what is wrong with it. A contender is a peer, "selected", or an own kernel by its name."""


def time_side_by_side(timers: Mapping[str, Timer], samples: int) -> dict[str, float]:
    """Median microseconds. The contenders take turns, so clock and heat drift hit all alike.

    At its power limit a card runs slower after a hungry kernel, so each round has an order of its own.
    """
    names, shuffler = list(timers), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(samples):
        shuffler.shuffle(names)
        for name in names:
            times[name].append(timers[name].sample())
    return {name: statistics.median(values) for name, values in times.items()}


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest relative distance between two vectors along the last axis. NaN if either holds one."""
    ours, theirs = ours.float(), theirs.reshape(ours.shape).float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


def _ours(row: Row, override: str | None, operands: Operands) -> Call:
    return partial(row.ours, **row.arguments(operands, override))


def _failed_checks(row: Row, ours: Mapping[str, Choice]) -> Iterator[Fault]:
    checks = {}
    for name, choice in ours.items():
        kernel = choice.kernel
        if kernel.label not in checks:
            (checks[kernel.label],) = check_launches(kernel.spec, row.signature, Case(row.shape), [kernel.config])
        if (check := checks[kernel.label]).status is not Status.PASSED:
            yield name, f"{check.status}: {check.reason}"


def _output(row: Row, prepare: Peer, operands: Operands) -> torch.Tensor:
    """A contender's answer. One that works in place gets its own copies, so that all start from the same values."""
    own = {name: operands[name].clone() for name in row.written}
    result: torch.Tensor = prepare({**operands, **own})()
    return torch.stack(list(own.values())) if own else result


def _disagreements(row: Row, outputs: Mapping[str, torch.Tensor]) -> list[Fault]:
    if row.agreement is None:
        return []
    return [
        (name, f"differs from {peer} by {apart:.3g}, more than {row.agreement}")
        for name in outputs
        for peer in row.peers
        if name not in row.peers and peer in outputs
        if not (apart := distance(outputs[name], outputs[peer])) <= row.agreement
    ]


def _time(row: Row, contenders: Mapping[str, Peer], samples: int, faults: list[Fault]) -> dict[str, float]:
    cost = definition(row).cost(row.signature, row.shape)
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
            faults.append((name, f"failed: {type(error).__name__}: {error}"))
        else:
            if reason := timers[name].fallback_reason:
                faults.append((name, f"was timed without a graph: {reason}"))
    faults += _disagreements(row, outputs)
    return time_side_by_side(timers, samples)


def _contest(row: Row, score: Score, samples: int, verify: bool, skip: Collection[str]) -> None:
    own = {choice.kernel.name: choice for choice in own_choices(row, skip)}
    ours = {"selected": choose(row, None), **own}
    score.kernels["selected"] = ours["selected"].kernel.name
    faults: list[Fault] = []
    try:
        faults.extend(_failed_checks(row, ours) if verify else ())
        # A wrong kernel may write anywhere, so it is kept away from the operands that all share.
        ours = {name: choice for name, choice in ours.items() if name not in dict(faults)}
        sides = {name: partial(_ours, row, choice.override) for name, choice in ours.items()}
        times = _time(row, {**row.peers, **sides}, samples, faults)
        faults += [(name, "stepped aside for another kernel") for name in ours if not still_chosen(row, ours[name])]
    finally:  # If a kernel has broken the device, these say which.
        for name, fault in faults:
            score.fault(f"{name} {fault}", *(SIDES if name in row.peers else {name} & {"selected"}))

    score.us = {name: us for name, us in times.items() if name not in own}
    score.own_us = {name: us for name, us in times.items() if name in own and name not in dict(faults)}
    if score.own_us:
        winner = min(score.own_us, key=score.own_us.__getitem__)
        score.kernels["own"], score.us["own"] = winner, score.own_us[winner]
    else:
        score.fault("no own kernel has a time that counts", "own")
    score.judge(row.peers)


def measure(
    row: Row | CustomRow, samples: int, verify: bool = True, *, with_sweep: bool = False, skip: Collection[str] = ()
) -> Score:
    """Whatever the row raises becomes one of its problems. `skip` names own kernels to leave out."""
    score = blank_score(row)
    try:
        if isinstance(row, CustomRow):
            row.measure(score, samples, verify)
        else:
            _contest(row, score, samples, verify, skip)
    except Exception as error:
        score.fault(f"{type(error).__name__}: {error}", *SIDES)
    if with_sweep and isinstance(row, Row):
        try:
            score.sweep = sweep(row, skip)
        except Exception as error:
            score.fault(f"the sweep failed: {type(error).__name__}: {error}")
        if untimed := sum(launch.us is None for launch in score.sweep):
            score.fault(f"{untimed} of {len(score.sweep)} launches in the sweep have no time")
    return score
