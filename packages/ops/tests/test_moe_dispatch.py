"""What a plan asks of selection, which kernel it then runs, what that kernel is handed, and what is recorded."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops import moe
from tokenspeed_kernel.ops.moe import binding, formats
from tokenspeed_kernel.ops.moe.layer import Activation, Layer, Routing, layer_of
from tokenspeed_kernel.platform import (
    CapabilityRequirement,
    LibraryUnavailableError,
    Platform,
    builtin_platform,
    mark_library_failed,
)
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.selection import kernel_objective, kernel_override

ROUTES = {"routing_mode": {"kernel_routing", "precomputed_topk"}}


def plan_for(kind="unquant", **options):
    return tk.moe_plan(kind, torch.float32, **options)


def echo(_, **call):
    return call["x"]


@pytest.fixture
def simulate():
    yield lambda name: Platform.override(builtin_platform(name))
    Platform.reset()


@pytest.mark.parametrize("spelling", ["unquant", "unquantized", "bf16", "bfloat16", "fp16", "float16"])
def test_a_plan_describes_its_kernel(moe_kernel, spelling):
    moe_kernel(traits=ROUTES | {"supports_deferred_finalize": {False, True}}, weight_preprocessor=print)
    expected = {
        "weight_dtype": "unquant",
        "input_dtype": torch.bfloat16,
        "apply_kernel_name": "spy",
        "weight_preprocessor": print,
        "a2a_backend": None,
        "deepep_group": None,
        "solution": "spy",
        "internal_activation_dtype": "input",
        "supports_deferred_finalize": True,
        "support_routing": True,
    }
    assert expected.items() <= tk.moe_plan(spelling).items()


@pytest.mark.parametrize(
    ("traits", "option"),
    [
        ({"activation": {"silu"}}, {"activation": "swiglu"}),
        ({"supports_deferred_finalize": {False}}, {"requires_deferred_finalize": True}),
        ({"supports_ep": {False}}, {"ep_size": 2}),
        ({"supports_ep": {False}}, {"a2a_backend": "torch"}),
        ({"supports_bias": {False}}, {"with_bias": True}),
        ({"ispp_alignment": {128}}, {"ispp": 96}),
        ({"internal_activation_dtype": {"input"}}, {"internal_activation_dtype": "fp8"}),
        ({"fp8_scale_block_shape": {(1, 128)}}, {"fp8_scale_block_shape": [128, 128]}),
        ({"routing_mode": {"kernel_routing"}}, {"routing_mode": "precomputed_topk"}),
        ({"routing_mode": {"kernel_routing"}}, {"a2a_backend": "torch"}),
    ],
)
def test_a_kernel_is_passed_over_only_for_what_the_plan_needs(moe_kernel, traits, option):
    moe_kernel(traits=traits)
    assert plan_for("fp8", ep_size=1, a2a_backend="none")["apply_kernel_name"] == "spy"
    assert plan_for("fp8", **option)["apply_kernel_name"] != "spy"


def test_a_kernel_that_exchanges_tokens_serves_only_deepep(make_experts, make_tokens, moe_kernel):
    calls = moe_kernel(run=echo, traits={"supports_all_to_all_ep": {True}}, features={"low_latency", "overlap_fn"})
    assert all(plan_for(a2a_backend=other)["solution"] != "spy" for other in (None, "torch"))
    w = make_experts(ep_size=2, ep_rank=1)
    x, logits = make_tokens(w, 0)
    tk.moe_apply(plan_for(a2a_backend="deepep"), x, w, logits, low_latency=True, overlap_fn=pytest.fail)
    (call,) = calls  # although the rank has no tokens
    assert (call["low_latency"], call["overlap_fn"], call["topk_ids"].shape) == (True, pytest.fail, (0, 2))


@pytest.mark.parametrize("traits", [ROUTES, {"routing_mode": {"precomputed_topk"}}, {}])
def test_a_kernel_gets_keywords_and_top_k_unless_it_routes(make_experts, make_tokens, moe_kernel, traits):
    config = {"routing_method_type": 2, "n_group": 4, "topk_group": 3, "correction_bias": torch.linspace(0, 1, 8)}
    options = {"swiglu_arg": {"limit": 7}, "w13_input_layout": "interleaved", "ep_size": 2, "ep_rank": 1}
    calls, w, overlaps = moe_kernel(traits=traits), make_experts(routing_config=config, **options), []
    plan, (x, logits) = plan_for(), make_tokens(w)
    out = tk.moe_apply(
        plan, x, w, logits, None, None, 9, 5, 1, 1, low_latency=True, overlap_fn=lambda: overlaps.append(1)
    )
    (call,) = calls
    names = (
        "plan x w router_logits topk_weights topk_ids num_tokens_global max_num_tokens_per_gpu do_finalize enable_pdl"
    )
    assert call.keys() == set(names.split()) and overlaps == [1]
    assert [call[name] for name in names.split()[-4:]] == [9, 5, True, True]
    assert call["plan"] is plan and call["w"] is w and call["x"] is x
    assert (call["topk_ids"] is None) == plan["support_routing"] == (traits is ROUTES)
    assert layer_of(w) == Layer(
        weight_dtype="unquant",
        hidden=64,
        inner=32,
        experts=8,
        local_experts=4,
        first_expert=4,
        interleaved=True,
        activation=Activation(limit=7.0),
        routing=Routing(2, "sigmoid", groups=4, chosen_groups=3),
    )
    assert_close(out, tk.moe_apply(plan_for(solution="reference"), x, w, logits))


def test_overrides_and_objectives_count_when_the_plan_is_made(make_experts, make_tokens, moe_kernel):
    fast, steady = moe_kernel("fast"), moe_kernel("steady", priority=Priority.PORTABLE + 1, tags={"determinism"})
    with kernel_objective("determinism"):
        plan = plan_for()
    with kernel_override("moe", "apply", "fast"):
        assert plan_for(override="steady")["apply_kernel_name"] == "fast"
        w = make_experts()
        x, logits = make_tokens(w)
        tk.moe_apply(plan, x, w, logits)
    assert (len(fast), len(steady)) == (0, 1)


@pytest.mark.parametrize("pinned", [{}, {"solution": "spy"}, {"override": "spy"}])
def test_a_gpu_plan_runs_cpu_tensors_unless_it_is_pinned(make_experts, make_tokens, moe_kernel, simulate, pinned):
    prepared, needs_gpu = [], CapabilityRequirement(vendors={"nvidia"}, required_features={"lib:triton"})
    calls = moe_kernel(capability=needs_gpu, weight_preprocessor=lambda plan, w: prepared.append(w))
    simulate("h100")
    plan, w = plan_for(**pinned), make_experts()
    Platform.reset()
    x, logits = make_tokens(w)
    tk.moe_process_weights(plan, w)
    if pinned:
        with pytest.raises(tk.NoKernelFoundError, match="spy cannot run on cpu"):
            tk.moe_apply(plan, x, w, logits)
    else:
        assert_close(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan_for(solution="reference"), x, w, logits))
    assert (plan["apply_kernel_name"], len(prepared), calls) == ("spy", bool(pinned), [])


@pytest.mark.parametrize("stage", ["run", "weight_preprocessor"])
def test_a_library_that_fails_to_load_drops_out(device, make_experts, make_tokens, moe_kernel, stage):
    def fail(*_, **__):
        mark_library_failed("triton", "broken")
        raise LibraryUnavailableError("triton", "broken")

    moe_kernel(capability=CapabilityRequirement(required_features={"lib:triton"}), **{stage: fail})
    w = make_experts(device=device)
    plan, (x, logits) = plan_for(), make_tokens(w)
    try:
        with pytest.warns(UserWarning, match="broken"):
            tk.moe_process_weights(plan, w)
            out = tk.moe_apply(plan, x, w, logits)
    finally:
        Platform.reset()
    assert_close(out, tk.moe_apply(plan_for(solution="reference"), x, w, logits))


def test_a_repeat_call_checks_nothing_again(make_experts, make_tokens, moe_kernel, monkeypatch):
    calls, plan = moe_kernel(run=echo, traits=ROUTES), plan_for("nvfp4")
    for count in 3, 8, 1:
        w = make_experts("nvfp4", module=True, device="meta")  # a meta tensor has no values to read
        x, logits = make_tokens(w, count)
        tk.moe_apply(plan, x, w, logits)
        monkeypatch.setattr(binding, "_bind", pytest.fail)
    assert len(calls) == 3 and layer_of(w).weight_dtype == "nvfp4"


def test_shape_capture_records_the_layer_and_its_router(make_experts, make_tokens, moe_kernel, tmp_path):
    moe_kernel()
    w, plan = make_experts(), plan_for()
    with kernel_override("moe", "softmax_topk", "reference"), shape_capture(tmp_path / "shapes.json"):
        for count in 3, 0, 3:
            x, logits = make_tokens(w, count)
            tk.moe_apply(plan, x, w, logits)
    shape = {"tokens": 3, "num_experts": 8, "top_k": 2}
    assert [(r.mode, r.kernel_name, r.count, r.shape_params) for r in read_shapes(tmp_path / "shapes.json")] == [
        ("softmax_topk", "torch_moe_softmax_topk", 2, shape),
        ("apply", "spy", 2, shape | {"hidden_size": 64, "intermediate_size": 32}),
    ]


def test_a_tracing_tool_can_replace_the_profiling_scope(make_experts, make_tokens, monkeypatch):
    scopes, w = [], make_experts()
    monkeypatch.setattr(moe, "kernel_scope", lambda *args, **shape: scopes.append((args, shape)) or nullcontext())
    x, logits = make_tokens(w)
    tk.moe_apply(plan_for(solution="reference"), x, w, logits)
    ((args, shape),) = scopes
    assert args == ("moe", "apply", torch.float32) and (shape["kernel_name"], shape["tokens"]) == ("torch_moe_apply", 5)


@pytest.mark.usefixtures("moe_kernel")
@pytest.mark.parametrize("features", [set(), {"pdl"}])
def test_a_router_gets_normalised_keywords(features):
    calls, signature = [], formats.router_signature(torch.float32)
    register = register_kernel("moe", "sigmoid_bias_topk", solution="spy", signatures=signature, features=features)
    register(lambda **call: calls.append(call))
    tk.moe_sigmoid_bias_topk(torch.ones(1, 8), torch.ones(16)[::2], 2, n_group=4, topk_group=4, enable_pdl=True)
    (call,) = calls
    assert call.pop("correction_bias").stride() == (1,) and call.pop("router_logits").shape == (1, 8)
    expected = {"topk": 2, "n_group": 1, "topk_group": 1, "normalize_topk_weights": True, "routed_scaling_factor": 1.0}
    assert call == expected | ({"enable_pdl": True} if features else {})
