"""The check that selection asks for before it first hands out a kernel that has no record here."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tokenspeed_kernel.numerics.check import case_misfits, check_kernel, launch_cases
from tokenspeed_kernel.numerics.definition import Case, Params
from tokenspeed_kernel.numerics.harness.calling import definition_of, main_dtype
from tokenspeed_kernel.numerics.harness.isolation import apart_from_the_caller, real_device, unrecorded
from tokenspeed_kernel.numerics.harness.remote import Checker
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.inputs import Device
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry, KernelSpec
from tokenspeed_kernel.selection import Explanation, is_capturing
from tokenspeed_kernel.selection.first_use import FirstUseVerdict
from tokenspeed_kernel.selection.verification_record import (
    find_verification,
    is_installed_kernel,
    keep_verification,
    turn_to_check,
    verification,
)
from tokenspeed_kernel.signature import FormatSignature

_PASSED = FirstUseVerdict()
_POSTPONED = FirstUseVerdict(postponed=True)

# One check at a time: a second thread waits for the verdict rather than run the kernel unchecked.
_lock = threading.RLock()
_verdicts: WeakKeyDictionary[KernelRegistry, dict[Hashable, tuple[KernelSpec, FirstUseVerdict]]] = WeakKeyDictionary()
# The reference works in float64, and an engine may have little memory to spare.
_MOST_BYTES = 16 << 20


def check_first_use(spec: KernelSpec, decision: Explanation, device: Device) -> FirstUseVerdict:
    op, config = definition_of(spec), decision.candidates[0].config
    if op.generator is None or op.tolerance is None:
        return _PASSED  # A plugin's own op may have no definition to hold it to.
    is_torch_fp32 = spec.solution == "torch" and main_dtype(decision.format_signature) == torch.float32
    if is_torch_fp32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _PASSED  # The user has asked torch for less precision than the bound allows.
    if torch.compiler.is_compiling():
        return _POSTPONED

    def judge() -> FirstUseVerdict:
        if _is_busy() and not is_installed_kernel(spec):
            return _POSTPONED
        verdict = _judge(spec, decision, device)
        # What no child could check, an eager call still can.
        return _POSTPONED if verdict.unchecked and _is_busy() and MAY_HANG not in spec.tags else verdict

    # An eager call's check holds for the same call in a graph.
    parts = (*kind_of(decision), config or {})
    kind = repr([sorted(item for item in part.items() if item[0] != "graph_capture") for part in parts])
    with _lock:
        return _once(spec, decision.platform, decision.format_signature, kind, judge)


def _is_busy() -> bool:
    """This process can check nothing while it captures a graph, or while its tensors are fake."""
    return is_capturing() or type(torch.empty(0, device="cpu")) is not torch.Tensor


def _once(
    spec: KernelSpec,
    platform: PlatformInfo,
    signature: FormatSignature,
    about: str,
    find: Callable[[], FirstUseVerdict],
) -> FirstUseVerdict:
    known = _verdicts.setdefault(KernelRegistry.get(), {})
    key: tuple[Hashable, ...] = spec.name, platform.fingerprint, signature, about
    if (key not in known or known[key][0] is not spec) and _is_busy():
        key += ("busy",)  # so that it does not stand in the way of an eager check
    if key not in known or known[key][0] is not spec:
        known[key] = spec, _PASSED  # for a kernel that calls its own op
        try:
            known[key] = spec, find()
        except BaseException:
            del known[key]
            raise
    return known[key][1]


def _judge(spec: KernelSpec, decision: Explanation, named: Device) -> FirstUseVerdict:
    platform, signature = decision.platform, decision.format_signature
    if (device := real_device(platform, named)) is None:
        return _PASSED
    verdicts = []
    with proving(spec, platform, signature, device) as prove:
        for case in cases_for(spec, decision):
            verdicts.append(verdict := prove(case))
            if verdict.wrong:
                return verdict
            if len(verdicts) >= 2 and not all(each.unchecked for each in verdicts):
                break
        # A launch that fails to build may be one that the real call does not make.
        if _PASSED not in verdicts:
            no_case = FirstUseVerdict(unchecked="its op's definition has no case that it accepts")
            return min(verdicts, key=lambda each: not each.unbuildable, default=no_case)
        config = decision.candidates[0].config
        shipped = [case for case in launch_cases(spec, signature, platform) if case.config == config] if config else []
        return prove(shipped[0]) if shipped else _PASSED


@contextlib.contextmanager
def proving(
    spec: KernelSpec, platform: PlatformInfo, signature: FormatSignature, device: torch.device
) -> Iterator[Callable[[Case], FirstUseVerdict]]:
    """Gives a function that checks a plain case, unless this process or the record knows its outcome."""
    checker, is_installed = Checker(device), is_installed_kernel(spec)

    def check(case: Case) -> CheckResult:
        if is_installed and (MAY_HANG in spec.tags or _is_busy()):
            return checker.check(spec, signature, case)
        with apart_from_the_caller(device), unrecorded():
            return check_kernel(spec, signature, case, device=device)

    def look_up(call: str) -> FirstUseVerdict | None:
        if (found := find_verification(spec, platform, signature, call)) is None:
            return None
        reason = found.reason or "it is in the record"
        known = {"failed": FirstUseVerdict(wrong=reason), "unbuildable": FirstUseVerdict(unbuildable=reason)}
        return known.get(found.outcome, _PASSED)

    def find(case: Case, call: str) -> FirstUseVerdict:
        if not is_installed:
            return _verdict(check(case))
        if verdict := look_up(call):
            return verdict
        take_turn()
        if verdict := look_up(call):
            return verdict
        verdict = _verdict(result := check(case))
        if verdict == _PASSED:
            keep_verification(verification(spec, platform, signature, "passed", call=call))
        elif result.fault and result.fault.kind != "raised":
            reason = verdict.wrong or verdict.unbuildable
            entry = verification(
                spec, platform, signature, "failed" if verdict.wrong else "unbuildable", call=call, reason=reason
            )
            keep_verification(entry)
        return verdict

    def prove(case: Case) -> FirstUseVerdict:
        call = json.dumps([case.params, case.config] if case.config else case.params, sort_keys=True, default=str)
        return _once(spec, platform, signature, call, functools.partial(find, case, call))

    with _lock, contextlib.ExitStack() as stack:
        # The turn is kept to the end, or the ranks would take a case each and start a child each.
        take_turn = functools.cache(lambda: stack.enter_context(turn_to_check(spec)))
        try:
            yield prove
        finally:
            checker.child.stop()


def _verdict(result: CheckResult) -> FirstUseVerdict:
    if result.status is Status.PASSED:
        return _PASSED
    if result.fault is None:
        return FirstUseVerdict(unchecked=result.reason.partition("\n")[0])
    if result.fault.kind == "unbuildable":
        return FirstUseVerdict(unbuildable=result.fault.reason)
    return FirstUseVerdict(wrong=result.finding)


def kind_of(decision: Explanation) -> tuple[dict[str, int], dict[str, Any]]:
    """A request's fixed sizes and its options. Its traits also hold sizes that change from batch to batch."""
    shape = decision.shape
    return (dict(shape.sizes), dict(shape.options)) if shape else ({}, dict(decision.traits))


