"""Every registered kernel that can run here, on each of its signatures, against its op's definition."""

import warnings

import pytest
import torch

from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.verify import verdict
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits


def kernels_and_signatures():
    load_builtin_kernels()
    platform = platform_for_device("cuda:0" if torch.cuda.is_available() else "cpu")
    return [
        pytest.param(spec, signature, id=f"{spec.name}-{get_definition(spec.family, spec.mode).format_name(signature)}")
        for spec in sorted(KernelRegistry.get().list_kernels(), key=lambda spec: spec.name)
        if not misfits(spec, platform=platform)
        for signature in sorted(spec.format_signatures, key=str)
    ]


@pytest.mark.parametrize(("spec", "signature"), kernels_and_signatures())
def test_kernel_meets_its_definition(spec, signature, device, record_property):
    load_builtin_kernels()
    cases = get_definition(spec.family, spec.mode).cases(spec, signature, platform_for_device(device))
    results = [check_kernel(spec, signature, c, device=device) for c in cases if not case_misfits(spec, signature, c)]
    # A case that fits is skipped only while other workers hold the GPU's memory, so it gets a second try.
    results = [
        check_kernel(spec, signature, r.case, device=device) if r.status is Status.SKIPPED else r for r in results
    ]
    for result in results:
        if result.status is Status.SKIPPED:
            warnings.warn(f"{spec.name} {result.case.label} was skipped: {result.reason}", stacklevel=1)

    record_property("largest_error_share", max((result.error_share or 0.0 for result in results), default=0.0))
    assert not (problems := verdict(results)), "\n".join(problems)
