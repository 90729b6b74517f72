"""The e4m3fnuz kernels: where they are chosen, and their logic in the interpreter."""

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.check import check_kernel
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import CapabilityRequirement, builtin_platform, builtin_platform_names
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

FNUZ = torch.float8_e4m3fnuz
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")


@pytest.fixture
def registry():
    load_builtin_kernels()
    return KernelRegistry.get()


@pytest.mark.parametrize("name", builtin_platform_names())
def test_only_gfx942_gets_the_fnuz_kernels(registry, name):
    kernel = select_kernel("gemm", "mm", formats.per_block(FNUZ), platform=builtin_platform(name))
    assert (kernel.spec.solution != "reference") == (name == "mi300x")


@interpreted
@pytest.mark.parametrize("name", ["scaled", "blockscale", "scaled_splitk", "blockscale_splitk"])
def test_products_match_the_reference(registry, name):
    spec = attrs.evolve(registry.get_by_name(f"triton_mm_fp8_{name}_fnuz"), capability=CapabilityRequirement())
    for signature in spec.format_signatures:
        result = check_kernel(spec, signature, Case({"M": 5, "N": 130, "K": 300}))
        assert result.status is Status.PASSED, result.reason


@interpreted
@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_a_tiny_negative_value_does_not_become_nan(registry, granularity):
    quantize = registry.get_impl("triton_quantize_fp8_with_scale_fnuz")
    options = {"granularity": granularity, "group_size": None, "scale_encoding": "float32", "dtype": FNUZ}
    values, scales = quantize(torch.tensor([[-1e-9, 300.0]]), **options)
    assert values.float().tolist() == [[0, 224]]
    assert scales.item() == pytest.approx(300 / 224)
