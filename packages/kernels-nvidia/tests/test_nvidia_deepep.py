"""The DeepEP kernel across ranks, with stand-ins for DeepEP and FlashInfer."""

import contextlib
import enum
from types import SimpleNamespace

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe.flashinfer import deepep

from .deepep_double import on_ranks
from .expert_layers import DEEPEP, assert_near, batch, layer, plan_for, prepared, reference, shard


@pytest.fixture(autouse=True)
def b200(simulate):
    return simulate(100)


@pytest.mark.parametrize(("tokens", "most"), [((5, 0), None), ((3, 13), 13), ((0, 7, 1, 4), 7)])
def test_ranks_agree_with_one_rank_that_has_every_expert(device, tokens, most):
    w = layer(DEEPEP, device, biases=["w2"])
    batches = [batch(w, count) for count in tokens]
    # Routing comes first because the interpreter is not safe across threads.
    routes = [tk.moe_softmax_topk(logits, w.top_k) for _, logits in batches]

    def work(group):
        rank = group.rank()
        plan, own = prepared(
            DEEPEP, shard(w, rank, len(tokens)), group=group, deepep_low_latency_max_num_tokens_per_gpu=7
        )
        return tk.moe_apply(plan, batches[rank][0], own, None, *routes[rank], max_num_tokens_per_gpu=most)

    for result, call in zip(on_ranks(len(tokens), work), batches, strict=True):
        assert_near(result, reference(DEEPEP, w, *call))


def test_an_idle_rank_takes_part_with_logits_too(device):
    plan, w = prepared(DEEPEP, layer(DEEPEP, device))
    x, logits = batch(w, tokens=0)
    assert tk.moe_apply(plan, x, w, logits).shape == x.shape
    assert plan["deepep_group"].events == ["buffer", "send", "receive"]


def test_layers_share_a_buffer_and_overlap_runs_once_in_flight(device):
    w = layer(DEEPEP, device)
    plan, first = prepared(DEEPEP, w, deepep_mode=enum.Enum("Mode", {"AUTO": "auto"}).AUTO)
    _, second = prepared(DEEPEP, w, group=plan["deepep_group"])
    events, (x, logits) = plan["deepep_group"].events, batch(w, tokens=9)
    options = {"max_num_tokens_per_gpu": 9, "low_latency": True}
    result = tk.moe_apply(plan, x, first, logits, overlap_fn=lambda: events.append("overlap"), **options)
    assert events == ["buffer", "send", "overlap", "receive", "send", "receive"]
    assert result.equal(tk.moe_apply(plan, x, second, logits, **options)) and events.count("buffer") == 1


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "max_num_tokens_per_gpu"), ({"low_latency": False}, "low_latency cannot be False")]
)
def test_a_call_that_cannot_be_served_sends_nothing(device, options, reason):
    plan, w = prepared(DEEPEP, layer(DEEPEP, device))
    x, logits = batch(w, tokens=9)
    with pytest.raises(ValueError, match=reason):
        tk.moe_apply(plan, x, w, logits, **options)
    assert not plan["deepep_group"].events


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({}, {"deepep_mode": "normal"}, "deepep_mode"),
        ({}, {"deepep_low_latency_max_num_tokens_per_gpu": 512}, "NVSHMEM_QP_DEPTH of 1026"),
        ({}, {"group": None}, "deepep_group"),
        ({"hidden": 8208, "inner": 16}, {}, "hidden size up to 8192"),
        ({"experts": 16, "top_k": 12}, {}, "top_k up to 11"),
        ({"num_experts": 8, "ep_size": 2}, {}, "rank 0 of 1"),
    ],
)
def test_what_deepep_cannot_carry_is_refused_before_any_change(device, monkeypatch, settings, options, reason):
    monkeypatch.delenv("NVSHMEM_QP_DEPTH", raising=False)
    w, (group,) = layer(DEEPEP, device, **settings), on_ranks(1, lambda group: group)
    weight = w.w13_weight
    with pytest.raises(ValueError, match=reason):
        tk.moe_process_weights(plan_for(DEEPEP, **{"group": group} | options), w)
    assert w.w13_weight is weight


def test_a_stream_waits_for_the_buffers_last_user(device, monkeypatch):
    plan, w = prepared(DEEPEP, layer(DEEPEP, device))
    (x, logits), current, capturing, waits = batch(w), [], set(), []

    class Stream(str):
        def wait_stream(self, other):
            waits.append(f"{self} after {other}")

    @contextlib.contextmanager
    def on(name):
        current.append(Stream(name))
        yield
        current.pop()

    def run_on(*names):
        waits.clear()
        for name in names:
            with on(name):
                tk.moe_apply(plan, x, w, logits)
        return waits

    runtime = SimpleNamespace(current_stream=lambda: current[-1], stream=on)
    monkeypatch.setattr(deepep, "torch", SimpleNamespace(**vars(torch) | {"get_device_module": lambda device: runtime}))
    monkeypatch.setattr(deepep, "is_capturing", lambda x: current[-1] in capturing)
    assert run_on("a", "a", "b") == ["b after a"]
    capturing |= {"graph", "fork"}
    assert run_on("graph", "fork") == ["fork after graph"]
    capturing.remove("fork")
    assert run_on("graph") == []
    capturing.clear()
    assert run_on("a") == ["a after b"]
