"""Running the rows: building and verifying their kernels, optionally in parallel, and then timing one at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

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
from scoreboard.kernels import Choice, bytes_moved, choose, hide_vendor_libraries, own_choices, still_chosen, sweep
from scoreboard.results import SIDES, Score
from scoreboard.row import Call, CustomRow, Operands, Peer, Row, blank_score
from scoreboard.shapes import parse_row
from scoreboard.suites import ROWS
from scoreboard.worker import Worker, WorkerLost
from tokenspeed_kernel.benchmark.timing import GraphTimer, cold_calls
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import load_builtin_kernels

Result = TypeVar("Result")
Job = Callable[[Any, Options, History], Result]

# Verifying holds about seven copies of a row's operands, and blocks of the reference in float64.
_LARGE_ROW_BYTES, _CARD_BYTES_PER_LARGE_CHECK = 128 << 20, 16 << 30
_GARBAGE_BYTES = 512 << 20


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


def _release_memory() -> None:
    """Other processes need it. Collecting is slow, so it is done only if a cycle holds much."""
    if torch.cuda.is_initialized():
        if torch.cuda.memory_allocated() > _GARBAGE_BYTES:
            gc.collect()
        torch.cuda.empty_cache()


def run_job(job: Job[Result], name: str, options: Options, history: History) -> Result:
    """What a worker does. Rows travel by name, since they hold closures."""
    hide_vendor_libraries()
    load_builtin_kernels()
    torch.set_num_threads(1)  # the cores are the compilers'
    torch.manual_seed(0)
    try:
        result = job(ROWS.get(name) or parse_row(name), options, history)
        _release_memory()
    except WorkerLost:
        raise
    except Exception as error:
        require_working_device(error)
        raise WorkerLost(describe(error)) from error
    return result


def warm_up_order(rows: Sequence[Row]) -> list[Row]:
    """Spreads the rows of each kind evenly, since those that start together compile the same kernels twice.

    Fused MoE rows take longest, so they are spread over the first half.
    """
    kinds = collections.defaultdict(list)
    for row in rows:
        kinds[row.op, row.signature, tuple(row.peers)].append(row)
    places = {
        row.name: index / len(kind) / (2 if row.op == "moe.apply" else 1)
        for kind in kinds.values()
        for index, row in enumerate(kind)
    }
    return sorted(rows, key=lambda row: places[row.name])


class Runner:
    """With no timeout, the jobs run in this process."""

    def __init__(self, options: Options, jobs: int, timeout: float | None) -> None:
        self._options = options
        self._workers = [] if timeout is None else [Worker(timeout) for _ in range(jobs)]
        self._histories: dict[str, History] = collections.defaultdict(History)
        self._homes: dict[str, Worker] = {}  # by row, the worker that has its kernels loaded
        self._stopped = threading.Event()

    def _run(self, worker: Worker | None, job: Job[Result], row: Row | CustomRow) -> Result:
        """Tries again without any contender that takes the process down. Raises WorkerLost if none is to blame."""
        history = self._histories[row.name]
        while not self._stopped.is_set():
            call = functools.partial(run_job, job, row.name, self._options, history)
            try:
                return call() if worker is None else worker(call)
            except WorkerLost as error:
                if not error.culprit or error.culprit in history.fatal:
                    raise
                # Among other processes a contender can run out of memory through no fault of its own.
                if job is not measure and "out of memory" in str(error):
                    raise
                history.fatal[error.culprit] = str(error)
        raise WorkerLost("the run was interrupted")

    def _warm_row(self, worker: Worker, row: Row, large_checks: threading.Semaphore) -> list[str]:
        """What went wrong. Only a passed check and a fatal contender are kept: the timing finds the rest again."""
        self._homes[row.name] = worker
        try:
            faults = [f"{name} {fault}" for name, fault in self._run(worker, build, row).items()]
            if self._options.verify:
                is_large = row.op == "moe.apply" or bytes_moved(row) > _LARGE_ROW_BYTES
                with large_checks if is_large else contextlib.nullcontext():
                    self._histories[row.name].verified = self._run(worker, verify, row)
        except WorkerLost as error:
            return [str(error)]
        return faults

    def _warm_up(self, rows: Sequence[Row]) -> None:
        waiting: queue.SimpleQueue[Row] = queue.SimpleQueue()
        for row in warm_up_order(rows):
            waiting.put(row)
        large_checks = threading.Semaphore(max(1, current_platform().total_memory // _CARD_BYTES_PER_LARGE_CHECK))
        began = time.monotonic()

        def drain(worker: Worker) -> None:
            with contextlib.suppress(queue.Empty):
                while not self._stopped.is_set():
                    row, start = waiting.get_nowait(), time.monotonic()
                    faults, now = self._warm_row(worker, row, large_checks), time.monotonic()
                    line = "; ".join([f"[{now - began:.0f} s] Warmed up {row.name} in {now - start:.0f} s", *faults])
                    print(f"{line}\n", end="", file=sys.stderr, flush=True)

        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                list(threads.map(drain, self._workers))
            except BaseException:
                self._stopped.set()
                for worker in self._workers:
                    worker.kill()
                raise

    def _close_workers(self, keep: int = 0) -> None:
        for worker in self._workers[keep:]:
            worker.kill()  # so that they all go at once
        for worker in self._workers[keep:]:
            worker.close()

    def scores(self, rows: Sequence[Row | CustomRow]) -> Generator[Score, None, None]:
        """While a row is timed, the other workers are idle. Close the generator, which ends them."""
        try:
            if len(self._workers) > 1:
                self._warm_up([row for row in rows if isinstance(row, Row)])
            for row in rows:
                if isinstance(row, CustomRow):  # A whole model needs the memory of their contexts.
                    self._close_workers(keep=1)
                try:
                    score = self._run(self._homes.get(row.name, next(iter(self._workers), None)), measure, row)
                except WorkerLost as error:
                    score = blank_score(row)
                    score.fault(str(error), *SIDES)
                yield score
        finally:
            self._close_workers()
