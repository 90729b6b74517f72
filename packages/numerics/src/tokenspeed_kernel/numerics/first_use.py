"""The check that selection asks for before it first hands out a kernel that has never run on this architecture."""

import functools
import re
import threading
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import torch

from tokenspeed_kernel.numerics.calling import definition_of, main_dtype
from tokenspeed_kernel.numerics.check import check_kernel
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.inputs import Device
from tokenspeed_kernel.numerics.isolation import apart_from_the_caller, real_device, unrecorded
from tokenspeed_kernel.numerics.results import CheckResult, Status
from tokenspeed_kernel.numerics.small_cases import cases_for, kind_of
from tokenspeed_kernel.ops.build_errors import describe_build_error, is_build_error
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import Explanation, FirstUseVerdict

# Libraries that allocate for themselves do not raise torch's own error.
_NO_MEMORY = re.compile(r"out ?of ?memory|ALLOC_FAILED|MemoryError", re.IGNORECASE)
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
    kind = repr([sorted(part.items()) for part in kind_of(decision)])
    with _lock:
        return _once(spec, decision, kind, lambda: _judge(spec, decision, device))


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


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
        with apart_from_the_caller(device), unrecorded():
            return _verdict(check_kernel(spec, decision.format_signature, case, device=device))

    verdicts = []
    for case in cases_for(spec, decision):
        verdicts.append(verdict := _once(spec, decision, repr(case.params), functools.partial(check, case)))
        if verdict.wrong:
            return verdict
        if len(verdicts) >= 2 and not all(each.unchecked for each in verdicts):
            break
    # A launch that fails to build may be one that the real call does not make.
    if _PASSED in verdicts:
        return _PASSED
    no_case = FirstUseVerdict(unchecked="its op's definition has no case that it accepts")
    return min(verdicts, key=lambda each: not each.unbuildable, default=no_case)


def _verdict(result: CheckResult) -> FirstUseVerdict:
    error, where = result.exception, result.case.label[:100]
    if result.status is Status.PASSED:
        return _PASSED
    if result.status is Status.FAILED:
        return FirstUseVerdict(wrong=f"at {where}, {result.reason}")
    if error is None or result.status is Status.SKIPPED or not result.ran or _NO_MEMORY.search(result.reason):
        return FirstUseVerdict(unchecked=result.reason.partition("\n")[0])
    if is_build_error(error):
        return FirstUseVerdict(unbuildable=describe_build_error(error))
    return FirstUseVerdict(wrong=f"at {where}, it raised {describe_build_error(error)}")