def cases_for(spec: KernelSpec, decision: Explanation) -> Iterator[Case]:
    """First two of the op's standard shapes, with the request's options and as many of its sizes as keep them small.

    The op's other small cases follow, for a kernel that takes none of those or whose preprocessor refuses them.
    """
    op, platform = definition_of(spec), decision.platform
    shapes = op.shapes_for(spec, op.standard_shapes(platform))
    alike = _by_size(spec, decision, filter(None, (_like_the_request(spec, decision, shape) for shape in shapes)))
    # The smallest is often a single token, on which few faults show. So the next is taken whatever it costs.
    others = alike[:1] + alike[2:]
    chosen = alike[1:2] + ([pair for pair in others if pair[0] <= _MOST_BYTES][-1:] or others[:1])
    yield from (case for _, case in chosen)
    if len(chosen) < 2 or spec.weight_preprocessor:
        rest = _by_size(spec, decision, op.cases(spec, decision.format_signature, platform))
        yield from (case for _, case in [pair for pair in reversed(rest) if pair[0] <= _MOST_BYTES] or rest[:1])


def _size(spec: KernelSpec, decision: Explanation, case: Case) -> int | None:
    """The bytes of a plain call that the kernel accepts. None for any other, or one that the definition cannot make."""
    with contextlib.suppress(ValueError):
        if not (case.run or case.layouts or case_misfits(spec, decision.format_signature, case, decision.platform)):
            cost = definition_of(spec).cost(decision.format_signature, case.params)
            return cost.bytes if cost else 0
    return None


def _by_size(spec: KernelSpec, decision: Explanation, cases: Iterable[Case]) -> list[tuple[int, Case]]:
    distinct = {repr(case.params): case for case in cases if not (case.run or case.layouts)}.values()
    sized = [(size, case) for case in distinct if (size := _size(spec, decision, case)) is not None]
    return sorted(sized, key=lambda pair: pair[0])


def _like_the_request(spec: KernelSpec, decision: Explanation, standard: Params) -> Case | None:
    op, (sizes, options) = definition_of(spec), kind_of(decision)
    sizes = {name: min(size, op.small_sizes.get(name, size)) for name, size in sizes.items()}

    def case_of(shape: Params) -> tuple[int | None, Case]:
        try:
            case = Case({**shape, **op.keys_for({**options, **shape}, decision.platform)})
        except (ValueError, KeyError):
            return None, Case(shape)
        return _size(spec, decision, case), case

    shape = {key: options.get(key, size) for key, size in standard.items()}
    first_size, case = case_of(shape)
    found, room = None if first_size is None else case, 2 * max(first_size or 0, _MOST_BYTES)
    for more in [sizes, *({name: size} for name, size in sizes.items())]:
        size, case = case_of(shape | more)
        if size is not None and size <= room:
            shape, found = shape | more, case
    return found
