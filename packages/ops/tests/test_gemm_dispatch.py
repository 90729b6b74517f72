"""What `mm` hands to a kernel depends on what that kernel declares, never on its name."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import kernel_objective, kernel_override, select_kernel

FP8 = torch.float8_e4m3fn
A, B = torch.randn(5, 256), torch.randn(24, 256)


@pytest.fixture
def plugin():
    """Registers a top-priority kernel that returns zeros, and gives the list of its calls."""

    def register(signature, **declared):
        calls = []

        @register_kernel(
            "gemm", "mm", name="spy", solution="spy", signatures=[signature], priority=Priority.PLUGIN, **declared
        )
        def spy(A, B, A_scales, B_scales, out_dtype, **keywords):
            calls.append({"A": A, "B": B, "A_scales": A_scales, "B_scales": B_scales, **keywords})
            return torch.zeros(5, 24, dtype=out_dtype)

        return calls

    yield register
    KernelRegistry.reset()


@pytest.fixture
def simulate():
    yield lambda name: Platform.override(builtin_platform(name))
    Platform.reset()


def test_the_op_does_what_a_kernel_does_not_declare(plugin):
    calls, bias, out = plugin(formats.dense(torch.float32)), torch.randn(24), torch.empty(5, 24)
    assert tk.mm(A, B, bias=bias, out=out, enable_pdl=True) is out
    assert torch.equal(out, bias.expand(5, 24))
    assert calls[0].keys() == {"A", "B", "A_scales", "B_scales", "alpha", "block_size"}


def test_declared_keywords_reach_the_kernel(plugin):
    calls = plugin(formats.dense(torch.float32), features={"bias", "out", "pdl"})
    bias, out = torch.randn(24), torch.empty(5, 24)
    tk.mm(A, B, bias=bias, out=out, enable_pdl=True, alpha=2)
    assert calls[0]["bias"] is bias and calls[0]["out"] is out and calls[0]["enable_pdl"]
    assert calls[0]["alpha"].tolist() == [2.0]
    assert not out.any()  # the bias was the kernel's to add


def test_operands_lie_as_the_kernel_declares(plugin):
    calls = plugin(formats.dense(torch.float32), traits={"a_layout": {"KM"}, "b_layout": {"KN"}})
    tk.mm(A, B)
    tk.mm(A, B.T, b_layout="KN")
    assert all(torch.equal(call["A"], A.T) and torch.equal(call["B"], B.T) for call in calls)


@pytest.mark.parametrize(("features", "strides"), [(None, (2, 1)), ({"column_major_scales"}, (1, 8))])
def test_any_kernel_gets_online_quantization_in_its_scale_layout(plugin, features, strides):
    calls, (weight, scales) = plugin(formats.per_block(FP8), features=features), per_block_quant_fp8(B)
    tk.mm(A, weight, B_scales=scales, block_size=(128, 128))
    assert calls[0]["A"].dtype == FP8 and calls[0]["block_size"] == [128, 128]
    assert calls[0]["A_scales"].stride() == strides
    assert torch.equal(calls[0]["A_scales"], tk.quantize_fp8_with_scale(A, "token_group", 128)[1])


def test_a_repeated_call_follows_registrations_and_overrides(plugin, monkeypatch):
    assert tk.mm(A, B).any()
    plugin(formats.dense(torch.float32))
    assert not tk.mm(A, B).any()
    with kernel_override("gemm", "mm", "reference"):
        assert tk.mm(A, B).any()
    assert not tk.mm(A, B).any()
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM", "torch_mm")
    assert tk.mm(A, B).any()
    monkeypatch.delenv("TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM")
    KernelRegistry.reset()
    assert tk.mm(A, B).any()


def test_a_plain_cpu_runs_the_references(simulate):
    simulate("cpu")
    load_builtin_kernels()
    assert select_kernel("gemm", "mm", formats.dense(torch.float32)).spec.solution == "reference"
    weight, scales = per_block_quant_fp8(B)
    error = tk.mm(A, weight, B_scales=scales, block_size=[128, 128]) - A @ B.T
    assert error.norm() < 0.05 * (A @ B.T).norm()


def test_a_plain_cpu_keeps_float32_under_autocast(simulate):
    simulate("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        result = tk.mm(A, torch.nn.Parameter(B))
    assert not result.requires_grad
    torch.testing.assert_close(result, A @ B.T, atol=1e-4, rtol=1e-4)


def test_a_plain_cpu_honours_the_determinism_objective(simulate):
    simulate("cpu")
    x, weight = torch.randn(64, 1001), torch.randn(77, 1001)
    with kernel_objective("determinism"):
        assert torch.equal(tk.mm(x, weight), torch.cat([tk.mm(row[None], weight) for row in x]))
