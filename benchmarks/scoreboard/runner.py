"""Running the rows: an optional warm-up in parallel, and then the timing of one row at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from scoreboard import measure
from scoreboard.contest import History, Options, describe, require_working_device
from scoreboard.kernels import bytes_moved, hide_vendor_libraries
from scoreboard.results import SIDES, Score
from scoreboard.row import CustomRow, Row, blank_score
from scoreboard.shapes import parse_row
from scoreboard.suites import ROWS
from scoreboard.worker import Worker, WorkerLost
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import load_builtin_kernels

Result = TypeVar("Result")
Job = Callable[[Any, Options, History], Result]

# Verifying holds about seven copies of a row's operands, and blocks of the reference in float64.
_LARGE_ROW_BYTES, _CARD_BYTES_PER_LARGE_CHECK = 128 << 20, 16 << 30
_GARBAGE_BYTES = 512 << 20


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

    Expert layers take longest, so they are spread over the first half.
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
                if job is not measure.measure and "out of memory" in str(error):
                    raise
                history.fatal[error.culprit] = str(error)
        raise WorkerLost("the run was interrupted")

    def _warm_row(self, worker: Worker, row: Row, large_checks: threading.Semaphore) -> list[str]:
        """What went wrong. Only a passed check and a fatal contender are kept: the timing finds the rest again."""
        self._homes[row.name] = worker
        try:
            faults = [f"{name} {fault}" for name, fault in self._run(worker, measure.build, row).items()]
            if self._options.verify:
                is_large = row.op == "moe.apply" or bytes_moved(row) > _LARGE_ROW_BYTES
                with large_checks if is_large else contextlib.nullcontext():
                    self._histories[row.name].verified = self._run(worker, measure.verify, row)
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
                    score = self._run(self._homes.get(row.name, next(iter(self._workers), None)), measure.measure, row)
                except WorkerLost as error:
                    score = blank_score(row)
                    score.fault(str(error), *SIDES)
                yield score
        finally:
            self._close_workers()
