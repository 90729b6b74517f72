"""Each mistake in a plan, a layer or a call gets an error that names it, also after a right call has been cached."""

import re
from types import SimpleNamespace

import pytest
import torch

import tokenspeed_kernel as tk

X, LOGITS, WEIGHTS, IDS = torch.ones(3, 64), torch.ones(3, 8), torch.ones(3, 2), torch.ones(3, 2, dtype=torch.int32)
SIGMOID = {"routing_method_type": 2}


def raises(text, error=ValueError):
    return pytest.raises(error, match=".*".join(map(re.escape, text.split(" ... "))))


def plan_for(kind="unquant", **options):
    return tk.moe_plan(kind, torch.float32, **options)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"weight_dtype": "int3"}, ValueError, "weight_dtype must be one of 'unquant', 'fp8'"),
        ({"weight_dtype": "mxint4"}, tk.NoKernelFoundError, "mxint4"),
        ({"input_dtype": "bf16"}, TypeError, "input_dtype must be a torch.dtype"),
        ({"input_dtype": torch.int8}, tk.NoKernelFoundError, "int8"),
        ({"activation": "gelu"}, ValueError, "activation must be one of None, 'silu', ... 'relu2'; got 'gelu'"),
        ({"a2a_backend": "mori"}, NotImplementedError, "a2a_backend ... 'mori'"),
        ({"a2a_backend": "deepep"}, tk.NoKernelFoundError, "supports_all_to_all_ep"),
        ({"a2a_backend": "torch", "requires_deferred_finalize": True}, ValueError, "cannot defer"),
        ({"process_group": object()}, ValueError, "process_group is for a2a_backend='torch'"),
        ({"ep_size": 0}, ValueError, "ep_size must be an integer of 1 or more"),
        ({"ispp": 1.5}, ValueError, "ispp must be an integer"),
        ({"fp8_scale_block_shape": 128}, ValueError, "fp8_scale_block_shape must be two sizes"),
        ({"fp8_scale_block_shape": (64, 0)}, ValueError, "each size in fp8_scale_block_shape that is not -1"),
        ({"internal_activation_dtype": "fp4"}, ValueError, "internal_activation_dtype must be one of"),
        ({"routing_mode": "fused"}, ValueError, "routing_mode must be one of"),
        ({"solution": "nothing"}, tk.NoKernelFoundError, "nothing"),
    ],
)
def test_bad_plans(options, error, text):
    with raises(text, error):
        tk.moe_plan(**{"weight_dtype": "unquant"} | options)


@pytest.mark.parametrize(
    ("kind", "name", "dtype", "shape"),
    [
        ("unquant", "w13_weight", "torch.float32", [8, 64, 64]),
        ("unquant", "w2_weight", "torch.float32", [8, 64, 32]),
        ("unquant", "w13_weight_bias", "float", [8, 64]),
        ("fp8", "w2_weight", "torch.float8_e4m3fn", [8, 64, 32]),
        ("fp8", "w13_weight_scale_inv", "torch.float32", [8, 2, 1]),
        ("mxfp4", "w13_weight", "torch.uint8", [8, 64, 32]),
        ("mxfp4", "w2_weight_scale", "torch.uint8", [8, 64, 1]),
        ("nvfp4", "w13_weight_scale", "torch.float8_e4m3fn", [8, 64, 4]),
        ("nvfp4", "w13_weight_scale_2", "torch.float32", [8, 2]),
        ("nvfp4", "w2_weight_scale_2", "torch.float32", [8]),
    ],
)
def test_a_wrong_tensor_is_named_with_what_it_should_be(make_experts, kind, name, dtype, shape):
    plan, w = plan_for(kind), make_experts(kind, bias=True)
    tk.moe_apply(plan, X, w, LOGITS)
    right = getattr(w, name)
    for wrong in right[1:], right[None], torch.zeros(shape, dtype=torch.int16), [1], *[None] * ("bias" not in name):
        setattr(w, name, wrong)
        for use in lambda: tk.moe_process_weights(plan, w), lambda: tk.moe_apply(plan, X, w, LOGITS):
            with raises(f"w.{name} must be a {dtype} tensor of shape {shape}, got"):
                use()


