"""Cases for the launch configurations that the shipped defaults give a kernel."""

import contextlib

from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.calling import definition_of
from tokenspeed_kernel.numerics.harness.classes import call_of
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection import shipped_launches
from tokenspeed_kernel.signature import FormatSignature


def launch_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    """One for each configuration. It is valid only in its own shape class, so the sizes are a real model's."""
    cases = []
    for shape, config in shipped_launches(spec, signature, platform):
        with contextlib.suppress(ValueError):
            params = call_of(definition_of(spec), signature, shape.largest, shape.options, platform)
            name = " ".join(["launched with", *(f"{key}={value}" for key, value in config.items())])
            cases.append(Case(params, name=name, config=config))
    return cases
