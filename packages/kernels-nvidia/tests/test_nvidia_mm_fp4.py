"""`mm` through FlashInfer's `mm_fp4`, as a stand-in has it."""

import sys

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry

from .expert_layers import assert_near, fp4_product


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
def test_the_ops_hazards(simulate, device, quant):
    double = simulate(100)
    spec, signature = KernelRegistry.get().get_by_name(f"flashinfer_mm_{quant}"), formats.microscaled(quant)
    cases = get_definition("gemm", "mm").hazards(spec, signature, builtin_platform("cpu"))
    cases = [case for case in cases if not case_misfits(spec, signature, case)]
    for case in cases:
        result = check_kernel(spec, signature, case, device=device)
        assert result.status is Status.PASSED, f"{case.label}: {result.reason}"
    assert len(double.calls) >= 3


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("arch", "M", "dtype"), [(100, 1, torch.bfloat16), (120, 130, torch.float16)])
def test_strided_operands_alpha_bias_and_out(simulate, device, quant, arch, M, dtype):
    double = simulate(arch)
    options = {"alpha": 0.25, "bias": torch.arange(64.0, device=device)}
    out = torch.zeros(M, 65, dtype=dtype, device=device)
    fp4_product(quant, device, M, out=out[:, 1:], **options)
    assert len(double.calls) == 1 and not out[:, 0].any()
    assert_near(out[:, 1:].clone(), fp4_product(quant, device, M, out_dtype=dtype, override="reference", **options))


def test_a_failure_moves_on_to_the_next_kernel_and_spares_the_experts(simulate, device):
    def mm_fp4(**_):
        raise RuntimeError("cuDNN is too old")

    simulate(100)
    sys.modules["flashinfer.gemm"].mm_fp4 = mm_fp4
    with pytest.warns(UserWarning, match="cuDNN is too old"):
        assert_near(fp4_product("mxfp4", device), fp4_product("mxfp4", device, override="reference"))
    assert set(library_failures()) == {"flashinfer_fp4"}
    assert tk.moe_plan("mxfp4")["apply_kernel_name"] == "flashinfer_trtllm_mxfp4_moe_apply"
