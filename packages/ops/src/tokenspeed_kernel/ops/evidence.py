"""Declaring what the tests show of a built-in kernel. That it ran is for the record to say."""

from __future__ import annotations

import attrs

from tokenspeed_kernel.platform import TARGETS, CapabilityRequirement, builtin_platform
from tokenspeed_kernel.registry import DeclaredEvidence, Shown


def evidence(capability: CapabilityRequirement, *shown: Shown) -> DeclaredEvidence:
    """`shown` on each of the known architectures that the capability admits."""
    hardware = {name for name in capability.required_features if not name.startswith("lib:")}
    chips = attrs.evolve(capability, required_features=hardware)
    return {target: shown for target in TARGETS if chips.satisfied_by(builtin_platform(target))}


def portable_evidence(capability: CapabilityRequirement) -> DeclaredEvidence:
    """For a Triton kernel that the tests interpret and compile."""
    return evidence(capability, Shown.INTERPRETED, Shown.COMPILED)


def wrapper_evidence(capability: CapabilityRequirement) -> DeclaredEvidence:
    """For a call into a library, which the tests bind to its signature and run against a stand-in."""
    return evidence(capability, Shown.CALL_CHECKED)
