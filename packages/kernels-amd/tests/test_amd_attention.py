"""Attention on e4m3fnuz keys and values: where it is chosen, and its logic in the interpreter."""

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.check import check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.ops.attention.formats import signature
from tokenspeed_kernel.platform import (
    CapabilityRequirement,
    builtin_platform,
    builtin_platform_names,
    platform_for_device,
)
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

FNUZ = torch.float8_e4m3fnuz


@pytest.fixture
def registry():
    load_builtin_kernels()
    return KernelRegistry.get()


@pytest.mark.parametrize("name", builtin_platform_names())
def test_only_gfx942_gets_the_fnuz_kernels(registry, name):
    mode = "mha_decode_with_kvcache"
    kernel = select_kernel("attention", mode, signature(mode, torch.bfloat16, FNUZ), platform=builtin_platform(name))
    assert (kernel.spec.solution != "reference") == (name == "mi300x")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")
@pytest.mark.parametrize(
    ("name", "q_dtype"),
    [("mha_prefill", FNUZ), ("mha_decode_balanced", torch.bfloat16), ("mla_decode_balanced", FNUZ)],
)
def test_results_match_the_reference(registry, name, q_dtype):
    spec = attrs.evolve(registry.get_by_name(f"triton_{name}_fp8_fnuz"), capability=CapabilityRequirement())
    formats = signature(spec.mode, q_dtype, FNUZ)
    cases = get_definition("attention", spec.mode).cases(spec, formats, platform_for_device("cpu"))
    result = check_kernel(spec, formats, next(case for case in cases if case.name == "every option"))
    assert result.status is Status.PASSED, result.reason
