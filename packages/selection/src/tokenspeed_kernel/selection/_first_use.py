"""A kernel that has never run on this architecture is checked before its first use, and steps aside if it is wrong."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any, Protocol

import attrs

from tokenspeed_kernel.plugins import list_plugins
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits, provided
from tokenspeed_kernel.selection._explanation import Explanation
from tokenspeed_kernel.selection._log import warn_once
from tokenspeed_kernel.selection._measured import _is_capturing
from tokenspeed_kernel.selection._scope import without_tuning

CHECK_ENV_VAR = "TOKENSPEED_KERNEL_FIRST_USE_CHECK"


@attrs.frozen
class FirstUseVerdict:
    """With no field set, the kernel may run."""

    wrong: str | None = None
    unbuildable: str | None = None
    unchecked: str | None = None
    """Why it runs without having been checked, if the user should know."""
    postponed: bool = False


class FirstUseChecker(Protocol):
    def __call__(self, spec: KernelSpec, decision: Explanation, device: Any) -> FirstUseVerdict:
        """The platform may be a simulated one. The same question comes many times: remember what was checked."""


@functools.cache
def _checker() -> FirstUseChecker | None:
    for module in provided("CHECKERS"):
        checker: FirstUseChecker = importlib.import_module(module).check_first_use
        return checker
    return None


def _is_off() -> bool:
    return os.environ.get(CHECK_ENV_VAR, "").strip().lower() in ("0", "false", "no", "n", "off")


def _is_the_programs_own(spec: KernelSpec) -> bool:
    """Registered by hand and without evidence, as a stub or an experiment is. Its author is at the machine."""
    return not spec.evidence and not any(spec.name in plugin.kernel_names for plugin in list_plugins())


def verdict_on(decision: Explanation, device: Any) -> FirstUseVerdict:
    """Of the decision's winner. One that an override names is the user's own word, and is not questioned."""
    spec, platform = decision.candidates[0].spec, decision.platform
    is_exempt = platform.is_cpu or spec.solution == "reference" or decision.decided_by == "override"
    if is_exempt or spec.has_run_on(platform) or _is_off() or _is_the_programs_own(spec):
        return FirstUseVerdict()
    if _is_capturing():
        return FirstUseVerdict(postponed=True)
    try:
        with without_tuning():
            checker = _checker()
            verdict = checker(spec, decision, device) if checker else FirstUseVerdict()
    except Exception as error:
        verdict = FirstUseVerdict(unchecked=f"the check failed with {type(error).__name__}: {error}")
    if verdict.unchecked:
        message = f"{spec.name} has never run on {platform.target}, and is used unchecked: {verdict.unchecked}"
        warn_once(message, key=("unchecked", spec.name, platform.target))
    return verdict


def withdraw(decision: Explanation, reason: str, *, every_call: bool) -> None:
    """Take the winner out of the running for this signature: for `every_call`, or else for calls with these traits."""
    spec, platform, signature = decision.candidates[0].spec, decision.platform, decision.format_signature
    if misfits(spec, platform=platform):  # Its library has failed, and has said so.
        return
    KernelRegistry.get().withdraw(spec, platform, signature, reason, traits=None if every_call else decision.traits)
    warn_once(
        f"{spec.name} steps aside on {platform.device_name} for {signature}: {reason}. "
        f"To report it, send the summary of `tskernel verify {spec.name}`.",
        key=("withdrawn", spec.name, platform.target, signature),
    )
