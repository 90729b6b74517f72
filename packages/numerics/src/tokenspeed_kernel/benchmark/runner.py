"""Chooses the kernels, formats and shapes of a run, and measures each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.measure import Workload, measure
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.numerics.check import case_misfits
from tokenspeed_kernel.numerics.definition import OpDefinition, find_definition, list_definitions
from tokenspeed_kernel.numerics.harness.calling import Config
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.numerics.harness.options import shape_list
from tokenspeed_kernel.numerics.runners import SkipCase
from tokenspeed_kernel.platform import PlatformInfo, current_platform, platform_for_device
from tokenspeed_kernel.profiling import ProfilingConfig, profiling
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.signature import did_you_mean

__all__ = ["BenchmarkRunner"]

Shapes = Sequence[Mapping[str, Any]] | None
Roles = str | Iterable[str] | None
Job = tuple[KernelSpec, Workload]


class BenchmarkRunner:
    """Measures registered kernels on `device`: by default the GPU if there is one, else the CPU.

    It loads no built-in kernels. `dtype=None` stands for every dtype and `dtype_role=None` for any role; each matching
    signature is run. A kernel that raises gives a result with an `error`, and the run goes on.

    Two attributes can be set: `on_progress(done, total, label)` is called before each case, and `on_skip(reason)` for
    whatever is left out.
    """

    def __init__(self, config: BenchmarkConfig | None = None, *, device: torch.device | str | None = None) -> None:
        self.config = BenchmarkConfig() if config is None else config
        self.config.validate()
        self.device = torch.device(device or ("cpu" if current_platform().is_cpu else "cuda"))
        if self.device.type != "cpu" and not torch.cuda.is_available():
            raise RuntimeError("Benchmarking on a GPU requires CUDA or ROCm: a simulated card cannot run kernels")
        self.on_progress: Callable[[int, int, str], None] = lambda done, total, label: None
        self.on_skip: Callable[[str], None] = lambda reason: None

    @property
    def _platform(self) -> PlatformInfo:
        """Looked up each time, because it loses a library that fails to load."""
        return platform_for_device(self.device)

    def benchmark_kernel(
        self,
        kernel_name: str,
        *,
        shapes: Shapes = None,
        dtype: torch.dtype | None = torch.bfloat16,
        dtype_role: Roles = None,
    ) -> list[BenchmarkResult]:
        """One result per matching signature and fitting shape."""
        registry = KernelRegistry.get()
        spec = registry.get_by_name(kernel_name)
        if spec is None:
            hint = did_you_mean(kernel_name, (known.name for known in registry.list_kernels()))
            raise ValueError(f"Kernel {kernel_name!r} is not registered.{hint}")
        if registry.get_impl(kernel_name) is None:
            raise ValueError(f"The implementation of kernel {kernel_name!r} is missing")
        if unmet := misfits(spec, platform=self._platform):
            reasons = "; ".join(misfit.message for misfit in unmet)
            raise ValueError(
                f"Kernel {spec.name!r} is not compatible with platform {self._platform.device_name}: {reasons}"
            )
        shapes, roles = shape_list(shapes), _roles(dtype_role)
        workloads = self._workloads(spec, _definition(spec.family, spec.mode, shapes), shapes, dtype, roles)
        if not workloads:
            raise ValueError(_unsupported(spec, dtype, roles))
        return self._run(f"bench_{kernel_name}", [(spec, workload) for workload in workloads])

    def benchmark_op(
        self,
        op_family: str,
        op_mode: str,
        *,
        shapes: Shapes = None,
        dtype: torch.dtype | None = torch.bfloat16,
        dtype_role: Roles = None,
    ) -> list[BenchmarkResult]:
        """Every fitting kernel of an op, references included, ordered by (solution, name)."""
        operators = [".".join(operator) for operator in KernelRegistry.get().list_operators()]
        if (name := f"{op_family}.{op_mode}") not in operators:
            raise ValueError(f"No kernel is registered for the op {name!r}.{did_you_mean(name, operators)}")
        shapes = shape_list(shapes)
        jobs = self._jobs(_definition(op_family, op_mode, shapes), shapes, dtype, _roles(dtype_role))
        return self._run(f"bench_{op_family}_{op_mode}", jobs)

    def benchmark_all(
        self, *, dtype: torch.dtype | None = torch.bfloat16, dtype_role: Roles = None
    ) -> list[BenchmarkResult]:
        """Every op that has an input generator and shapes."""
        roles = _roles(dtype_role)
        return self._run("bench_all", [job for op in list_definitions() for job in self._jobs(op, None, dtype, roles)])

    def benchmark_selected(
        self, workloads: Sequence[Workload], *, rivals: Sequence[KernelSpec] = ()
    ) -> list[BenchmarkResult]:
        """For each workload, the kernel that its op would run now, and each of `rivals` that fits.

        References are checked too, against their op's definition, since on a CPU they are what is selected.
        """
        results = []
        with self._profiled("bench_selected"):
            for done, workload in enumerate(workloads):
                self.on_progress(done, len(workloads), workload.label)
                results.append(selected := self._measure_selected(workload))
                for spec in _kernels(workload.definition):
                    if spec in rivals and spec.name != selected.kernel_name and not self._misfits(spec, workload):
                        self.on_progress(done, len(workloads), f"{workload.label}: {spec.name}")
                        if result := self._measure(spec, workload, check=self.config.verify):
                            result.selected = False
                            results.append(result)
        return results

    def _measure_selected(self, workload: Workload) -> BenchmarkResult:
        result, refusals = None, dict[str, str]()
        while result is None:
            decision = explain_call(workload.definition, workload.signature, workload.shape, platform=self._platform)
            if decision.selected is None or decision.selected in refusals:
                result = workload.blank_result(None, self._platform)
                result.error = (
                    decision.error or f"{decision.selected} is selected, but {refusals[str(decision.selected)]}"
                )
            else:
                chosen = decision.candidates[0]
                result = self._measure(
                    chosen.spec, workload, check=self.config.verify, refusals=refusals, launch=chosen.config
                )
        result.selected = True
        return result

    def _measure(
        self,
        spec: KernelSpec,
        workload: Workload,
        *,
        check: bool,
        refusals: dict[str, str] | None = None,
        launch: Config = None,
    ) -> BenchmarkResult | None:
        """None if the kernel does not fit, and `refusals` then says why.

        That may only show once its inputs are made, or on its first call, when its library fails to load.
        """
        try:
            if not self._misfits(spec, workload):
                result = measure(spec, workload, self.config, self.device, check=check, launch=launch)
                if result.error is None or not self._misfits(spec, workload):
                    return result
            reason = "; ".join(self._misfits(spec, workload))
        except SkipCase as skip:
            reason = str(skip)
        if refusals is not None:
            refusals[spec.name] = reason
        self.on_skip(f"{spec.name} on {workload.label}: {reason}")
        return None

    def _misfits(self, spec: KernelSpec, workload: Workload) -> list[str]:
        return case_misfits(spec, workload.signature, workload.case, self._platform)

    def _run(self, profile_name: str, jobs: Sequence[Job]) -> list[BenchmarkResult]:
        results = []
        with self._profiled(profile_name):
            for done, (spec, workload) in enumerate(jobs):
                self.on_progress(done, len(jobs), f"{workload.label}: {spec.name}")
                if result := self._measure(spec, workload, check=self.config.verify and spec.solution != "reference"):
                    results.append(result)
        return results

    def _profiled(self, output: str) -> contextlib.AbstractContextManager[object]:
        if not self.config.proton_profile:
            return contextlib.nullcontext()
        return profiling(self.config.proton_config or ProfilingConfig(output=output, data="trace"))

    def _jobs(self, op: OpDefinition, shapes: Shapes, dtype: torch.dtype | None, roles: tuple[str, ...]) -> list[Job]:
        jobs = []
        for spec in _kernels(op):
            if unmet := misfits(spec, platform=self._platform):
                self.on_skip(f"{spec.name}: {'; '.join(misfit.message for misfit in unmet)}")
            elif workloads := self._workloads(spec, op, shapes, dtype, roles):
                jobs += [(spec, workload) for workload in workloads]
            else:
                self.on_skip(_unsupported(spec, dtype, roles))
        return jobs

    def _workloads(
        self, spec: KernelSpec, op: OpDefinition, shapes: Shapes, dtype: torch.dtype | None, roles: tuple[str, ...]
    ) -> list[Workload]:
        workloads = []
        for signature in sorted(spec.format_signatures, key=str):
            stored: list[Any] = [tensor.storage_dtype for role, tensor in signature.roles if role in roles or not roles]
            if stored and (dtype is None or dtype in stored):
                for shape in op.shapes_for(spec, shapes or op.benchmark_shapes(self._platform)):
                    op.traits(signature, shape)  # Refuses a bad shape before anything has been timed.
                    workloads.append(Workload(op, signature, shape, dtype or stored[0]))
        return workloads


def _definition(family: str, mode: str, shapes: Shapes) -> OpDefinition:
    definition = find_definition(family, mode)
    if definition is None or definition.generator is None:
        raise ValueError(f"No input generator registered for {family}.{mode}; register its definition")
    if not shapes and not definition.benchmark_shapes(None):
        raise ValueError(f"No standard shapes registered for {family}.{mode}; give shapes, or call set_standard_shapes")
    return definition


def _kernels(op: OpDefinition) -> list[KernelSpec]:
    return sorted(KernelRegistry.get().list_kernels(op.family, op.mode), key=lambda spec: (spec.solution, spec.name))


def _roles(roles: Roles) -> tuple[str, ...]:
    return (roles,) if isinstance(roles, str) else tuple(roles or ())


def _unsupported(spec: KernelSpec, dtype: torch.dtype | None, roles: tuple[str, ...]) -> str:
    offered: dict[str, set[str]] = {}
    for signature in spec.format_signatures:
        for role, tensor in signature.roles:
            offered.setdefault(role, set()).add(str(tensor.storage_dtype))
    has = (
        "; ".join(f"{role}: {', '.join(sorted(dtypes))}" for role, dtypes in sorted(offered.items())) or "no signature"
    )
    where = f" in role {' or '.join(roles)}" if roles else ""
    return f"Kernel {spec.name!r} does not support storage dtype {dtype or 'of any kind'}{where} (it has {has})"