@pytest.mark.parametrize(
    ("planned", "settings", "text"),
    [
        ({}, {"top_k": None}, "w.top_k must be an integer of 1 or more, got None"),
        ({}, {"top_k": 9}, "w.top_k is 9, but there are only 8 experts"),
        ({}, {"hidden_size": 128}, "w.w13_weight must be ... [8, 64, 128]"),
        ({}, {"tp_size": 2}, "w.w13_weight must be ... [8, 32, 64]"),
        ({}, {"ep_size": 2, "ep_rank": 0}, "w.w13_weight must be ... [4, 64, 64]"),
        ({"ep_size": 2}, {"num_experts": 16}, "holds 8 of w.num_experts=16, so w needs an ep_rank"),
        ({}, {"num_experts": 20, "ep_rank": 0}, "w.num_experts is 20, but"),
        ({}, {"ep_rank": 1}, "w.ep_rank must be less than ep_size=1"),
        ({}, {"w13_weight": None, "hidden_size": None}, "w.w13_weight must be a tensor of shape [experts, 2 *"),
        ({}, {"w2_weight": torch.empty(8, 64, 32, device="meta")}, "w.w2_weight is on meta but w.w13_weight is on cpu"),
        ({}, {"w13_input_layout": "swapped"}, "w.w13_input_layout must be one of"),
        ({}, {"activation": "relu"}, "w.activation must be one of"),
        ({}, {"swiglu_arg": {"limit": 0}}, "w.swiglu_arg.limit must be a positive number"),
        ({}, {"swiglu_arg": {"alpha": torch.ones(1)}}, "w.swiglu_arg.alpha must be a finite number"),
        ({}, {"routing_config": {"n_group": 3, "topk_group": 1}}, "n_group=3 does not divide the 8 experts"),
        ({}, {"routing_config": {"n_group": 4}}, "topk_group must be from 1 to n_group=4"),
        ({}, {"routing_config": {"n_group": 8, "topk_group": 1}}, "only 1 experts in topk_group=1 groups"),
        ({}, {"routing_config": {"correction_bias": torch.ones(4)}}, "correction_bias'] must be ... shape [8]"),
        ({"activation": "silu"}, {"activation": "swiglu"}, "w.activation is 'swiglu', but the plan is for 'silu'"),
        ({"ep_size": 2}, {"ep_size": 1}, "w.ep_size is 1, but the plan is for ep_size=2"),
        ({"ispp": 64}, {}, "the plan has ispp=64, but w.intermediate_size is 32"),
        ({"with_bias": True}, {}, "w needs w13_weight_bias of shape [8, 64]"),
    ],
)
def test_bad_layers(make_experts, planned, settings, text):
    w = make_experts()
    vars(w).update(settings)
    with raises(text):
        tk.moe_process_weights(plan_for(**planned), w)


@pytest.mark.parametrize(
    ("traits", "layer", "text"),
    [
        ({"activation": {"silu"}}, {"swiglu_beta": 1}, "activation='swiglu'"),
        ({"supports_bias": {False}}, {"bias": True}, "supports_bias=True"),
        ({"supports_ep": {False}}, {"ep_size": 2, "ep_rank": 0}, "supports_ep=True"),
        ({"ispp_alignment": {64}}, {}, "ispp=32 is not a multiple"),
        ({"hidden_alignment": {128, 48}}, {}, "w.hidden_size=64 is not a multiple of any of [48, 128]"),
        ({"activation_rounding": {"fp4"}}, {}, "w.w13_input_scale must be a torch.float32 tensor of shape [8, 2]"),
    ],
)
def test_what_a_plan_left_out_is_never_ignored(make_experts, moe_kernel, traits, layer, text):
    moe_kernel(traits=traits)
    plan, w = plan_for("nvfp4"), make_experts("nvfp4", **layer)
    for use in lambda: tk.moe_process_weights(plan, w), lambda: tk.moe_apply(plan, X, w, LOGITS):
        with raises(text):
            use()


