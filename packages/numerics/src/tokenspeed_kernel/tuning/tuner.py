"""Tuning: of one request under AUTOTUNE, and of a list of workloads ahead of time."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import attrs
import torch

from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.definition import OpDefinition, find_definition
from tokenspeed_kernel.numerics.harness.classes import call_of, class_of, explain_call, features_of
from tokenspeed_kernel.numerics.harness.isolation import apart_from_the_caller, real_device
from tokenspeed_kernel.platform import current_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import (
    CannotTune,
    Explanation,
    Measurement,
    SelectionObjective,
    ShapeClass,
    Trial,
    TuningFile,
    TuningRequest,
    autotune_frozen,
    current_tuning_file,
    explain,
    is_tuned,
    record_measurement,
    tuning_request,
    without_tuning,
)
from tokenspeed_kernel.tuning.trials import Job, compile_side_by_side, run_trials

Status = Literal["measured", "kept", "untimed"]
_PATIENCE_SECONDS = 10.0

_lock = threading.RLock()
_overdue = False


class DeviceTuner:
    """Runs on inputs that the op's definition generates, on the device that the request is for."""

    def measure(self, request: TuningRequest) -> None:
        device = device_of(request)
        if [spec.solution for spec in request.candidates] == ["reference"]:
            raise CannotTune("only the reference fits")
        with my_turn(patient=False):
            if not is_tuned(request):  # Another thread may have done it meanwhile.
                for shape in [request.shape] if request.shape else _examples(request):
                    measure_class(attrs.evolve(request, shape=shape), device)


TUNER = DeviceTuner()


def measure_class(
    request: TuningRequest, device: torch.device, *, context: int | None = None, strict: bool = False
) -> Measurement:
    """Check and time the candidates, and record the trials. Raises `CannotTune` if the fault is no kernel's.

    `context` is the typical length of the requests in a paged cache, which a shape class does not say.
    """
    op, shape = _definition(request), request.shape
    assert shape is not None
    # The largest call is timed. An odd size from the same class shows what a kernel does with partial tiles.
    odd = {name: 3 * size // 4 | 1 if size > 2 else size for name, size in shape.batch.items()}
    batches = [shape.batch] if odd == shape.batch else [shape.batch, odd]
    if shape.batch and request.serves_every_batch:
        batches.append(dict.fromkeys(shape.batch, 1))
    options = {**shape.options, "context": context}
    try:
        calls = [
            call_of(op, request.format_signature, {**batch, **shape.sizes}, options, request.platform)
            for batch in batches
        ]
    except ValueError as error:
        raise CannotTune(str(error)) from error
    try:
        with my_turn(patient=True), apart_from_the_caller(device):
            trials = run_trials(request, op, calls, device)
    except torch.OutOfMemoryError:
        raise CannotTune("the device has too little free memory for the inputs and their reference") from None
    except torch.AcceleratorError as error:
        raise CannotTune(f"the device is unusable: {str(error).splitlines()[0]}") from error
    return record_measurement(request, trials, strict=strict)


def device_of(request: TuningRequest) -> torch.device:
    """The real device that a request's platform describes, whatever `Platform.override` says."""
    if (device := real_device(request.platform, request.device)) is None:
        raise CannotTune(f"{request.platform.device_name} is simulated")
    return device


def _definition(request: TuningRequest) -> OpDefinition:
    op = find_definition(request.family, request.mode)
    if op is None or op.generator is None or op.tolerance is None:
        raise CannotTune(f"{request.op} has no definition with inputs and an error bound")
    return op


def _examples(request: TuningRequest) -> list[ShapeClass]:
    """A request without a shape is timed on those of the op's benchmark shapes that have its traits."""
    op, signature = _definition(request), request.format_signature
    classes = []
    for params in op.in_variants(op.benchmark_shapes(request.platform), op.variants):
        if all(request.traits.get(name, value) == value for name, value in op.traits(signature, params).items()):
            classes.append(class_of(op, signature, params))
    if not classes:
        raise CannotTune("the request has no shape, and none of the op's benchmark shapes has its traits")
    return list(dict.fromkeys(classes))


@attrs.frozen
class Tuned:
    """One shape class. "kept" means that the tuning file had it already. `decision` is what selection now makes."""

    workload: Workload
    status: Status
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
    eager: bool = False,
    on_progress: Callable[[int, int, str], None] = lambda done, total, label: None,
) -> list[Tuned]:
    """Measure each shape class among the workloads that the tuning file lacks, or with `force` every one.

    Each is stored as soon as it is done, so a run that was interrupted goes on where it stopped. A tuning file that is
    damaged, newer or read-only raises `TuningFileError` before anything is timed. With `eager`, the times include the
    host's cost of launching, which a CUDA graph would hide.
    """
    if autotune_frozen():
        raise RuntimeError("Tuning is frozen in this process; call unfreeze_autotuning() first")
    TuningFile(current_tuning_file()).check_writable()
    load_builtin_kernels()
    device = torch.device(device or ("cpu" if current_platform().is_cpu else "cuda"))

    def request_for(workload: Workload) -> TuningRequest | str:
        """Made afresh each time, because a library that fails to load takes its kernels with it."""
        op, signature = workload.definition, workload.signature
        traits, shape = op.traits(signature, workload.shape), class_of(op, signature, workload.shape)
        platform, features = platform_for_device(device), features_of(op, signature, workload.shape)
        about = op.family, op.mode, signature
        decision = explain(
            *about, platform=platform, features=features, objective=objective, traits=traits, shape=shape
        )
        if (request := tuning_request(decision)) is None:
            return (decision.error or "no candidate is deterministic").splitlines()[0]
        return attrs.evolve(
            request,
            device=device,
            params=attrs.evolve(request.params, use_cuda_events=request.params.use_cuda_events and not eager),
        )

    with without_tuning():
        classes: dict[object, tuple[Workload, TuningRequest | str]] = {}
        for workload in workloads:
            request = request_for(workload)
            key = workload.label if isinstance(request, str) else (request.op, request.format_signature, request.shape)
            classes.setdefault(key, (workload, request))
        if device.type == "cuda":
            on_progress(0, len(classes), "compiling")
            _make_first_calls(
                [
                    (w, r)
                    for w, r in classes.values()
                    if not isinstance(r, str) and (force or not is_tuned(r, same_timing=True))
                ],
                device,
            )

        verdicts = []
        for done, (workload, _) in enumerate(classes.values()):
            on_progress(done, len(classes), workload.label)
            verdicts.append((workload, *_tune_class(request_for(workload), workload, force)))
        about = {"platform": platform_for_device(device), "objective": objective}
        return [
            Tuned(each, status, explain_call(each.definition, each.signature, each.shape, **about), reason)
            for each, status, reason in verdicts
        ]


