"""What `moe_apply` computes, eagerly and under `torch.compile`, against sums written out by hand."""

import enum
import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tokenspeed_kernel as tk

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
GROUPED = {"routing_method_type": 2, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


class Method(enum.IntEnum):
    DEFAULT = 0


def reference_plan(kind="unquant", **options):
    return tk.moe_plan(kind, torch.float32, solution="reference", **options)


def by_hand(x, w, weights, ids, alpha=1.0, limit=math.inf, beta=0.0, first=0):
    out = torch.zeros_like(x)
    for token, row in enumerate(ids.tolist()):
        for slot, expert in enumerate(row):
            if 0 <= expert - first < len(w.w13_weight):
                gate, up = (w.w13_weight[expert - first] @ x[token]).chunk(2)
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                inner = gate * (alpha * gate).sigmoid() * (up + beta)
                out[token] += weights[token, slot] * (w.w2_weight[expert - first] @ inner)
    return out


def finalize(rows, weights, index):
    terms = rows[index.clamp(min=0)].float().unflatten(0, weights.shape) * weights[..., None]
    return terms.where(index.view(*weights.shape, 1) >= 0, 0).sum(1)


@pytest.mark.parametrize(
    ("config", "normalised", "scale"),
    [
        (None, True, 1),
        ({}, True, 1),
        ({"routing_method_type": Method.DEFAULT}, False, 1),
        ({"routing_method_type": 0, "normalize_topk_weights": True}, True, 1),
        ({"routing_method_type": 1, "normalize_topk_weights": False, "correction_bias": None}, False, 1),
        ({"routing_method_type": 4, "routed_scaling_factor": 3, "n_group": 0, "topk_group": 0}, True, 3),
    ],
)
@pytest.mark.parametrize("module", [False, True])
def test_softmax_routing_follows_the_config(device, make_experts, make_tokens, module, config, normalised, scale):
    w = make_experts(device=device, module=module, routing_config=config)
    x, logits = make_tokens(w)
    weights, ids = logits.softmax(1).topk(2)
    weights = scale * weights / (weights.sum(1, keepdim=True) if normalised else 1)
    out = tk.moe_apply(reference_plan(), x, w, logits)
    assert_close(out, by_hand(x, w, weights, ids))
    assert not out.requires_grad


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_every_change_of_a_setting_is_seen(device, make_experts, make_tokens, holder):
    w, plan = make_experts(device=device), reference_plan()
    x, logits = make_tokens(w)
    top = logits.softmax(1).topk(2)
    tk.moe_process_weights(plan, w)
    for alpha, limit, beta in (None, None, None), (1.702, None, None), (1.702, 0.5, None), (1.702, 0.5, 1):
        w.swiglu_arg, w.swiglu_beta = holder(alpha=alpha, limit=limit), beta
        expected = by_hand(x, w, *top, alpha or 1, limit or math.inf, beta or 0)
        assert_close(tk.moe_apply(plan, x, w, None, *top), expected)


@pytest.mark.parametrize(("planned", "own"), [("silu", None), (None, "silu"), ("silu", "silu")])
@pytest.mark.parametrize("solution", ["reference", "triton"])
def test_silu_refuses_settings_that_it_would_drop(device, make_experts, make_tokens, planned, own, solution):
    w = make_experts(device=device, activation=own, swiglu_arg={"alpha": 1.0, "limit": math.inf}, swiglu_beta=0)
    plan, (x, logits) = tk.moe_plan("unquant", torch.float32, planned, solution=solution), make_tokens(w)
    top = logits.softmax(1).topk(2)
    assert_close(tk.moe_apply(plan, x, w, None, *top), by_hand(x, w, *top))
    for w.swiglu_arg, w.swiglu_beta in ({"alpha": 1.702}, None), ({"limit": 7}, None), (None, 1):
        with pytest.raises(ValueError, match="the activation is 'silu', which has none; use activation='swiglu'"):
            tk.moe_apply(plan, x, w, None, *top)


def test_settings_may_be_properties_or_come_from_a_hook(make_experts, make_tokens):
    class Layer(torch.nn.Module):
        top_k = property(lambda self: self.config.top_k)

    class Proxy:
        def __getattr__(self, name):
            return getattr(w, name)

    w, layer = make_experts(), Layer()
    layer.w13_weight, layer.w2_weight, layer.config = w.w13_weight, w.w2_weight, w
    x, logits = make_tokens(w)
    for w.top_k in 1, 3:
        top = logits.topk(w.top_k)
        expected = by_hand(x, w, top.values.softmax(1), top.indices)
        assert_close(tk.moe_apply(reference_plan(), x, layer, logits), expected)
        assert_close(tk.moe_apply(reference_plan(), x, Proxy(), logits), expected)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_a_rank_counts_only_its_own_experts(device, make_experts, make_tokens, id_dtype):
    w, plan = make_experts(device=device, ep_size=2, ep_rank=1), reference_plan(ep_size=2)
    x, _ = make_tokens(w, 4)
    ids = torch.tensor([[-1, -1], [0, 5], [7, -1], [6, 6]], dtype=id_dtype, device=device)
    weights = torch.tensor([[math.nan, 1], [math.nan, 0.5], [2, 1], [1, 1]], device=device).half()
    out = tk.moe_apply(plan, x, w, None, weights, ids)
    assert_close(out, by_hand(x, w, weights, ids, first=4))
    assert not out[0].any() and out[1:].all()
    assert_close(finalize(*tk.moe_apply(plan, x, w, None, weights, ids, do_finalize=False)), out)


@pytest.mark.parametrize("split", ["experts", "columns"])
def test_the_ranks_results_sum_to_the_layer(make_experts, make_tokens, split):
    w = make_experts(routing_config=GROUPED)
    x, logits = make_tokens(w)
    parts = []
    for rank in range(2):
        if split == "experts":
            share = {"w13_weight": w.w13_weight.chunk(2)[rank], "w2_weight": w.w2_weight.chunk(2)[rank]}
            share |= {"ep_size": 2, "ep_rank": rank}
        else:
            w13 = w.w13_weight.unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2)
            share = {"w13_weight": w13, "w2_weight": w.w2_weight.chunk(2, 2)[rank], "tp_size": 2, "tp_rank": rank}
        parts.append(tk.moe_apply(reference_plan(), x, SimpleNamespace(**vars(w) | share), logits))
    assert_close(sum(parts), tk.moe_apply(reference_plan(), x, w, logits))


