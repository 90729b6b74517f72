"""The check that selection asks for before it first hands out a kernel that has never run on this architecture."""

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tokenspeed_kernel.numerics.calling import definition_of
from tokenspeed_kernel.numerics.check import case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.inputs import Device
from tokenspeed_kernel.numerics.isolation import apart_from_the_caller, real_device
from tokenspeed_kernel.numerics.results import CheckResult, Status
from tokenspeed_kernel.ops.build_errors import describe_build_error, is_build_error
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import Explanation, FirstUseVerdict

# The reference works in float64, and an engine may have little memory to spare.
_MOST_BYTES = 16 << 20
_PASSED = FirstUseVerdict()

# One check at a time: a second thread waits for the verdict rather than run the kernel unchecked.
_lock = threading.RLock()
_verdicts: WeakKeyDictionary[KernelRegistry, dict[Hashable, tuple[KernelSpec, FirstUseVerdict]]] = WeakKeyDictionary()


def check_first_use(spec: KernelSpec, decision: Explanation, device: Device) -> FirstUseVerdict:
    op = definition_of(spec)
    if op.generator is None or op.tolerance is None:
        return _PASSED  # A plugin's own op may have no definition to hold it to.
    if torch.compiler.is_compiling() or type(torch.empty(0)) is not torch.Tensor:  # the tensors would be fake
        return FirstUseVerdict(postponed=True)
    # Traits also hold the call's sizes, which the options of its shape class leave out.
    kind = repr(sorted((decision.shape.options if decision.shape else decision.traits).items()))
    key = spec.name, decision.platform.fingerprint, decision.format_signature
    with _lock:
        known = _verdicts.setdefault(KernelRegistry.get(), {})
        if known.get((*key, kind), (None,))[0] is not spec:
            known[*key, kind] = spec, _PASSED  # for a kernel that calls its own op
            try:
                known[*key, kind] = spec, _judge(spec, decision, device, known, key)
            except BaseException:
                del known[*key, kind]
                raise
        return known[*key, kind][1]


def _judge(
    spec: KernelSpec, decision: Explanation, named: Device, known: dict[Hashable, Any], key: tuple[Any, ...]
) -> FirstUseVerdict:
    device = real_device(decision.platform, named)
    if device is None:
        return _PASSED
    verdicts = []
    for case in cases_for(spec, decision):
        case_key = *key, repr(case.params)
        if known.get(case_key, (None,))[0] is not spec:
            with apart_from_the_caller(device):
                known[case_key] = spec, _verdict(check_kernel(spec, decision.format_signature, case, device=device))
        verdicts.append(verdict := known[case_key][1])
        if verdict.wrong or verdict.unbuildable:
            return verdicts[-1]
    if not verdicts:
        return FirstUseVerdict(unchecked="its op's definition has no small case that it accepts")
    return _PASSED if _PASSED in verdicts else verdicts[0]


def _verdict(result: CheckResult) -> FirstUseVerdict:
    error, where = result.exception, result.case.label[:100]
    if result.status is Status.PASSED:
        return _PASSED
    if result.status is Status.FAILED:
        return FirstUseVerdict(wrong=f"at {where}, {result.reason}")
    if error is None or result.status is Status.SKIPPED or not result.ran or isinstance(error, torch.OutOfMemoryError):
        return FirstUseVerdict(unchecked=result.reason.partition("\n")[0])
    if is_build_error(error):
        return FirstUseVerdict(unbuildable=describe_build_error(error))
    return FirstUseVerdict(wrong=f"at {where}, it raised {describe_build_error(error)}")


def cases_for(spec: KernelSpec, decision: Explanation) -> list[Case]:
    """The middle and the largest of the op's small standard shapes, with the options and head sizes of the request."""
    op, signature, platform = definition_of(spec), decision.format_signature, decision.platform

    def small(cases: Iterable[Case]) -> list[Case]:
        sizes = []
        for case in cases:
            with contextlib.suppress(ValueError):  # a combination that the definition cannot make
                if not (case.run or case.layouts or case_misfits(spec, signature, case, platform)):
                    cost = op.cost(signature, case.params)
                    sizes.append((cost.bytes if cost else 0, case))
        ordered = sorted(sizes, key=lambda pair: pair[0])
        return [case for size, case in ordered if size <= _MOST_BYTES] or [case for _, case in ordered[:1]]

    cases = small(_like_the_request(spec, decision)) or small(op.cases(spec, signature, platform))
    return [cases[index] for index in sorted({(len(cases) - 1) // 2, len(cases) - 1})] if cases else []


def _like_the_request(spec: KernelSpec, decision: Explanation) -> Iterator[Case]:
    op = definition_of(spec)
    options = dict(decision.shape.options if decision.shape else decision.traits)
    for standard in op.in_variants(op.standard_shapes(decision.platform), op.variants_of(spec)):
        shape = {key: options.get(key, size) for key, size in standard.items()}
        with contextlib.suppress(ValueError, KeyError):
            yield Case(shape | op.keys_for(shape | options, decision.platform))
