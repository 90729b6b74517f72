"""Our calls and prepared weights against the real FlashInfer's signatures and PyTorch helpers. Nothing is built."""

import ast
import inspect
import sys
from pathlib import Path

import pytest
import torch

from .expert_layers import DEEPEP, GPT_OSS, WRAPPERS, batch, fp4_product, layer, prepared, run
from .flashinfer_double import decode

U8 = torch.uint8
SIZES = {"hidden": 512, "inner": 256}  # These need no padding, which FlashInfer has no helper for.


def source(installed, path):
    return Path(installed.__file__).parent / path


def definition(installed, pattern, name):
    """A function's syntax tree, from whichever of the files holds it in this release."""
    modules = (ast.parse(path.read_text()) for path in source(installed, "").glob(pattern))
    (function,) = (node for module in modules for node in module.body if getattr(node, "name", "") == name)
    return function


def masked_gemm_signature(installed):
    """Read from the source, as importing it takes the CuTe DSL. The names that it pops stand in for its **kwargs."""
    function = definition(installed, "gemm/kernels/grouped_gemm_masked_*.py", "grouped_gemm_nt_masked")
    given, calls = function.args, (node for node in ast.walk(function) if isinstance(node, ast.Call))
    required = [argument.arg for argument in given.args] if not given.defaults else None
    optional = [call.args[0].value for call in calls if ast.unparse(call.func) == "kwargs.pop"]
    for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        (required if default is None else optional).append(argument.arg)
    defaults = dict.fromkeys(required, inspect.Parameter.empty) | dict.fromkeys(optional)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature([inspect.Parameter(name, kind, default=default) for name, default in defaults.items()])


def test_every_call_binds_to_flashinfers_own_signature(installed, simulate, device):
    calls = []
    for wrapper, arch in WRAPPERS.items():
        double = simulate(arch)
        for settings in {}, GPT_OSS:
            w = layer(wrapper, device, **settings)
            run(wrapper, w, *batch(w))
        calls += double.calls
    double = simulate(100)
    for quant in "nvfp4", "mxfp4":
        fp4_product(quant, device)
    calls += double.calls

    real = {"flashinfer": installed, "flashinfer.gemm": installed.gemm, "flashinfer.fused_moe": installed.fused_moe}
    signatures = {"grouped_gemm_nt_masked": masked_gemm_signature(installed)}
    assert "grouped_gemm_nt_masked as grouped_gemm_nt_masked" in source(installed, "gemm/__init__.py").read_text()
    for path, module in double.modules().items():
        for name in {name for name, member in vars(module).items() if callable(member)} - set(signatures):
            signatures[name] = inspect.signature(getattr(real[path], name))
    assert {name for name, _ in calls} == set(signatures)
    for name, keywords in calls:
        signatures[name].bind(**keywords)


def test_the_defaults_that_the_wrappers_rely_on(installed):
    moe, enums = installed.fused_moe, installed.tllm_enums

    def defaults(function, *names):
        return [inspect.signature(function).parameters[name].default for name in names]

    swiglu, blocked = enums.ActivationType.Swiglu, enums.WeightLayout.BlockMajorK
    assert defaults(moe.cutlass_fused_moe, "activation_type", "tp_rank", "enable_alltoall") == [swiglu, 0, False]
    assert defaults(moe.trtllm_bf16_routed_moe, "activation_type", "weight_layout") == [swiglu, blocked]
    assert defaults(moe.trtllm_bf16_routed_moe, "use_shuffled_weight") == [True]
    assert defaults(moe.trtllm_fp4_block_scale_routed_moe, "activation_type") == [swiglu]
    assert defaults(installed.fp4_quantize, "sf_vec_size", "is_global_scale_inversed") == [16, False]
    assert defaults(installed.mm_fp4, "use_8x4_sf_layout") == [False]
    assert enums.RoutingMethodType.Renormalize == 1


@pytest.mark.parametrize("arch", [90, 100, 103, 110, 120, 121])
@pytest.mark.parametrize(("quant", "backend"), [("nvfp4", "cutlass"), ("mxfp4", "cudnn")])
def test_mm_fp4_is_called_on_the_chips_that_flashinfer_lists(installed, simulate, device, quant, backend, arch):
    double = simulate(arch)
    fp4_product(quant, device)
    assert [call["backend"] for _, call in double.calls] == [backend] * installed.mm_fp4.is_backend_supported(
        backend, arch
    )
    for _, keywords in double.calls:
        assert installed.gemm.gemm_base._check_mm_fp4_problem_size(**keywords)


def same_bytes(ours, theirs):
    return ours.shape == theirs.shape and torch.equal(ours.cpu().view(U8), theirs.contiguous().view(U8))


def up_then_gate(rows, interleaved=False):
    gate, up = (rows[0::2], rows[1::2]) if interleaved else rows.chunk(2)
    return torch.cat([up, gate])