@pytest.mark.parametrize("routed", [False, True])
def test_an_empty_batch_runs_no_kernel(device, make_experts, make_tokens, moe_kernel, routed):
    calls, w, overlaps = moe_kernel(), make_experts(device=device, dtype=torch.bfloat16), []
    plan, (x, logits) = tk.moe_plan("bf16", requires_deferred_finalize=True), make_tokens(w, 0, torch.bfloat16)
    args = plan, x, w, logits, *(logits.topk(2) if routed else ())
    out = tk.moe_apply(*args, overlap_fn=lambda: overlaps.append(1))
    described = [(list(t.shape), t.dtype) for t in (out, *tk.moe_apply(*args, do_finalize=False))]
    assert described == [([0, 64], x.dtype), ([0, 64], x.dtype), ([0, 2], torch.float32), ([0], torch.int32)]
    assert not calls and overlaps == [1]


def test_softmax_topk(device):
    logits = torch.tensor([[0, 2, 2, 1], [math.nan, 0, -1, 3]], device=device).bfloat16()
    weights, ids = tk.moe_softmax_topk(logits, 2, routed_scaling_factor=2)
    assert (ids.dtype, ids.tolist()) == (torch.int64, [[1, 2], [3, 1]])
    assert_close(weights, 2 * logits.float().gather(1, ids).softmax(1))
    weights, _ = tk.moe_softmax_topk(logits[:1], 2, renormalize=False, enable_pdl=True)
    assert_close(weights, logits[:1].float().softmax(1)[:, 1:3])


