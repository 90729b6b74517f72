"""aiter's recorded signatures, and holding a wrapper to its op's definition."""

import json
from pathlib import Path

from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.platform import builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry

SIGNATURES = json.loads(Path(__file__).with_name("signatures.json").read_text())["signatures"]


def spec_of(name):
    return KernelRegistry.get().get_by_name(f"aiter_{name}")


def assert_passes(spec, signature, cases):
    for case in cases:
        result = check_kernel(spec, signature, case, device="cpu")
        assert result.status is Status.PASSED, f"{case.label}: {result.reason}"
    assert not library_failures()


def assert_meets_definition(name, least, adapted=lambda cases: cases):
    """Every case for a CPU that the kernel accepts, of which there are at least `least`."""
    spec, count = spec_of(name), 0
    for signature in spec.format_signatures:
        cases = get_definition(spec.family, spec.mode).cases(spec, signature, builtin_platform("cpu"))
        fitting = [case for case in adapted(cases) if not case_misfits(spec, signature, case)]
        assert_passes(spec, signature, fitting)
        count += len(fitting)
    assert count >= least


def assert_dense(*tensors):
    """For a kernel that takes bare pointers."""
    for tensor in tensors:
        assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def assert_rows(*tensors):
    """For a kernel that takes strides, as 32-bit integers, and loads 16 bytes at a time."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        assert inner == 1 and tensor.data_ptr() % 16 == 0
        assert all(stride < 2**31 and stride * tensor.itemsize % 16 == 0 for stride in outer)