@pytest.fixture(scope="module")
def unswizzle(installed):
    """FlashInfer swizzles in C++, but has the inverse in PyTorch, in a package that would import the CuTe DSL."""
    function = definition(installed, "fused_moe/cute_dsl/blackwell_sm12x/moe_w4a16_host.py", "unswizzle_block_scale")
    exec(ast.unparse(function), helpers := {"torch": torch})
    return lambda scales: helpers["unswizzle_block_scale"](scales.cpu(), *scales.shape).to(torch.float8_e4m3fn)


def shuffled(installed, name, rows, interleaved):
    """One expert's rows, by FlashInfer's public helpers. Its cached row indices must agree with them."""
    core, rows = installed.fused_moe.core, rows.cpu().reshape(len(rows), -1)
    rows = rows.view(U8) if rows.itemsize == 1 else rows
    if name == "w13":
        rows = up_then_gate(rows, interleaved)
        result = installed.shuffle_matrix_a(installed.fused_moe.reorder_rows_for_gated_act_gemm(rows), 128)
        assert result.equal(rows[core._maybe_get_cached_w3_w1_permute_indices({}, rows, 128)])
    else:
        result = installed.shuffle_matrix_a(rows, 128)
        assert result.equal(rows[core.get_w2_permute_indices_with_cache({}, rows, 128)])
    return result


@pytest.mark.parametrize("layout", ["concatenated", "interleaved"])
@pytest.mark.parametrize("wrapper", ["trtllm_unquant", "trtllm_mxfp4", "trtllm_nvfp4"])
def test_tensorrt_llm_weights_match_flashinfers_helpers(installed, unswizzle, simulate, device, wrapper, layout):
    simulate(100)
    biases = ["w13", "w2"] * (wrapper == "trtllm_mxfp4")
    w = layer(wrapper, device, experts=2, biases=biases, w13_input_layout=layout, **SIZES)
    _, ours = prepared(wrapper, w)
    for name, expert in ("w13", 0), ("w13", 1), ("w2", 0), ("w2", 1):
        theirs = {
            part: shuffled(installed, name, stored[expert], layout == "interleaved")
            for part in ("weight", "weight_scale", "weight_bias")
            if (stored := getattr(w, f"{name}_{part}", None)) is not None
        }
        mine = {part: getattr(ours, f"{name}_{part}")[expert] for part in theirs}
        if wrapper == "trtllm_unquant":
            blocks = installed.fused_moe.convert_to_block_layout(theirs["weight"].view(U8), 128)
            theirs["weight"] = blocks.view(torch.bfloat16)
        else:
            mine["weight_scale"] = unswizzle(mine["weight_scale"])
        if biases:
            theirs["weight_bias"] = theirs["weight_bias"].flatten()
        assert all(same_bytes(mine[part], theirs[part]) for part in theirs), (name, expert)


@pytest.mark.parametrize("wrapper", ["cutlass_nvfp4", DEEPEP])
def test_other_nvfp4_scales_match_flashinfers_swizzle(unswizzle, simulate, device, wrapper):
    simulate(100)
    w = layer(wrapper, device, experts=2, hidden=2048, inner=128)
    _, ours = prepared(wrapper, w)
    first, second = (scales[1].cpu().view(U8) for scales in (w.w13_weight_scale, w.w2_weight_scale))
    assert same_bytes(unswizzle(ours.w13_weight_scale[1]), first if wrapper == DEEPEP else up_then_gate(first))
    assert same_bytes(unswizzle(ours.w2_weight_scale[1]), second)


@pytest.mark.parametrize(("wrapper", "block", "is_e4m3"), [("trtllm_nvfp4", 16, 1), ("trtllm_mxfp4", 32, 0)])
def test_the_stand_in_decodes_as_flashinfer_does(installed, wrapper, block, is_e4m3):
    w = layer(wrapper, "cpu")
    values, scales = w.w2_weight[0], w.w2_weight_scale[0].view(U8)
    theirs = installed.quantization.fp4_quantization._e2m1_and_ufp8sf_scale_to_float_cpu
    assert decode(values, scales).equal(theirs(values, scales, None, block, is_e4m3, False))


def test_no_two_streams_share_the_workspace_of_mm_fp4(installed, simulate, device, monkeypatch):
    calls = ast.walk(definition(installed, "gemm/gemm_base.py", "mm_fp4"))
    (getter,) = (ast.unparse(n.func) for n in calls if isinstance(n, ast.Call) and "_cache_buf" in ast.unparse(n.func))
    base, double, workspaces = installed.gemm.gemm_base, simulate(100), []
    original = getattr(base, getter)

    def mm_fp4(**keywords):
        workspaces.append(getattr(base, getter)("mm_fp4_workspace", 16, keywords["a"].device))
        return double.mm_fp4(**keywords)

    monkeypatch.setitem(sys.modules, base.__name__, base)
    sys.modules["flashinfer.gemm"].mm_fp4 = mm_fp4
    for _ in range(2):
        fp4_product("nvfp4", device)
    assert len({x.data_ptr() for x in workspaces}) == len(workspaces) >= 2
    assert getattr(base, getter) is original
