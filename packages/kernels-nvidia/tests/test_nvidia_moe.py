"""FlashInfer's expert kernels, as a stand-in has them, against the reference."""

import copy
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.quantization.microscaling import dequantize
from tokenspeed_kernel.platform import LibraryUnavailableError, builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry

from .expert_layers import (
    DEEPEP,
    GPT_OSS,
    WRAPPERS,
    assert_near,
    batch,
    layer,
    plan_for,
    prepared,
    reference,
    run,
    shard,
    tensors_of,
)
from .flashinfer_double import NVFP4_MAX

NVFP4 = [name for name in WRAPPERS if name.endswith("nvfp4")]
TRTLLM = [name for name in WRAPPERS if name.startswith("trtllm")]
LOCAL = [name for name in WRAPPERS if name != DEEPEP]
OPTIONS = {
    "silu": {},
    "alpha": {"activation": "swiglu", "swiglu_arg": SimpleNamespace(alpha=0.5, limit=None)},
    "limit": {"activation": "swiglu", "swiglu_arg": SimpleNamespace(alpha=None, limit=0.5)},
    "beta": {"activation": "swiglu", "swiglu_beta": 1.5},
    "interleaved": {"w13_input_layout": "interleaved"},
    "w13 bias": {"biases": ["w13"]},
    "w2 bias on another tp rank": {"biases": ["w2"], "tp_rank": 1, "tp_size": 2, "intermediate_size": 192},
    "GPT-OSS": GPT_OSS | {"biases": ["w13", "w2"], "w13_input_layout": "interleaved"},
    "no padding": {"hidden": 512, "inner": 256},
    "scaled softmax": {"routing_config": {"routing_method_type": 0, "routed_scaling_factor": 2.5}},
}


@pytest.fixture
def double(simulate, wrapper):
    return simulate(WRAPPERS[wrapper])


def is_refused(wrapper, settings):
    interleaved, biased = "w13_input_layout" in settings, "biases" in settings
    return (wrapper == "cutlass_fp8" and interleaved) or (wrapper == "trtllm_unquant" and biased)


@pytest.mark.parametrize(
    ("wrapper", "option"),
    [(wrapper, name) for wrapper in WRAPPERS for name, option in OPTIONS.items() if not is_refused(wrapper, option)],
)
def test_each_option_is_honoured(double, wrapper, option, device):
    w = layer(wrapper, device, **OPTIONS[option])
    x, logits = batch(w)
    assert_near(run(wrapper, w, x, logits), reference(wrapper, w, x, logits))
    assert double.calls


@pytest.mark.parametrize("wrapper", ["cutlass_fp8"])
def test_fp8_scales_may_be_narrow_and_have_their_other_name(double, wrapper, device):
    w = layer(wrapper, device)
    for name in "w13", "w2":
        setattr(w, f"{name}_weight_scale", vars(w).pop(f"{name}_weight_scale_inv").bfloat16())
    x, logits = batch(w)
    assert_near(run(wrapper, w, x, logits), reference(wrapper, w, x, logits))
    assert double.calls


