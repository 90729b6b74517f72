"""A kernel with no record here is checked before its first use, and selection falls back on another if it is wrong."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from tokenspeed_kernel.platform import PlatformInfo, detection, env_flag
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry, KernelSpec, misfits, provided
from tokenspeed_kernel.selection.decision import SelectedKernel
from tokenspeed_kernel.selection.errors import NoKernelFoundError
from tokenspeed_kernel.selection.explanation import Explanation
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.scope import without_tuning
from tokenspeed_kernel.selection.verification_record import find_failure, find_verification, is_installed_kernel

CHECK_ENV_VAR = "TOKENSPEED_KERNEL_FIRST_USE_CHECK"


@attrs.frozen
class FirstUseVerdict:
    """With no field set, the kernel may run."""

    wrong: str | None = None
    unbuildable: str | None = None
    unchecked: str | None = None
    """Why it could not be checked, if the user should know."""
    postponed: bool = False


@functools.cache
def _checker() -> Callable[[KernelSpec, Explanation, Any], FirstUseVerdict] | None:
    """It may be asked about a simulated platform. The same question comes many times, so it must remember."""
    return next((importlib.import_module(module).check_first_use for module in provided("CHECKERS")), None)


def _is_the_programs_own(spec: KernelSpec) -> bool:
    """Registered by hand and without evidence, as a stub or an experiment is. Its author is at the machine."""
    return not spec.evidence and not is_installed_kernel(spec)


def verdict_on(decision: Explanation, device: Any) -> FirstUseVerdict:
    """Of the decision's winner. One that an override names is the user's own word, and is not questioned."""
    spec, platform = decision.candidates[0].spec, decision.platform
    is_exempt = platform.is_cpu or spec.solution == "reference" or decision.decided_by == "override"
    if is_exempt or _is_the_programs_own(spec):
        return FirstUseVerdict()
    here = spec, platform, decision.format_signature
    if recorded := find_failure(*here) or find_verification(*here):
        return FirstUseVerdict(wrong=None if recorded.outcome == "passed" else recorded.reason or "it is in the record")
    if spec.has_run_on(platform) or not env_flag(CHECK_ENV_VAR, default=True):
        return FirstUseVerdict()
    try:
        with without_tuning():
            checker = _checker()
            return checker(spec, decision, device) if checker else _without_checker(platform)
    except Exception as error:
        return FirstUseVerdict(unchecked=f"the check failed with {type(error).__name__}: {error}")


@functools.cache
def _real_targets() -> frozenset[str]:
    """The architectures of this machine's GPUs. Any other is simulated."""
    count = PlatformInfo.detect().device_count if detection.gpu_available() else 0
    return frozenset(PlatformInfo.detect(index).target for index in range(count))


def _without_checker(platform: PlatformInfo) -> FirstUseVerdict:
    is_real = platform.target in _real_targets()
    return FirstUseVerdict(unchecked="tskernel-numerics is not installed" if is_real else None)


def objection(decision: Explanation, verdict: FirstUseVerdict, device: Any) -> str | None:
    """Why the winner must not run. One that cannot be checked runs only for want of a proven or a portable one."""
    spec, target = decision.candidates[0].spec, decision.platform.target
    if verdict.wrong:
        return f"it failed the check before its first use: {verdict.wrong}"
    if not verdict.unchecked:
        return None
    if MAY_HANG in spec.tags:
        return f"it could hang, has no record, and cannot be checked: {verdict.unchecked}"
    if any(_is_safer(other, found, than=spec) for other, found in _runners_up(decision, device)):
        return f"it has no record, and cannot be checked: {verdict.unchecked}"
    if _checker():
        message = f"{spec.name} has no record on {target}, and is used unchecked: {verdict.unchecked}"
        warn_once(message, key=("unchecked", spec.name, target))
    return None


def _runners_up(decision: Explanation, device: Any) -> Iterator[tuple[KernelSpec, FirstUseVerdict]]:
    """The other kernels, best first, each judged with its own launch. A reference is too slow to count."""
    for each in decision.candidates[1:]:
        if each.spec.solution != "reference" and not each.set_aside:
            alone = attrs.evolve(decision, candidates=(attrs.evolve(each, config=None),), selected=each.name)
            yield each.spec, verdict_on(alone, device)


def _is_portable(spec: KernelSpec) -> bool:
    """The same source serves every chip, so it has run even where this one has no record of anything."""
    return spec.solution == "torch" or "portability" in spec.tags


def _is_safer(spec: KernelSpec, verdict: FirstUseVerdict, *, than: KernelSpec) -> bool:
    """Whether it is proven, or else sound and portable where the unchecked kernel is not."""
    is_sound = not (verdict.wrong or verdict.unbuildable or MAY_HANG in spec.tags)
    return verdict == FirstUseVerdict() or (is_sound and _is_portable(spec) and not _is_portable(than))


def for_graph(decision: Explanation, device: Any) -> SelectedKernel:
    """What is captured in the place of a winner whose check has to wait: a graph would run it for good."""
    op, name = f"{decision.family}.{decision.mode}", decision.selected
    # The best one that has a record or passes its check now.
    spec = next((spec for spec, verdict in _runners_up(decision, device) if verdict == FirstUseVerdict()), None)
    if spec is None or (impl := KernelRegistry.get().get_impl(spec.name)) is None:
        raise NoKernelFoundError(
            f"No proven kernel for {op} ({decision.format_signature}) on {decision.platform.device_name}: {name} "
            "cannot be checked during graph capture. Make this call once before capturing, or name it in an override."
        )
    warn_once(f"{op} is captured with {spec.name}, as {name} is not checked yet. Make each call once before capturing.")
    return SelectedKernel(spec.name, impl, spec)


def withdraw(decision: Explanation, reason: str, *, every_call: bool = False, is_unchecked: bool = False) -> None:
    """Take the winner out of the running for this signature: for `every_call`, or else for calls with these traits.

    One that only `is_unchecked` stays in for a call that asks for another solution than this one did, such as its own.
    """
    spec, platform, signature = decision.candidates[0].spec, decision.platform, decision.format_signature
    if misfits(spec, platform=platform):  # Its library has failed, and has said so.
        return
    registry, traits = KernelRegistry.get(), decision.traits
    if is_unchecked:
        registry.withdraw(spec, platform, signature, reason, traits=traits, solution=decision.solution or "")
    else:
        registry.withdraw(spec, platform, signature, reason, traits=traits if traits and not every_call else None)
    warn_once(
        f"{spec.name} is withdrawn on {platform.device_name} for {signature}: {reason}. "
        f"`tskernel verify {spec.name} --record` checks it again, and ends with a summary for a bug report.",
        key=("withdrawn", spec.name, platform.target, signature),
    )