@pytest.mark.parametrize(
    ("changed", "error", "text"),
    [
        ({"plan": None}, TypeError, "plan must be the dict that moe_plan returned"),
        ({"plan": {"weight_dtype": "fp8"}}, TypeError, "plan must be the dict that moe_plan returned"),
        ({"w": {}}, TypeError, "w must be a module or a namespace"),
        ({"x": X.tolist()}, TypeError, "x must be a torch.Tensor"),
        ({"x": X[None]}, ValueError, "x must have shape [tokens, hidden]"),
        ({"x": X[0, 0]}, ValueError, "x must have shape [tokens, hidden]"),
        ({"x": X[:, :32]}, ValueError, "x must have shape [tokens, hidden_size] = [3, 64]"),
        ({"x": X.half()}, ValueError, "x is torch.float16, but the plan is for input_dtype=torch.float32"),
        (
            {"x": X.to("meta"), "router_logits": LOGITS.to("meta")},
            ValueError,
            "w.w13_weight is on cpu but x is on meta",
        ),
        ({"router_logits": None}, ValueError, "give router_logits, or topk_weights and topk_ids"),
        ({"router_logits": LOGITS[:2]}, ValueError, "router_logits must have shape [tokens, num_experts] = [3, 8]"),
        ({"router_logits": LOGITS.long()}, ValueError, "router_logits must be bfloat16, float16 or float32"),
        ({"topk_ids": IDS}, ValueError, "give both topk_weights and topk_ids"),
        ({"topk_weights": WEIGHTS}, ValueError, "give both topk_weights and topk_ids"),
        ({"topk_weights": WEIGHTS, "topk_ids": WEIGHTS}, ValueError, "topk_ids must be int32 or int64"),
        ({"topk_weights": IDS, "topk_ids": IDS}, ValueError, "topk_weights must be bfloat16, ... or float64"),
        ({"topk_weights": WEIGHTS, "topk_ids": IDS[:, :1]}, ValueError, "topk_ids must have shape ... [3, 2]"),
        ({"max_num_tokens_per_gpu": -1}, ValueError, "max_num_tokens_per_gpu must be an integer of 0 or more"),
        ({"overlap_fn": 1}, TypeError, "overlap_fn must be callable"),
    ],
)
def test_bad_calls(make_experts, changed, error, text):
    call = {"plan": plan_for(), "x": X, "w": make_experts(), "router_logits": LOGITS}
    tk.moe_apply(**call)
    tk.moe_apply(**call, topk_weights=WEIGHTS, topk_ids=IDS)
    with raises(text, error):
        tk.moe_apply(**call | changed)


@pytest.mark.parametrize(("name", "value"), [("swiglu_arg", 7.0), ("routing_config", [2])])
def test_settings_of_the_wrong_type(make_experts, name, value):
    tk.moe_apply(plan_for(), X, make_experts(), LOGITS)
    with raises(f"w.{name} must be", TypeError):
        tk.moe_apply(plan_for(), X, make_experts(**{name: value}), LOGITS)


@pytest.mark.parametrize(
    ("config", "error", "text"),
    [
        ({"routing_method_type": 3}, NotImplementedError, "routing_method_type 3 (Llama4) is not supported"),
        ({"correction_bias": torch.ones(8)}, ValueError, "takes no correction_bias and no groups"),
        ({"n_group": 4, "topk_group": 2}, ValueError, "takes no correction_bias and no groups"),
        (SIGMOID | {"correction_bias": torch.ones(8, device="meta")}, ValueError, "correction_bias'] is on meta"),
    ],
)
def test_routing_is_refused_only_when_a_call_needs_it(make_experts, config, error, text):
    plan, w = plan_for(), make_experts(routing_config=config)
    tk.moe_process_weights(plan, w)
    assert tk.moe_apply(plan, X, w, LOGITS, WEIGHTS, IDS).any()
    with raises(text, error):
        tk.moe_apply(plan, X, w, LOGITS)


def test_calls_that_the_plans_kernel_cannot_honour(make_experts, moe_kernel):
    moe_kernel(traits={"routing_mode": {"kernel_routing"}})
    plan, w = plan_for(), make_experts()
    with raises("spy always routes by itself and would ignore topk_ids"):
        tk.moe_apply(plan, X, w, LOGITS, WEIGHTS, IDS)
    with raises("do_finalize=False is not possible with spy"):
        tk.moe_apply(plan, X, w, LOGITS, do_finalize=False)
    with raises("do_finalize=False is not possible with a2a_backend='torch'"):
        tk.moe_apply(plan_for(a2a_backend="torch"), X, w, LOGITS, do_finalize=False)
    with raises("needs a process group"):
        tk.moe_apply(plan_for(a2a_backend="torch"), X, w, LOGITS)
    with raises("'gone' is not registered", tk.NoKernelFoundError):
        tk.moe_apply(plan | {"apply_kernel_name": "gone"}, X, w, LOGITS)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: tk.moe_softmax_topk([1.0], 1), TypeError, "router_logits must be a torch.Tensor"),
        (lambda: tk.moe_softmax_topk(LOGITS[0], 1), ValueError, "router_logits must have shape [tokens, experts]"),
        (lambda: tk.moe_softmax_topk(LOGITS, 0), ValueError, "topk must be an integer of 1 or more"),
        (lambda: tk.moe_softmax_topk(LOGITS, 9), ValueError, "topk is 9, but there are only 8 experts"),
        (lambda: tk.moe_softmax_topk(LOGITS, 1, routed_scaling_factor=None), ValueError, "must be a finite number"),
        (lambda: tk.moe_sigmoid_bias_topk(LOGITS, 2, 2), TypeError, "correction_bias must be a torch.Tensor"),
        (lambda: tk.moe_sigmoid_bias_topk(LOGITS, LOGITS, 2), ValueError, "correction_bias must have shape [8]"),
        (lambda: tk.moe_sigmoid_bias_topk(LOGITS, None, 2, topk_group=2), ValueError, "from 1 to n_group=1"),
    ],
)
def test_bad_router_calls(call, error, text):
    with raises(text, error):
        call()


