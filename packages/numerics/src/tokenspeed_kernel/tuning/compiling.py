"""Making first calls from several threads, so that their compilers run side by side."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.calling import Config, launcher
from tokenspeed_kernel.numerics.harness.check import make_inputs
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import without_tuning

_MOST_THREADS = 8

Job = tuple[KernelSpec, Workload, Sequence[Config]]


def is_alias(spec: KernelSpec, other: KernelSpec, workload: Workload) -> bool:
    """A vendor package may register a portable kernel again at another rank."""

    def essence(each: KernelSpec) -> tuple[object, ...]:
        layouts = [each.traits.get(name) for name in workload.definition.layout_traits]
        impl = KernelRegistry.get().get_impl(each.name)
        return impl, each.features, each.launch_configs, each.weight_preprocessor, layouts

    return essence(spec) == essence(other)


def compile_side_by_side(jobs: Sequence[Job], device: torch.device) -> None:
    """For a GPU. Results and errors are dropped: what goes wrong here does so again in the check, which reports it."""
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
