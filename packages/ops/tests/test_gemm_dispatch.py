"""What `mm` hands to a kernel depends on what that kernel declares, never on its name."""

import math

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8
from tokenspeed_kernel.ops.gemm.mm import MM
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.profiling import read_shapes, shape_capture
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


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("op", [tk.mm, tk.bmm])
def test_solution_narrows_the_choice_and_an_override_wins(op, compiled, tmp_path):
    operands = (A, B) if op is tk.mm else (A[None], B[None])

    def ran(**choice):
        torch.compiler.reset()
        call = torch.compile(op, fullgraph=True, backend="aot_eager") if compiled else op
        with shape_capture(tmp_path / "shapes.json"):
            call(*operands, **choice)
        (recorded,) = read_shapes(tmp_path / "shapes.json")
        return KernelRegistry.get().get_by_name(recorded.kernel_name).solution

    load_builtin_kernels()
    for name, priority in ("first", Priority.PLUGIN + 1), ("second", Priority.PLUGIN):
        register_kernel("gemm", op.__name__, solution=name, signatures=formats.dense(A.dtype), priority=priority)(
            lambda A, B, *_, **options: A @ B.mT
        )
    try:
        assert [ran(solution=name) for name in (None, "second", "reference")] == ["first", "second", "reference"]
        assert ran(solution="second", override="reference") == "reference"
        with pytest.raises(tk.NoKernelFoundError, match="third"):
            ran(solution="third")
    finally:
        KernelRegistry.reset()


@pytest.mark.parametrize("leading", [(), (2,)])
@pytest.mark.parametrize("form", ["dense", "out", "online", "tensor", "channel", "spread", "block", "mxfp4"])
def test_each_m_of_a_shape_class_gets_its_own_result_and_record(form, leading, tmp_path):
    """The second M resizes the plan of the first. At 24 it equals N, so B and the bias start as A does."""
    weight, bias, one = B.to(FP8), torch.randn(24), torch.ones(1)
    for rows in 22, 18, 24, 30:
        x = torch.randn(*leading, rows // math.prod(leading), 256)
        a, b, keywords = x.to(FP8), weight.T, {"A_scales": one, "B_scales": one}
        if form in ("dense", "out"):
            a, b, keywords = x, B, {"out": torch.empty(*x.shape[:-1], 32)[..., :24] if form == "out" else None}
        elif form == "online":
            a, keywords["A_scales"] = x, None
        elif form == "channel":
            keywords["A_scales"] = torch.ones(*x.shape[:-1], 1)
        elif form == "spread":
            keywords["B_scales"] = torch.ones(24)
        elif form == "block":
            b, keywords = weight, {"A_scales": torch.ones(2, rows).T, "B_scales": torch.ones(1, 2)}
            keywords["block_size"] = [128, 128]
        elif form == "mxfp4":
            (a, a_scales), (b, b_scales) = (tk.quantize_mxfp4(each, solution="reference") for each in (x, B))
            keywords = {"A_scales": a_scales, "B_scales": b_scales}
        with shape_capture(tmp_path / "shapes.json"):
            result = tk.mm(a, b, bias=bias, solution="reference", **keywords)
        exact = x @ B.T + bias
        assert result.shape == exact.shape and (result - exact).norm() < 0.2 * exact.norm()
        assert [call.shape_params["M"] for call in read_shapes(tmp_path / "shapes.json") if call.mode == "mm"] == [rows]


def test_a_new_m_is_not_checked_again_but_a_wrong_one_is(monkeypatch):
    def call(M, scales, out):
        operands = torch.ones(M, 256).to(FP8), B.to(FP8).T
        keywords = {"A_scales": torch.ones(scales), "B_scales": torch.ones(24), "out": torch.empty(out, 24)}
        return tk.mm(*operands, solution="reference", **keywords)

    call(40, 40, 40)
    with pytest.raises(ValueError, match="A_scales must have shape"):
        call(41, 40, 41)
    with pytest.raises(ValueError, match="out must have shape"):
        call(41, 41, 40)
    monkeypatch.setitem(MM.hooks, "check", None)
    assert call(42, 42, 42).shape == (42, 24)


def test_flat_scales_that_start_as_a_does_vouch_for_no_other_shape():
    keywords = {"B_scales": torch.ones(1, 1), "block_size": [128, 128], "solution": "reference"}
    weight = B[:, :128].to(FP8)
    tk.mm(torch.ones(8, 1, 128).to(FP8), weight, A_scales=torch.ones(8, 1), **keywords)
    with pytest.raises(ValueError, match="A_scales must have shape"):
        tk.mm(torch.ones(4, 2, 128).to(FP8), weight, A_scales=torch.ones(4, 2), **keywords)


def test_a_new_m_finds_an_overlap_that_the_first_had_not():
    memory, weight, copied = torch.randn(110, 24), torch.randn(24, 24), []

    @register_kernel("gemm", "mm", solution="spy", signatures=formats.dense(torch.float32), features={"out"})
    def spy(A, *_, out, **options):
        copied.append(A.data_ptr() != memory.data_ptr())
        return out

    try:
        for M in 40, 60:
            tk.mm(memory[:M], weight, out=memory[50 : 50 + M], solution="spy")
    finally:
        KernelRegistry.reset()
    assert copied == [False, True]
