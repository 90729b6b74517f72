"""Which calls of a kernel are compiled. They come from its op's definition."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from tokenspeed_kernel.numerics.definition import Case, Params
from tokenspeed_kernel.numerics.harness.calling import Config, definition_of, main_dtype
from tokenspeed_kernel.numerics.harness.check import case_misfits
from tokenspeed_kernel.numerics.harness.classes import class_of
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

Effort = Literal["quick", "normal", "exhaustive"]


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
