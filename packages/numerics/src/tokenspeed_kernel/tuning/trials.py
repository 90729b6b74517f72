"""Checking and timing each candidate, with each of its launch configurations, on one shape class."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import attrs
import torch

from tokenspeed_kernel.benchmark.measure import Workload, cold_inputs, take_samples
from tokenspeed_kernel.benchmark.timing import GraphTimer, Timer, WallTimer
from tokenspeed_kernel.numerics.check import case_misfits, check_launches, make_inputs
from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition, Params
from tokenspeed_kernel.numerics.harness.calling import Config, launcher
from tokenspeed_kernel.numerics.harness.first_use import proving
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.runners import tensors
from tokenspeed_kernel.platform import LibraryUnavailableError
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import AutotuneParams, CannotTune, Trial, TuningRequest, without_tuning
from tokenspeed_kernel.selection.files import brief
from tokenspeed_kernel.selection.verification_record import is_installed_kernel, is_verified

_SAMPLE_BYTES = 1 << 30
_SECONDS_PER_TRIAL = 0.25
_brief = partial(brief, limit=300)
_MOST_THREADS = 8

Job = tuple[KernelSpec, Workload, Sequence[Config]]


def run_trials(request: TuningRequest, op: OpDefinition, calls: Sequence[Params], device: torch.device) -> list[Trial]:
    """Every call is checked, and the first is timed. A launch is timed only if it was right in all."""
    workload = Workload(op, request.format_signature, calls[0])
    # On a GPU a reference is far slower than any kernel, so one that is outranked is tried only if no other is left.
    last_resorts = [spec for spec in request.candidates[1:] if spec.solution == "reference" and device.type == "cuda"]
    trials = [trial for spec in request.candidates if (trial := _unless_it_returns(spec, request, calls[0], device))]
    candidates = [spec for spec in request.candidates if all(spec.name != trial.kernel for trial in trials)]
    done: list[tuple[KernelSpec, list[Trial]]] = []
    if device.type == "cuda":
        tunable = [(spec, configs) for spec in candidates if (configs := request.launch_configs(spec))]
        compile_side_by_side([(spec, workload, [None, *configs]) for spec, configs in tunable], device)
    for spec in sorted(candidates, key=last_resorts.__contains__):
        if spec in last_resorts and any(trial.status == "timed" and trial.config is None for trial in trials):
            trials.append(Trial(spec.name, status="skipped", reason="a reference"))
        elif twin := next((found for other, found in done if is_alias(spec, other, workload)), None):
            trials += [attrs.evolve(trial, kernel=spec.name) for trial in twin]
        else:
            done.append((spec, _try_kernel(spec, request, workload, calls, device)))
            trials += done[-1][1]
    return trials


def _unless_it_returns(spec: KernelSpec, request: TuningRequest, call: Params, device: torch.device) -> Trial | None:
    """The trial of a kernel that must not run in this process, since one of its launches may hang."""
    here = request.platform, request.format_signature
    if device.type != "cuda" or MAY_HANG not in spec.tags or is_verified(spec, *here) or not is_installed_kernel(spec):
        return None
    with proving(spec, *here, device) as prove:
        for config in None, *request.launch_configs(spec):
            verdict = prove(Case(call, config=config))
            if reason := verdict.wrong or verdict.unchecked:
                return Trial(spec.name, status="failed" if verdict.wrong else "skipped", reason=_brief(reason))
    return None


def _try_kernel(
    spec: KernelSpec, request: TuningRequest, workload: Workload, calls: Sequence[Params], device: torch.device
) -> list[Trial]:
    right: list[Config] = [None, *request.launch_configs(spec)]
    trials = []
    is_the_truth = spec.solution == "reference" and workload.definition.evaluate is None
    for params in [] if is_the_truth else [*calls, *_with_features(spec, workload.definition, calls[-1])]:
        if params is not calls[0] and case_misfits(spec, workload.signature, Case(params)):
            continue
        results = check_launches(spec, workload.signature, Case(params), right, device=device)
        trials += [_verdict(spec, c, r, device) for c, r in zip(right, results, strict=True) if r.status != "passed"]
        right = [config for config, result in zip(right, results, strict=True) if result.status is Status.PASSED]
        if None not in right:  # The kernel may fall back on its own launch at any time.
            return [trial for trial in trials if trial.config is None]

    copies = _shortened(cold_inputs(spec, workload, device))
    for config in right:
        impl = launcher(spec, config)
        try:
            timed = [lambda inputs=inputs, impl=impl: impl(**inputs) for inputs in copies]
            timer: Timer = GraphTimer(timed, device) if request.timing == "device" else WallTimer(timed, device)
            trials.append(Trial(spec.name, config, time_us=_median(timer, request.params)))
            del timer
        except Exception as error:
            trials.append(_raised(spec, config, error, device))
    return trials


def _with_features(spec: KernelSpec, op: OpDefinition, params: Params) -> list[Params]:
    """A call that uses what the kernel declares. It doubles the compiles, so a built-in leaves it to its own tests."""
    keys = {key: value for name in sorted(spec.features) for key, value in op.feature_keys.get(name, {}).items()}
    return [{**params, **keys}] if keys and not KernelRegistry.get().is_builtin(spec.name) else []


def _shortened(copies: list[Inputs]) -> list[Inputs]:
    """Copies repeat to spread the cost of a replay. Large calls need that less than tuning needs the time."""
    distinct = len(set(map(id, copies)))
    rotation = distinct * sum(tensor.nbytes for tensor in tensors(copies[0]).values())
    return copies[: distinct * math.ceil(_SAMPLE_BYTES / max(rotation, 1))]


def _verdict(spec: KernelSpec, config: Config, result: CheckResult, device: torch.device) -> Trial:
    error = result.exception if result.status is Status.ERROR else None
    if error is not None and (result.ran or isinstance(error, torch.OutOfMemoryError)):
        return _raised(spec, config, error, device)
    if result.status is Status.FAILED:
        return Trial(spec.name, config, "failed", reason=_brief(f"wrong on {result.case.label[:100]}: {result.reason}"))
    return Trial(spec.name, config, "skipped", reason=_brief(f"it could not be checked: {result.reason}"))


def _raised(spec: KernelSpec, config: Config, error: Exception, device: torch.device) -> Trial:
    """Only a fault of the kernel's own is held against it."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as fatal:
            raise CannotTune(f"{spec.name} left the device unusable: {_brief(str(fatal))}") from error
    reason = _brief(f"it raised {type(error).__name__}: {error}")
    return Trial(
        spec.name, config, "skipped" if isinstance(error, LibraryUnavailableError) else "failed", reason=reason
    )


