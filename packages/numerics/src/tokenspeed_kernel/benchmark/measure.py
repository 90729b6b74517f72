"""Checking and timing one kernel on one format and shape."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs
import torch

from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.benchmark.throughput import ThroughputCalculator, call_cost, ceiling_share
from tokenspeed_kernel.benchmark.timing import GraphTimer, Timer, WallTimer, cold_calls
from tokenspeed_kernel.numerics.check import Status, check_launches, main_dtype
from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition
from tokenspeed_kernel.numerics.harness.calling import Config, copy_inputs, generate_inputs, launcher
from tokenspeed_kernel.numerics.runners import SkipCase, tensors
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.profiling import kernel_scope
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_MOST_SIZE = 2**31
_MOST_BATCH = 2**20  # The host keeps a length for each request.


@attrs.frozen
class Usage:
    """Where a model or an engine makes a call."""

    source: str = ""
    """The model's name, or the shapes file's."""
    part: str = ""
    """Such as "qkv projection"."""
    phase: str = ""
    """One of "decode" and "prefill", or empty if it is not known."""
    batch: int = 0
    """The requests of a decode step, or the tokens of a prefill."""
    calls: int = 0
    """In one step of the model, or in the whole capture."""


@attrs.frozen
class Workload:
    """A call of an op, whichever kernel takes it. `dtype` is the storage dtype that its results are filed under."""

    definition: OpDefinition
    signature: FormatSignature
    shape: Mapping[str, Any]
    dtype: torch.dtype = attrs.field(default=attrs.Factory(lambda self: main_dtype(self.signature), takes_self=True))
    usage: Usage = attrs.field(default=Usage(), kw_only=True)

    @property
    def case(self) -> Case:
        return Case(self.shape)

    @property
    def label(self) -> str:
        return f"{self.definition.name} {self.definition.format_name(self.signature)} {self.case.label}"

    def blank_result(self, spec: KernelSpec | None, platform: PlatformInfo) -> BenchmarkResult:
        """A result with no check and no time yet."""
        return BenchmarkResult(
            kernel_name=spec.name if spec else "",
            op_family=self.definition.family,
            op_mode=self.definition.mode,
            solution=spec.solution if spec else "",
            dtype=str(self.dtype),
            platform_arch=f"{platform.vendor}:{platform.arch}",
            shape_params=dict(self.shape),
            median_latency_us=math.inf,
            p90_latency_us=math.inf,
            p99_latency_us=math.inf,
            min_latency_us=math.inf,
            max_latency_us=math.inf,
            timestamp=datetime.now(UTC).isoformat(),
            signature=str(self.signature),
            format_name=self.definition.format_name(self.signature),
            device_name=platform.device_name,
            **attrs.asdict(self.usage),
        )


def check_recorded_shape(shape: Mapping[str, Any], where: str) -> None:
    """Refuses a shape from a file that no call can have had, before anything is made for it."""
    for name, entry in shape.items():
        limit = _MOST_BATCH if name == "batch" else _MOST_SIZE
        for size in entry if isinstance(entry, list) else [entry]:
            if type(size) is int and size > limit:
                raise ValueError(f"{where}: {name!r:.60} is {size:.4g}, over the limit of {limit:,}")


def measure(
    spec: KernelSpec,
    workload: Workload,
    config: BenchmarkConfig,
    device: torch.device,
    *,
    check: bool,
    launch: Config = None,
) -> BenchmarkResult:
    """An exception from the kernel goes into the result. A wrong answer is marked, and still timed.

    `launch` is a launch configuration for the kernel.

    Raises `SkipCase` if no inputs can be made for the kernel, as when its weight preprocessor refuses them.
    """
    result = workload.blank_result(spec, platform_for_device(device))
    result.launch_config = None if launch is None else dict(launch)
    try:
        if check:
            _check(result, spec, workload, config, device)
        if result.error is None:
            _time(result, spec, workload, config, device)
    except SkipCase:
        raise
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"
    return result


def _check(
    result: BenchmarkResult, spec: KernelSpec, workload: Workload, config: BenchmarkConfig, device: torch.device
) -> None:
    (checked,) = check_launches(
        spec,
        workload.signature,
        workload.case,
        [result.launch_config],
        device=device,
        seed=config.seed,
        dtype=workload.dtype,
    )
    if checked.status is Status.ERROR:
        result.error = checked.reason
        return
    result.note = checked.reason
    if checked.status is not Status.SKIPPED:
        result.numerics_passed = checked.status is Status.PASSED
    if checked.comparison is not None:
        result.max_abs_diff, result.max_rel_diff = checked.comparison.max_abs_diff, checked.comparison.max_rel_diff


def cold_inputs(spec: KernelSpec, workload: Workload, device: torch.device, seed: int = 42) -> list[Inputs]:
    """The arguments of each call in one sample: enough copies that none is found in the cache."""
    original = generate_inputs(spec, workload.signature, workload.case, device, seed, workload.dtype)
    cost = call_cost(spec.family, spec.mode, workload.shape, workload.dtype, workload.signature)
    held = sum(tensor.nbytes for tensor in tensors(original).values())

    def build() -> Inputs:
        return workload.definition.prepare(copy_inputs(spec, original), spec)

    return cold_calls(build, cost.bytes if cost else held, platform_for_device(device), bytes_held=held)


def _time(
    result: BenchmarkResult, spec: KernelSpec, workload: Workload, config: BenchmarkConfig, device: torch.device
) -> None:
    platform = platform_for_device(device)
    impl = launcher(spec, result.launch_config)
    calls = [functools.partial(impl, **inputs) for inputs in cold_inputs(spec, workload, device, config.seed)]
    cost = call_cost(spec.family, spec.mode, workload.shape, workload.dtype, workload.signature)

    metrics = {key: size for key, size in workload.shape.items() if isinstance(size, int)}
    with kernel_scope(spec.family, spec.mode, workload.dtype, kernel_name=spec.name, **metrics):
        timer: Timer
        if device.type == "cuda" and config.use_cuda_events:
            timer = GraphTimer(calls, device)
            if timer.fallback_reason is not None:
                result.note = "; ".join(filter(None, (result.note, f"not captured: {timer.fallback_reason}")))
        else:
            timer = WallTimer(calls, device)
        samples = _sample(timer, config)

    wanted = [50, 90, 99, *config.percentiles]
    quantiles = torch.tensor(samples, dtype=torch.float64).quantile(torch.tensor(wanted, dtype=torch.float64) / 100)
    median, result.p90_latency_us, result.p99_latency_us, *chosen = quantiles.tolist()
    result.percentiles_us = {f"{rank:g}": value for rank, value in zip(config.percentiles, chosen, strict=True)}
    result.median_latency_us, result.min_latency_us, result.max_latency_us = median, min(samples), max(samples)
    result.num_iters, result.timing = len(samples), timer.method
    result.tflops, result.bandwidth_gb_s = ThroughputCalculator.compute(
        spec.family, spec.mode, workload.shape, median, dtype=workload.dtype, signature=workload.signature
    )
    result.ceiling_share = ceiling_share(cost, median, platform) if cost else None
    result.peak_tflops = platform.peak_tflops(cost.math) if cost and cost.math else None
    result.peak_bandwidth_gb_s = platform.memory_bandwidth


def _sample(timer: Timer, config: BenchmarkConfig) -> list[float]:
    """Warm-up may take a quarter of `max_seconds`, and sampling the rest."""
    budget = config.max_seconds or math.inf
    take_samples(timer, config.warmup_iters, budget / 4)
    return take_samples(timer, config.bench_iters, budget * 3 / 4)


def take_samples(timer: Timer, count: int, seconds: float) -> list[float]:
    """A slow kernel stops early, after one sample at least."""
    deadline, samples = time.monotonic() + seconds, list[float]()
    while len(samples) < count and not (samples and time.monotonic() > deadline):
        samples.append(timer.sample())
    return samples
