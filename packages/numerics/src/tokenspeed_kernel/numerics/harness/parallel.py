"""Sharing cases out among child processes."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.check import blank_result
from tokenspeed_kernel.numerics.harness.remote import CaseMaker, Checker
from tokenspeed_kernel.numerics.harness.results import CheckResult
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

# Neighbouring cases share binaries, which two processes would both compile.
_RUN_LENGTH = 12


class Job(NamedTuple):
    spec: KernelSpec
    signature: FormatSignature
    case: Case
    maker: CaseMaker


def check_in_children(
    jobs: Sequence[Job], processes: int, device: torch.device, seed: int
) -> Generator[tuple[Job, CheckResult], None, None]:
    """Each job with its result, as they finish. One that lacked memory beside the others runs again alone."""
    again = []
    with contextlib.closing(_side_by_side(jobs, processes, device, seed)) as results:
        for job, result in results:
            if result.lacked_memory and processes > 1:
                again.append(job)
            else:
                yield job, result
    yield from _side_by_side(again, 1, device, seed)


def _side_by_side(
    jobs: Sequence[Job], processes: int, device: torch.device, seed: int
) -> Generator[tuple[Job, CheckResult], None, None]:
    waiting = collections.deque(jobs[start : start + _RUN_LENGTH] for start in range(0, len(jobs), _RUN_LENGTH))
    finished: queue.SimpleQueue[tuple[Job, CheckResult] | BaseException] = queue.SimpleQueue()
    stopped, hung = threading.Event(), set[tuple[str, FormatSignature]]()

    def runs() -> Iterator[Job]:
        with contextlib.suppress(IndexError):
            while True:
                yield from waiting.popleft()

    def check(checker: Checker, job: Job) -> CheckResult:
        if (job.spec.name, job.signature) in hung:
            return blank_result(job.spec, job.signature, job.case, "it hung on another case")
        result = checker.check(*job, seed=seed)
        if result.fault and result.fault.kind == "hung":
            hung.add((job.spec.name, job.signature))
        return result

    def work(checker: Checker) -> None:
        try:
            for job in runs():
                if stopped.is_set():
                    break
                finished.put((job, check(checker, job)))
        except BaseException as error:
            finished.put(error)
        finally:
            checker.child.stop()

    checkers = [Checker(device) for _ in range(min(processes, len(waiting)))]
    threads = [threading.Thread(target=work, args=(checker,), daemon=True) for checker in checkers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            if isinstance(answer := finished.get(), BaseException):
                raise answer
            yield answer
    finally:
        stopped.set()
        for checker, thread in zip(checkers, threads, strict=True):
            while thread.is_alive():
                checker.child.kill()
                thread.join(0.1)
