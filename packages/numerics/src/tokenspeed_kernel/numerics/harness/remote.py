"""Checking kernels in child processes, so that a hang or an illegal access is a result like any other."""

from __future__ import annotations

import collections
import contextlib
import queue
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.numerics.check import blank_result, check_kernel, device_works
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.child import Child, ChildLost, ChildRaised
from tokenspeed_kernel.numerics.harness.results import CheckResult, Fault, Status
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry, KernelSpec, load_builtin_kernels
from tokenspeed_kernel.selection.first_use import CHECK_ENV_VAR
from tokenspeed_kernel.selection.verification_record import identity_of
from tokenspeed_kernel.signature import FormatSignature

TIME_LIMIT = 120.0
"""Seconds for one case of a kernel that may hang, compiling included."""
# Starting, or a vendor library's first build, on a machine that is busy with other ranks.
_LONG_TIME_LIMIT = 1800.0
# Any other signal comes from outside, as when the host's memory runs out.
_CRASHES = {-signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGSEGV}

CaseMaker = Callable[[KernelSpec, FormatSignature], Case]
"""For a case that cannot be pickled. It must itself be picklable."""
# Neighbouring cases share binaries, which two processes would both compile.
_RUN_LENGTH = 12


class Checker:
    """For built-in kernels and plugins', which the child loads for itself."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        # The child's calls are not the program's, and belong in none of its profiles or shape captures.
        unwanted = ("TOKENSPEED_KERNEL_PROFILE", "TOKENSPEED_KERNEL_CAPTURE_SHAPES")
        self.child = Child({CHECK_ENV_VAR: "0", **dict.fromkeys(unwanted)})

    def check(
        self, spec: KernelSpec, signature: FormatSignature, case: Case, maker: CaseMaker | None = None, seed: int = 42
    ) -> CheckResult:
        blank = blank_result(spec, signature, case)
        is_builtin = KernelRegistry.get().is_builtin(spec.name)
        try:
            list(self.child.run(_prepare, identity_of(spec), is_builtin, self._device, seconds=_LONG_TIME_LIMIT))
        except (ChildLost, ChildRaised, OSError) as error:
            return attrs.evolve(blank, status=Status.ERROR, reason=f"no child process can check it: {error}", ran=False)
        seconds = TIME_LIMIT if MAY_HANG in spec.tags else _LONG_TIME_LIMIT
        call = spec.name, signature, maker or case, self._device, seed
        try:
            ((result, works),) = self.child.run(_check, *call, seconds=seconds)
        except ChildRaised as error:
            return attrs.evolve(blank, status=Status.ERROR, reason=str(error), ran=False)
        except ChildLost as error:
            hung = error.status is None and MAY_HANG in spec.tags
            fault = Fault("hung" if hung else "wrong", str(error)) if hung or error.status in _CRASHES else None
            return attrs.evolve(blank, status=Status.ERROR, reason=str(error), fault=fault)
        if not works:
            self.child.stop()
        return attrs.evolve(result, case=case)


def _prepare(identity: dict[str, Any], is_builtin: bool, device: torch.device) -> Iterator[None]:
    load_builtin_kernels()
    if not is_builtin:
        discover_plugins()
    spec = KernelRegistry.get().get_by_name(identity["kernel"])
    if spec is None or identity_of(spec) != identity:
        raise ValueError("a new process does not find the same code under that name")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
    yield None


def _check(
    name: str, signature: FormatSignature, case: Case | CaseMaker, device: torch.device, seed: int
) -> Iterator[tuple[CheckResult, bool]]:
    spec = KernelRegistry.get().get_by_name(name)
    assert spec is not None
    result = check_kernel(
        spec, signature, case if isinstance(case, Case) else case(spec, signature), device=device, seed=seed
    )
    works = device_works(device)
    if works and device.type == "cuda" and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()  # for the other children
    yield attrs.evolve(result, case=Case({}), exception=None), works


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
