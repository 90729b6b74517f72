"""The kernels that convert their result to e4m3fnuz, in the interpreter."""

import attrs
import pytest
import torch

from tokenspeed_kernel.numerics.check import case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.verify import verdict
from tokenspeed_kernel.platform import CapabilityRequirement, builtin_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits

MODES = ["rmsnorm_quantize_fp8", "act_and_mul_quantize_fp8", "rope_mla", "rope_fp8", "store_kv_cache_fp8"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")
@pytest.mark.parametrize("mode", MODES)
def test_kernel_is_for_gfx942_alone_and_meets_its_definition(mode):
    load_builtin_kernels()
    spec = KernelRegistry.get().get_by_name(f"triton_{mode}_fnuz")
    assert not misfits(spec, platform=builtin_platform("mi300x"))
    assert misfits(spec, platform=builtin_platform("mi355x"))

    spec = attrs.evolve(spec, capability=CapabilityRequirement())
    signature = next(s for s in spec.format_signatures if s.roles[0][1].storage_dtype == torch.bfloat16)
    cases = get_definition(spec.family, spec.mode).cases(spec, signature, platform_for_device("cpu"))
    results = [check_kernel(spec, signature, case) for case in cases if not case_misfits(spec, signature, case)]
    assert len(results) > 3
    assert not verdict(results)
