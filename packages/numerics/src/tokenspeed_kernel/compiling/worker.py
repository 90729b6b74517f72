"""What the process that compiles does.

It is a process of its own because it replaces Triton's driver, needs the interpreter off, and can be aborted by LLVM.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
import triton
import triton.language as tl

from tokenspeed_kernel.compiling.driver import OfflineDriver
from tokenspeed_kernel.compiling.inspection import inspect_launch
from tokenspeed_kernel.compiling.records import Effort, Launch
from tokenspeed_kernel.numerics.check import case_misfits
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params
from tokenspeed_kernel.numerics.harness.calling import Config, definition_of, launcher, main_dtype, make_inputs
from tokenspeed_kernel.numerics.harness.classes import class_of
from tokenspeed_kernel.numerics.runners import SkipCase
from tokenspeed_kernel.ops.core.build_errors import describe_build_error
from tokenspeed_kernel.platform import PlatformInfo, builtin_platform
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels
from tokenspeed_kernel.signature import FormatSignature

_inspected: dict[str, Launch] = {}


class Call(NamedTuple):
    signature: FormatSignature
    case: Case
    config: Config = None


def calls_of(spec: KernelSpec, platform: PlatformInfo, shapes: Sequence[Params], effort: Effort) -> Iterator[Call]:
    """By default, in each format: the first and the last benchmark shape that it takes, and the op's widest.

    A format that is neither a headline one nor the kernel's first gets only the last of these.
    """
    op, exhaustive = definition_of(spec), effort == "exhaustive"
    headline = {signature for name, signature in op.formats(platform).items() if name in op.headline}
    signatures = sorted(spec.format_signatures, key=lambda signature: (signature not in headline, signature.text))
    if effort == "quick" and not shapes:
        signatures = [signature for signature in signatures if main_dtype(signature) != torch.float32] or signatures
    for signature in signatures:
        if not exhaustive and _has_bf16_twin(spec, signature):
            continue
        accepted = functools.partial(_accepted, spec, signature, platform)
        cases, checked = accepted(_plain(spec, shapes or op.benchmark_shapes(platform))), list[Case]()
        if not shapes and (exhaustive or not cases):
            checked = accepted(op.cases(spec, signature, platform))
        if not shapes:
            cases = (cases if exhaustive else _ends(cases or checked)) + accepted(_plain(spec, op.widest_shapes))
        if not (exhaustive or shapes or signature in headline or signature == signatures[0]):
            cases = cases[-1:]
        if effort == "quick" and not shapes:
            cases = _typical(spec, cases)
        for case in cases:
            configs = _configs(spec, signature, case, platform) if exhaustive else []
            yield from (Call(signature, case, config) for config in [None, *configs])
        yield from (Call(signature, case) for case in checked if exhaustive)


def label(spec: KernelSpec, call: Call) -> str:
    config = "" if call.config is None else f" config={json.dumps(dict(call.config))}"
    return f"{definition_of(spec).format_name(call.signature)} {call.case.label}{config}"


def _plain(spec: KernelSpec, shapes: Sequence[Params]) -> list[Case]:
    return list(map(Case, definition_of(spec).shapes_for(spec, shapes)))


def _accepted(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo, cases: list[Case]) -> list[Case]:
    return [case for case in cases if not case_misfits(spec, signature, case, platform)]


def _has_bf16_twin(spec: KernelSpec, signature: FormatSignature) -> bool:
    """Such a twin has the same tiles, and the same instructions but for their type."""
    twin = re.sub(r"\bfloat16\b", "bfloat16", signature.text)
    return twin != signature.text and any(other.text == twin for other in spec.format_signatures)


def _ends(cases: list[Case]) -> list[Case]:
    return [*cases[:1], *cases[1:][-1:]]


def _typical(spec: KernelSpec, cases: list[Case]) -> list[Case]:
    """The end of the range that the kernel is meant for."""
    if "latency" not in spec.tags:
        return cases[-1:]
    return _ends(cases) if "throughput" in spec.tags else cases[:1]


def _configs(spec: KernelSpec, signature: FormatSignature, case: Case, platform: PlatformInfo) -> list[Config]:
    if spec.launch_configs is None:
        return []
    shape = class_of(definition_of(spec), signature, case.params)
    return list(spec.launch_configs(signature, {**shape.options, **shape.largest}, platform))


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
