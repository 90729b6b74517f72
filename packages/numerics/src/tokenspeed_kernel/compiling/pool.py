"""Sharing the kernels out among compiling processes, and surviving the ones that die."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, get_args

from tokenspeed_kernel.compiling.records import Build, Effort, Launch
from tokenspeed_kernel.numerics.harness.calling import definition_of
from tokenspeed_kernel.numerics.harness.child import Child, ChildLost, ChildRaised
from tokenspeed_kernel.platform import (
    OTHER_TARGETS,
    TARGETS,
    PlatformInfo,
    builtin_platform,
    builtin_platform_names,
    installed_libraries,
)
from tokenspeed_kernel.registry import KernelSpec, misfits

_COMPILERS = {"triton", "gluon"}
_MOST_PROCESSES = 16
_KNOWN = (*TARGETS, *OTHER_TARGETS)
_NVIDIA = re.compile(r"sm_?(\d+)[af]?")


def is_compilable(spec: KernelSpec, platform: PlatformInfo) -> bool:
    """Whether it is a Triton or Gluon kernel that runs on this platform, needs no other library, and has inputs."""
    if definition_of(spec).generator is None:
        return False
    needs = {name.removeprefix("lib:") for name in spec.capability.required_features if name.startswith("lib:")}
    return bool(needs or spec.solution in _COMPILERS) and needs <= _COMPILERS and not misfits(spec, platform=platform)


def compile_kernels(
    kernels: Iterable[KernelSpec],
    targets: Iterable[str] = TARGETS,
    *,
    shapes: Sequence[Mapping[str, Any]] = (),
    effort: Effort = "normal",
    processes: int | None = None,
    progress: Callable[[int, int, Build], None] = lambda done, total, build: None,
) -> list[Build]:
    """A record for each target and each of `kernels` that is compilable for it, in that order.

    "quick" makes fewer calls. "exhaustive" adds every format, case of verification and launch of tuning.
    A target that the installed Triton cannot build for raises `ValueError` before any kernel is compiled.
    """
    if "triton" not in installed_libraries():
        raise ValueError("Triton is not installed, so there is nothing to compile with")
    if effort not in get_args(Effort):
        raise ValueError(f"effort must be one of {', '.join(get_args(Effort))}; got {effort!r}")
    if processes is not None and processes < 1:
        raise ValueError(f"the number of processes must be at least 1; got {processes}")
    specs, options = list(kernels), {"shapes": [dict(shape) for shape in shapes], "effort": effort}
    platforms = {target: builtin_platform(target) for target in map(find_target, targets)}
    jobs = [(spec.name, name) for name, each in platforms.items() for spec in specs if is_compilable(spec, each)]
    waiting = {target: deque(kernel for kernel, each in jobs if each == target) for target in platforms}
    workers = [_Worker() for _ in range(processes or min(PlatformInfo.detect_cpu().sm_count, _MOST_PROCESSES))]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    lock, builds = threading.Lock(), dict[tuple[str, str], Build]()

    def backlog(target: str) -> float:
        return len(waiting[target]) / (1 + sum(worker.target == target for worker in workers))

    def build_one() -> Build:
        worker = idle.get()
        try:
            with lock:
                if not waiting.get(worker.target):
                    worker.turn_to(max(waiting, key=backlog))
                kernel = waiting[worker.target].popleft()
            return worker.build(kernel, options)
        finally:
            idle.put(worker)

    with ExitStack() as stack, ThreadPoolExecutor(len(workers)) as pool:
        try:
            # Every Triton that we allow builds for `TARGETS`. The first comes last, and keeps its process.
            for target in reversed([target for target in platforms if target not in TARGETS]):
                workers[0].turn_to(target)
                workers[0].require_compiler()
            for future in as_completed([pool.submit(build_one) for _ in jobs]):
                build = future.result()
                builds[build.kernel, build.target] = build
                progress(len(builds), len(jobs), build)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.child.kill()
                stack.callback(worker.child.stop)
    return [builds[job] for job in jobs]


class _Worker:
    """One compiling process, started when it is needed and again after it has died."""

    def __init__(self) -> None:
        self.child = Child({"TRITON_INTERPRET": None})
        self.target = ""

    def turn_to(self, target: str) -> None:
        """Each target needs a new process. Triton 3.6 keeps the FP8 conversions of the first AMD chip that it meets."""
        self.child.stop()
        self.target = target

    def require_compiler(self) -> None:
        if errors := self._ask({})[1]:
            version, reason = installed_libraries()["triton"], errors[0].partition(" Repro command")[0]
            raise ValueError(f"Triton {version} cannot build for {self.target}, though another release may: {reason}")

    def build(self, kernel: str, options: Mapping[str, Any]) -> Build:
        launches, errors = self._ask({"kernel": kernel, **options})
        if not launches and not errors:
            errors.append("no call of its op's definition made it launch anything")
        return Build(kernel, self.target, tuple(launches), tuple(errors))

    def _ask(self, job: Mapping[str, Any]) -> tuple[list[Launch], list[str]]:
        launches, errors, call = list[Launch](), list[str](), "before its first call"
        try:
            for event in self.child.run(_work, {"target": self.target, **job}):
                call = event.get("call", call)
                launches += [event["launch"]] if "launch" in event else []
                errors += [event["error"]] if "error" in event else []
        except (ChildLost, ChildRaised) as error:
            errors.append(f"{call}: the compiler failed: {error}")
        return launches, errors


def _work(job: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    from tokenspeed_kernel.compiling.worker import work  # which imports Triton

    return work(job)


def find_target(name: str) -> str:
    """Also takes a built-in platform's name, `sm_90a`, `gfx90a:xnack-`, and a family of AMD's such as `gfx110x`."""
    wanted = name.strip().lower().partition(":")[0]
    if nvidia := _NVIDIA.fullmatch(wanted):
        wanted = f"sm_{nvidia[1]}"
    elif wanted in builtin_platform_names():
        wanted = builtin_platform(wanted).target
    for target in _KNOWN:
        if wanted in (target, builtin_platform(target).target):
            return target
    too_old = ". The Triton kernels need sm_80 or newer" if nvidia and int(nvidia[1]) < 80 else ""
    raise ValueError(f"unknown target {name!r}: choose from {', '.join(_KNOWN)}{too_old}")
