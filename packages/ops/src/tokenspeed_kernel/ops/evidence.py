"""Declaring what has been shown of a built-in kernel."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from tokenspeed_kernel.platform import TARGETS, CapabilityRequirement, builtin_platform
from tokenspeed_kernel.registry import DeclaredEvidence, Shown

HOPPER = ("sm_90",)


def evidence(capability: CapabilityRequirement, *shown: Shown, ran_on: Collection[str] = ()) -> DeclaredEvidence:
    """`shown` on each of the known architectures that the capability admits, and a run on those among `ran_on`."""
    hardware = {name for name in capability.required_features if not name.startswith("lib:")}
    chips = attrs.evolve(capability, required_features=hardware)
    return {
        target: (*shown, Shown.RAN) if target in ran_on else shown
        for target in TARGETS
        if chips.satisfied_by(builtin_platform(target))
    }


def portable_evidence(capability: CapabilityRequirement) -> DeclaredEvidence:
    """For a Triton kernel that the tests interpret and compile, and that has passed `tskernel verify` on Hopper."""
    return evidence(capability, Shown.INTERPRETED, Shown.COMPILED, ran_on=HOPPER)


def wrapper_evidence(capability: CapabilityRequirement, ran_on: Collection[str] = ()) -> DeclaredEvidence:
    """For a call into a library, which the tests bind to its signature and run against a stand-in."""
    return evidence(capability, Shown.CALL_CHECKED, ran_on=ran_on)