UNREAD = [
    ({"w13_bias": torch.ones(8, 64)}, "w.w13_bias ... w.w13_weight_bias"),
    ({"w2_bias": torch.ones(8, 64)}, "w.w2_bias ... w.w2_weight_bias"),
    ({"w13_weight_scale_inv": torch.ones(8, 2, 1)}, "w.w13_weight_scale_inv ... unquant"),
    ({"swiglu_arg": {"swiglu_limit": 7}}, "w.swiglu_arg.swiglu_limit ... w.swiglu_arg.limit"),
    ({"swiglu_arg": SimpleNamespace(alpha=None, beta=1)}, "w.swiglu_arg.beta ... w.swiglu_beta"),
    ({"swiglu_limit": 7.0}, "w.swiglu_limit ... w.swiglu_arg.limit"),
]
UNREAD_ROUTING = [
    ({"routing_config": {"norm_topk_prob": False}}, "norm_topk_prob ... normalize_topk_weights"),
    ({"routing_config": {"routing_method_type": 0, "renormalize": True}}, "renormalize ... normalize_topk_weights"),
    ({"routing_config": {"scoring_func": "sigmoid"}}, "scoring_func ... routing_method_type ... 2"),
    ({"routing_config": SIGMOID | {"e_score_correction_bias": torch.ones(8)}}, "e_score ... ['correction_bias']"),
    ({"routing_config": SIGMOID | {"num_expert_group": 2}}, "num_expert_group ... n_group"),
    ({"routing_config": {"route_scale": 2.5}}, "route_scale ... routed_scaling_factor"),
    ({"norm_topk_prob": False}, "w.norm_topk_prob ... normalize_topk_weights"),
    ({"routing_method_type": 2}, "w.routing_method_type ... routing_config"),
]


@pytest.mark.parametrize(("settings", "text"), UNREAD + UNREAD_ROUTING)
@pytest.mark.parametrize("preprocessor", [None, lambda plan, w: None])
def test_what_would_be_dropped_is_refused(make_experts, moe_kernel, settings, text, preprocessor):
    moe_kernel(weight_preprocessor=preprocessor)
    plan, config = plan_for(), settings.get("routing_config", {})
    w, twin = (
        make_experts(**settings),
        make_experts(routing_config={"routing_method_type": config.get("routing_method_type")}),
    )
    tk.moe_process_weights(plan, twin)
    tk.moe_apply(plan, X, twin, LOGITS)
    if any(text == each for _, each in UNREAD):
        with raises(text):
            tk.moe_process_weights(plan, w)
        if preprocessor:
            return
    else:
        tk.moe_process_weights(plan, w)
        tk.moe_apply(plan, X, w, None, WEIGHTS, IDS)
    for _ in range(2):
        with raises(text):
            tk.moe_apply(plan, X, w, LOGITS)


@pytest.mark.parametrize(("settings", "text"), [UNREAD[0], UNREAD[3], UNREAD_ROUTING[2]])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_trace_refuses_what_would_be_dropped(make_experts, settings, text, fullgraph):
    torch.compiler.reset()
    plan = plan_for(solution="reference")
    compiled = torch.compile(lambda w: tk.moe_apply(plan, X, w, LOGITS), fullgraph=fullgraph, backend="eager")
    compiled(make_experts(module=True))
    with raises(text.split(" ... ")[-1], (RuntimeError, TypeError)):
        compiled(make_experts(module=True, **settings))


def test_a_layer_may_hold_what_changes_nothing(make_experts):
    plan, ours = plan_for(solution="reference"), {"bias": True, "swiglu_arg": {"limit": 2.0}}
    config = {"norm_topk_prob": True, "scoring_func": "softmax", "num_expert_group": 1, "use_grouped_topk": False}
    others = {"swiglu_limit": 2.0, "gemm1_alpha": None, "routed_scaling_factor": 2.5, "layer_id": 3, "renormalize": len}
    w = make_experts(**ours, **others, routing_config=config, w2_weight_scale=torch.empty(0), w2_input_scale=X)
    w.w13_bias = w.w13_weight_bias
    tk.moe_process_weights(plan, w)
    assert tk.moe_apply(plan, X, w, LOGITS).equal(tk.moe_apply(plan, X, make_experts(**ours), LOGITS))
