"""What the process that compiles does.

It is a process of its own because it replaces Triton's driver, needs the interpreter off, and can be aborted by LLVM.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
import triton
import triton.language as tl

from tokenspeed_kernel.compiling.calls import Call, Effort, calls_of, label
from tokenspeed_kernel.compiling.driver import OfflineDriver
from tokenspeed_kernel.compiling.inspection import inspect_launch
from tokenspeed_kernel.compiling.records import Launch
from tokenspeed_kernel.numerics.definition import Inputs, Params
from tokenspeed_kernel.numerics.harness.calling import launcher, main_dtype, make_inputs
from tokenspeed_kernel.numerics.harness.runners import SkipCase
from tokenspeed_kernel.ops.core.dispatch import describe_build_error
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

_inspected: dict[str, Launch] = {}


@functools.cache
def _driver(target: str) -> OfflineDriver:
    return OfflineDriver(builtin_platform(target), target)


def _inputs(spec: KernelSpec, call: Call) -> Inputs:
    """Meta tensors have sizes, strides and alignment, which is all that a compiler is told."""
    try:
        return make_inputs(spec, call.signature, call.case, device="meta")
    except (NotImplementedError, RuntimeError):  # The generator looks at its own values.
        return make_inputs(spec, call.signature, call.case, device="cpu")


def _events(kernel: str, target: str, shapes: Sequence[Params], effort: Effort) -> Iterator[dict[str, Any]]:
    spec, driver, seen = KernelRegistry.get().get_by_name(kernel), _driver(target), set[str]()
    if spec is None:
        raise LookupError("a new process does not have it: only built-in kernels and plugins' can be compiled")
    driver.install()
    for call in calls_of(spec, driver.platform, shapes, effort):
        name = label(spec, call)
        yield {"call": name}
        driver.launched.clear()
        try:
            launcher(spec, call.config)(**_inputs(spec, call))
        except SkipCase:
            continue
        except Exception as error:
            yield {"error": f"{name}: {describe_build_error(error)}"}
        for metadata in driver.launched:
            if metadata.hash not in _inspected:
                float32 = main_dtype(call.signature) == torch.float32
                _inspected[metadata.hash] = inspect_launch(name, metadata, driver.files[metadata.hash], float32=float32)
            if metadata.hash not in seen:
                seen.add(metadata.hash)
                yield {"launch": attrs.evolve(_inspected[metadata.hash], call=name)}


def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def _probe(target: str) -> None:
    """Builds the least of kernels. If that fails, this Triton lacks the chip."""
    _driver(target).install()
    triton.jit(_store_one)[(1,)](torch.empty(1, device="meta"))


def work(job: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    torch.set_grad_enabled(False)
    load_builtin_kernels()
    discover_plugins()
    try:
        if "kernel" in job:
            yield from _events(**job)
        else:
            _probe(**job)
    except Exception as error:
        yield {"error": describe_build_error(error)}