def _median(timer: Timer, params: AutotuneParams) -> float:
    samples = take_samples(timer, params.warmup_iters + params.bench_iters, _SECONDS_PER_TRIAL)
    median = statistics.median(samples[-params.bench_iters :])
    return max(round(median, 2 - min(math.floor(math.log10(max(median, 1e-3))), 0)), 1e-3)


def is_alias(spec: KernelSpec, other: KernelSpec, workload: Workload) -> bool:
    """A vendor package may register a portable kernel again at another rank."""

    def essence(each: KernelSpec) -> tuple[object, ...]:
        layouts = [each.traits.get(name) for name in workload.definition.layout_traits]
        impl = KernelRegistry.get().get_impl(each.name)
        return impl, each.features, each.launch_configs, each.weight_preprocessor, layouts

    return essence(spec) == essence(other)


def compile_side_by_side(jobs: Sequence[Job], device: torch.device) -> None:
    """Makes first calls on a GPU from several threads, so that their compilers run side by side.

    Results and errors are dropped: what goes wrong here does so again in the check, which reports it.
    """
    stream = torch.cuda.current_stream(device)

    def launch(spec: KernelSpec, config: Config, inputs: Inputs) -> None:
        with (
            contextlib.suppress(Exception),
            torch.cuda.device(device),
            torch.cuda.stream(stream),
            torch.no_grad(),
            without_tuning(),
        ):
            stream.synchronize()  # A new thread has no CUDA context until it calls the runtime.
            launcher(spec, config)(**inputs)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        for index, (spec, workload, configs) in enumerate(jobs):
            if not any(same is workload and is_alias(spec, other, workload) for other, same, _ in jobs[:index]):
                with contextlib.suppress(Exception):
                    inputs = make_inputs(spec, workload.signature, workload.case, device=device)
                    for config in configs:
                        pool.submit(launch, spec, config, inputs)
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait for the queue