def _make_first_calls(classes: Sequence[tuple[Workload, TuningRequest]], device: torch.device) -> None:
    """A vendor library may take minutes over each kernel's first call, so those calls are made all at once."""
    first: dict[str, Job] = {}
    for workload, request in classes:
        for spec in request.candidates:
            if spec.solution != "reference":
                first.setdefault(spec.name, (spec, workload, [None]))
    compile_side_by_side(list(first.values()), device)


def _tune_class(request: TuningRequest | str, workload: Workload, force: bool) -> tuple[Status, str]:
    if isinstance(request, str):
        return "untimed", request
    try:
        if not force and is_tuned(request, same_timing=True):
            return "kept", ""
        trials = measure_class(request, device_of(request), context=workload.shape.get("kv_len"), strict=True).trials
    except CannotTune as reason:
        return "untimed", str(reason)
    finally:
        KernelRegistry.get().invalidate(request.family, request.mode)
    if any(trial.status == "timed" for trial in trials):
        return "measured", ""
    return "untimed", "; ".join(f"{trial.label}: {trial.reason}" for trial in trials)


@contextlib.contextmanager
def my_turn(*, patient: bool) -> Iterator[None]:
    """One thread tunes at a time, because two would each measure the other.

    One that is not `patient` gives up in the end: the kernel being tuned may be waiting for it.
    """
    global _overdue
    lock = _lock
    if not lock.acquire(timeout=-1 if patient else 0 if _overdue else _PATIENCE_SECONDS):
        _overdue = True
        raise CannotTune("another thread is tuning", for_now=True)
    try:
        yield
    finally:
        _overdue = False
        lock.release()


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
