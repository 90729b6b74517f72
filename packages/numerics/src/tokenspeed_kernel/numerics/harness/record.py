"""Putting what `verify` found into the user's record."""

from collections.abc import Sequence

from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection import Verification, is_installed_kernel, replace_verifications, verification


def record_kernel(spec: KernelSpec, platform: PlatformInfo, results: Sequence[CheckResult]) -> list[Verification]:
    """`results` are those of all its cases. Returns what was written.

    A signature has failed if the kernel was wrong, and passed if nothing went amiss. A full disk leaves it open.
    """
    if spec.solution == "reference" or not is_installed_kernel(spec):
        return []
    entries = []
    for signature in sorted(spec.format_signatures, key=str):
        own = [each for each in results if each.signature == signature and each.status is not Status.SKIPPED]
        if wrong := next((each for each in own if each.fault and each.fault.kind in ("wrong", "hung")), None):
            entries.append(verification(spec, platform, signature, "failed", reason=wrong.finding, cases=len(own)))
        elif own and all(each.status is Status.PASSED for each in own):
            entries.append(verification(spec, platform, signature, "passed", cases=len(own)))
    if [entry.outcome for entry in entries] == ["passed"] * len(spec.format_signatures):
        entries = [verification(spec, platform, None, "passed", cases=sum(entry.cases for entry in entries))]
    if not entries or not all(entries[0].versions.values()):
        return []
    replace_verifications(spec, platform, entries)
    return entries