@pytest.mark.parametrize("wrapper", LOCAL)
def test_the_ops_hazards_pass_or_are_refused(double, wrapper, device):
    double.rounds = True
    spec, signature = (
        KernelRegistry.get().get_by_name(f"flashinfer_{wrapper}_moe_apply"),
        formats.signature(torch.bfloat16),
    )
    cases = get_definition("moe", "apply").hazards(spec, signature, builtin_platform("cpu"))
    results = [check_kernel(spec, signature, c, device=device) for c in cases if not case_misfits(spec, signature, c)]
    others = [result for result in results if result.status is not Status.PASSED]
    assert not [(r.case.label, r.reason) for r in others if r.status is not Status.SKIPPED or "refuses" not in r.reason]
    assert len(others) < len(results) / 3


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_grouped_sigmoid_routing_of_one_token(double, wrapper, device):
    config = {"routing_method_type": 2, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    bias = torch.tensor([0.5, -1, 0, 2], device=device)
    w = layer(wrapper, device, routing_config=config | {"correction_bias": bias})
    x, logits = batch(w, tokens=1)
    assert_near(run(wrapper, w, x, logits, enable_pdl=True), reference(wrapper, w, x, logits))


@pytest.mark.parametrize("wrapper", ["cutlass_unquant", "cutlass_nvfp4"])
def test_float16(double, wrapper, device):
    w = layer(wrapper, device, dtype=torch.float16, biases=["w13"], hidden=48, inner=16)
    x, logits = batch(w, dtype=torch.float16)
    assert_near(run(wrapper, w, x, logits), reference(wrapper, w, x, logits), share=0.002)


def awkward_routes(device):
    """Absent, repeated and wild ids, with transposed strides. The absent ones have NaN for a weight."""
    ids = torch.tensor([[-1, -1, -1], [3, 2, 3], [2, 2, 2], [2**32 + 2, 0, 3], [4, 2**16 + 3, -7], [1, 2, 0]])
    weights = (torch.arange(18.0).view(6, 3) / 9 + 0.1).where((ids >= 0) & (ids < 4), math.nan)
    return [tensor.to(device).T.contiguous().T for tensor in (weights.half(), ids)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_given_routes_may_be_absent_repeated_or_wild(double, wrapper, device):
    w = layer(wrapper, device, top_k=3)
    if wrapper != DEEPEP:
        w = shard(w, rank=1, ranks=2)
    call = batch(w, tokens=6)[0], None, *awkward_routes(device)
    assert_near(run(wrapper, w, *call), reference(wrapper, w, *call))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("wrapper", TRTLLM)
def test_deferred_finalize(double, wrapper, given, device):
    w = shard(layer(wrapper, device, top_k=3), rank=1, ranks=2)
    x, logits = batch(w, tokens=6)
    routing = (None, *awkward_routes(device)) if given else (logits,)
    (rows, weights, index), (wanted_rows, wanted_weights, wanted_index) = (
        layer_by(wrapper, w, x, *routing, do_finalize=False) for layer_by in (run, reference)
    )
    torch.testing.assert_close(weights, wanted_weights, equal_nan=True)
    assert index.dtype == torch.int32 and torch.equal(index.clamp(max=0), wanted_index.clamp(max=0))
    assert_near(rows[index[index >= 0]], wanted_rows[wanted_index[index >= 0]])


@pytest.mark.parametrize("wrapper", [*NVFP4, "cutlass_fp8"])
def test_with_the_activations_really_rounded(double, wrapper, device):
    double.rounds = True
    w = layer(wrapper, device)
    x, logits = batch(w)
    assert_near(run(wrapper, w, x, logits), reference(wrapper, w, x, logits), share=0.3 if wrapper in NVFP4 else 0.08)


@pytest.mark.parametrize("wrapper", NVFP4)
def test_calibrated_input_scales_fill_the_range_of_nvfp4(double, wrapper, device):
    w, expert = layer(wrapper, device, top_k=1), 2
    x, _ = batch(w)
    product = x.float() @ dequantize(w.w13_weight[expert], w.w13_weight_scale[expert]).T
    gate, up = (product.unflatten(1, (2, -1)) * w.w13_weight_scale_2[expert, :, None]).unbind(1)
    w.w13_input_scale.fill_(1e-6)[expert, 1] = x.abs().max().float() / NVFP4_MAX
    w.w2_input_scale[expert] = (gate * gate.sigmoid() * up).abs().max() / NVFP4_MAX
    run(wrapper, w, x, None, x.new_ones(5, 1), torch.full((5, 1), expert, device=device))
    assert double.peaks == pytest.approx([NVFP4_MAX, NVFP4_MAX], rel=0.02)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_module_keeps_its_parameters_and_can_be_prepared_twice(double, wrapper, device):
    w, module = layer(wrapper, device, **GPT_OSS), torch.nn.Module()
    for name, value in vars(w).items():
        is_tensor = isinstance(value, torch.Tensor)
        setattr(module, name, torch.nn.Parameter(value, value.is_floating_point()) if is_tensor else value)
    plan, module = prepared(wrapper, module)
    tk.moe_process_weights(plan, module)
    assert dict(module.named_parameters()).keys() == module.state_dict().keys() == tensors_of(w).keys()
    x, logits = batch(w)
    assert_near(tk.moe_apply(plan, x.requires_grad_(), module, logits), reference(wrapper, w, x, logits))


@pytest.mark.parametrize("wrapper", LOCAL)
def test_reloaded_weights_are_prepared_afresh(double, wrapper, device):
    plan, w = prepared(wrapper, layer(wrapper, device, **GPT_OSS))
    fresh = layer(wrapper, device, activation="silu", swiglu_arg=None, swiglu_beta=None)
    vars(w).update(copy.deepcopy(vars(fresh)))
    tk.moe_process_weights(plan, w)
    x, logits = batch(w)
    assert_near(tk.moe_apply(plan, x, w, logits), reference(wrapper, fresh, x, logits))


UNEQUAL = GPT_OSS | {"w13_weight_scale_2": torch.tensor([[1e-3, 2e-3]] * 4)}


@pytest.mark.parametrize(
    ("wrapper", "settings", "reason"),
    [
        ("cutlass_fp8", {"w13_input_layout": "interleaved"}, "interleaved FP8"),
        ("cutlass_nvfp4", UNEQUAL, "same for gate and up"),
        ("trtllm_nvfp4", UNEQUAL, "same for gate and up"),
        ("cutlass_nvfp4", {"w2_input_scale": torch.zeros(4)}, "w2_input_scale must be positive"),
        ("trtllm_nvfp4", {"w13_input_scale": None}, "w13_input_scale"),
        ("trtllm_unquant", {"biases": ["w2"]}, "bias"),
        ("trtllm_mxfp4", {"experts": 40, "top_k": 33}, "top_k of 32"),
        ("trtllm_unquant", {"num_experts": 4096, "ep_size": 1024}, "2048 experts"),
    ],
)
def test_what_a_kernel_cannot_honour_is_refused_before_any_change(double, wrapper, settings, reason, device):
    w = layer(wrapper, device, **settings)
    vars(w).update({name: tensor.to(device) for name, tensor in tensors_of(w).items()})
    before = copy.deepcopy(tensors_of(w))
    with pytest.raises(ValueError, match=reason):
        tk.moe_process_weights(plan_for(wrapper), w)
    assert tensors_of(w).keys() == before.keys()
    assert all(torch.equal(getattr(w, name).view(torch.uint8), old.view(torch.uint8)) for name, old in before.items())


@pytest.mark.parametrize("wrapper", [DEEPEP])
def test_the_masked_kernel_takes_a_limit_with_unequal_scales(double, wrapper, device):
    w = layer(wrapper, device, **GPT_OSS)
    w.w13_weight_scale_2[:, 1] *= 3
    x, logits = batch(w)
    assert_near(run(wrapper, w, x, logits), reference(wrapper, w, x, logits))


def test_a_failed_build_drops_the_expert_kernels_only(simulate, device):
    def cutlass_fused_moe(**_):
        raise RuntimeError("nvcc not found")

    simulate(90)
    sys.modules["flashinfer.fused_moe"].cutlass_fused_moe = cutlass_fused_moe
    w = layer("cutlass_unquant", device)
    with pytest.warns(UserWarning, match="nvcc not found"), pytest.raises(LibraryUnavailableError, match="nvcc"):
        run("cutlass_unquant", w, *batch(w))
    assert set(library_failures()) == {"flashinfer_moe"}
    assert tk.moe_plan("unquant")["solution"] != "flashinfer"


@pytest.mark.parametrize("wrapper", ["trtllm_nvfp4"])
def test_torch_compile_carries_the_prepared_operands(double, wrapper, device):
    plan, w = prepared(wrapper, layer(wrapper, device, **OPTIONS["beta"]))
    x, logits = batch(w)
    compiled = torch.compile(lambda x, logits: tk.moe_apply(plan, x, w, logits), fullgraph=True, backend="eager")
    assert compiled(x, logits).equal(tk.moe_apply(plan, x, w, logits))
