"""The check that selection asks for before it first hands out a kernel that has never run on this architecture."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tokenspeed_kernel.numerics.calling import definition_of, main_dtype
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
    if spec.solution == "torch" and main_dtype(decision.format_signature) == torch.float32 and _allows_tf32():
        return _PASSED  # The user has asked torch for less precision than the bound allows.
    if torch.compiler.is_compiling() or type(torch.empty(0)) is not torch.Tensor:  # the tensors would be fake
        return FirstUseVerdict(postponed=True)
    # Traits also hold the call's sizes, which the options of its shape class leave out.
    options = repr(sorted(_options(decision).items()))
    with _lock:
        return _once(spec, decision, ("options", options), lambda: _judge(spec, decision, device))


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _options(decision: Explanation) -> dict[str, Any]:
    return dict(decision.shape.options if decision.shape else decision.traits)


def _once(
    spec: KernelSpec, decision: Explanation, about: Hashable, find: Callable[[], FirstUseVerdict]
) -> FirstUseVerdict:
    known = _verdicts.setdefault(KernelRegistry.get(), {})
    key = spec.name, decision.platform.fingerprint, decision.format_signature, about
    if key not in known or known[key][0] is not spec:
        known[key] = spec, _PASSED  # for a kernel that calls its own op
        try:
            known[key] = spec, find()
        except BaseException:
            del known[key]
            raise
    return known[key][1]


def _judge(spec: KernelSpec, decision: Explanation, named: Device) -> FirstUseVerdict:
    device = real_device(decision.platform, named)
    if device is None:
        return _PASSED

    def check(case: Case) -> FirstUseVerdict:
        with apart_from_the_caller(device):
            return _verdict(check_kernel(spec, decision.format_signature, case, device=device))

    passed, unchecked = 0, []
    for case in cases_for(spec, decision):
        verdict = _once(spec, decision, repr(case.params), functools.partial(check, case))
        if verdict.wrong or verdict.unbuildable:
            return verdict
        passed += verdict == _PASSED
        unchecked += [verdict] if verdict.unchecked else []
        if passed and passed + len(unchecked) >= 2:
            break
    if passed:
        return _PASSED
    return unchecked[0] if unchecked else FirstUseVerdict(unchecked="its op's definition has no case that it accepts")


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


def cases_for(spec: KernelSpec, decision: Explanation) -> Iterator[Case]:
    """First the middle and the largest of the op's small standard shapes, with the request's options and head sizes.

    The op's other small cases follow, for a kernel that takes none of those or whose preprocessor refuses them.
    """
    op = definition_of(spec)
    alike = _small(spec, decision, _like_the_request(spec, decision))
    yield from (alike[index] for index in sorted({(len(alike) - 1) // 2, len(alike) - 1}) if alike)
    if len(alike) < 2 or spec.weight_preprocessor:
        yield from reversed(_small(spec, decision, op.cases(spec, decision.format_signature, decision.platform)))


def _small(spec: KernelSpec, decision: Explanation, cases: Iterable[Case]) -> list[Case]:
    """The plain calls that the kernel accepts, smallest first. If all are large, only the smallest."""
    op, signature, sized = definition_of(spec), decision.format_signature, []
    for case in cases:
        with contextlib.suppress(ValueError):  # a combination that the definition cannot make
            if not (case.run or case.layouts or case_misfits(spec, signature, case, decision.platform)):
                cost = op.cost(signature, case.params)
                sized.append((cost.bytes if cost else 0, case))
    sized.sort(key=lambda pair: pair[0])
    return [case for size, case in sized if size <= _MOST_BYTES] or [case for _, case in sized[:1]]


def _like_the_request(spec: KernelSpec, decision: Explanation) -> Iterator[Case]:
    op, options = definition_of(spec), _options(decision)
    for standard in op.in_variants(op.standard_shapes(decision.platform), op.variants_of(spec)):
        shape = {key: options.get(key, size) for key, size in standard.items()}
        with contextlib.suppress(ValueError, KeyError):
            yield Case(shape | op.keys_for(shape | options, decision.platform))