def test_sigmoid_bias_topk(device):
    logits = torch.tensor([[4, -9, 1, 2, 0, 0.5]], device=device)
    bias = torch.tensor([0, 0, 0, 0, 0.25, 0], device=device).repeat_interleave(2)[::2]
    weights, ids = tk.moe_sigmoid_bias_topk(logits, bias, 3, normalize_topk_weights=False)
    assert (ids.dtype, ids.tolist()) == (torch.int32, [[0, 3, 4]])
    assert_close(weights, logits.sigmoid()[:, [0, 3, 4]])
    weights, ids = tk.moe_sigmoid_bias_topk(logits, None, 3, n_group=3, topk_group=2, routed_scaling_factor=2)
    scores = logits.sigmoid()[:, [3, 2, 5]]
    assert ids.tolist() == [[3, 2, 5]]  # the best expert is in the worst group
    assert_close(weights, 2 * scores / scores.sum())


def test_the_routers_take_an_empty_batch(device):
    logits = torch.empty(0, 8, device=device)
    results = *tk.moe_softmax_topk(logits, 3), *tk.moe_sigmoid_bias_topk(logits, None, 3)
    assert [t.dtype for t in results] == [torch.float32, torch.int64, torch.float32, torch.int32]
    assert all(t.shape == (0, 3) for t in results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_torch_compile_traces_every_op(device, make_experts, make_tokens, backend):
    solution = None if device.type == "cuda" else "reference"
    bias, swiglu = torch.linspace(0, 0.2, 8, device=device), SimpleNamespace(alpha=1.702, limit=math.inf)
    config = GROUPED | {"correction_bias": bias}
    a = make_experts(dtype=torch.bfloat16, device=device, module=True, bias=True, swiglu_arg=swiglu)
    b = make_experts("fp8", device=device, routing_config=config, w13_input_layout="concatenated")
    plan_a = tk.moe_plan("bf16", solution=solution or "triton")
    plan_b = tk.moe_plan("fp8", fp8_scale_block_shape=[128, 128], solution=solution or "triton")

    def layers(x, logits):
        top = tk.moe_softmax_topk(logits, 2, solution=solution)
        grouped = tk.moe_sigmoid_bias_topk(logits, bias, 2, n_group=4, topk_group=2, solution=solution)
        shared = []
        routed = tk.moe_apply(plan_b, x, b, logits, None, None, len(x), overlap_fn=lambda: shared.append(x * 2))
        deferred = tk.moe_apply(plan_a, x, a, None, *top, do_finalize=False)
        return *top, *grouped, *shared, routed, tk.moe_apply(plan_a, x, a, logits), deferred

    compiled = torch.compile(layers, fullgraph=True, backend=backend)
    for count in 1, 17:
        inputs = make_tokens(a, count, torch.bfloat16)
        (*traced, traced_rows), (*eager, eager_rows) = compiled(*inputs), layers(*inputs)
        assert_close(traced, eager, rtol=0, atol=0)
        assert torch.equal(finalize(*traced_rows), finalize(*eager_rows))


def test_one_trace_serves_every_batch_and_every_layer(make_experts, make_tokens):
    graphs, plan = [], reference_plan()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda *args: tk.moe_apply(plan, *args), fullgraph=True, dynamic=True, backend=backend)
    for count in 3, 5, 9:
        w = make_experts(module=True, seed=count)
        tk.moe_process_weights(plan, w)
        x, logits = make_tokens(w, count)
        assert torch.equal(compiled(x, w, logits), tk.moe_apply(plan, x, w, logits))
    assert len(graphs) == 1


def test_a_trace_takes_deferred_rows_that_a_kernel_pads(make_experts, make_tokens, moe_kernel):
    def padded(reference, **call):
        rows, weights, index = reference(**call)
        return torch.cat([torch.full_like(rows[:3], math.nan), rows]), weights, (index + 3).where(index >= 0, -1)

    moe_kernel(run=padded)
    w, plan = make_experts(ep_size=2, ep_rank=0), tk.moe_plan("unquant", torch.float32, None, True)
    x, logits = make_tokens(w)
    compiled = torch.compile(
        lambda: tk.moe_apply(plan, x, w, logits, do_finalize=False), fullgraph=True, backend="eager"
    )
    rows, weights, index = compiled()
    assert rows.shape == (10, 64)
    assert_close(finalize(rows, weights, index), tk.moe_apply(reference_plan(), x, w, logits))
