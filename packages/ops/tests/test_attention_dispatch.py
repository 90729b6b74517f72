"""What the attention ops ask of selection, hand to a kernel and record, and what `mha_plan` answers."""

from contextlib import nullcontext

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops import attention
from tokenspeed_kernel.ops.attention import formats
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.ops.core import plan
from tokenspeed_kernel.platform import CapabilityRequirement, Platform, builtin_platform
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.registry import KernelRegistry, Priority, register_kernel
from tokenspeed_kernel.selection import kernel_objective, kernel_override

PREFILL, EXTEND, DECODE, MLA_PREFILL, MLA_DECODE, MERGE = MODES = list(formats.ROLES)
OPTIONS = {"softmax_scale", "window_left", "logit_cap", "sinks", "return_lse", "q_scale", "k_scale", "v_scale"}


# For each feature, the options of a call that needs it, and the keywords that a kernel then gets as well.
USES = {
    "non_causal": ({"is_causal": False}, {"is_causal"}),
    "window_right": ({"is_causal": False, "window_right": 1}, {"is_causal", "window_right"}),
    "v_head_dim": ({"v_size": 8}, set()),
    "int64_indices": ({"index": torch.int64}, set()),
    "head_scales": ({"k_scale": torch.ones(2, 2)}, set()),
    "dense_cache": ({"width": None}, set()),
    "cache_leftpad": ({"cache_leftpad": torch.zeros(2, dtype=torch.int32)}, {"cache_leftpad"}),
    "tree_mask": ({"tree_mask": torch.eye(2, dtype=torch.bool).expand(2, 2, 2)}, {"tree_mask"}),
}


def call(mode, batch=2, length=6, width=3, device="cpu", index=torch.int32, v_size=16, **options):
    """Each request has `length` keys, and 2 queries except in `mha_prefill`. The indices are all strided."""

    def ones(*shape):
        return torch.ones(shape, device=device)

    def spread(step):
        return (torch.arange(batch + 1, dtype=index, device=device) * step).repeat_interleave(2)[::2]

    q, k, cache = ones(batch * 2, 4, 16), ones(batch * length, 2, 16), ones(batch + 1, 4, 2, 16)
    table = width and torch.zeros(width, batch, dtype=index, device=device).T
    lengths, host = spread(length)[1:2].expand(batch), list(range(0, batch * length + 1, length))
    args = {
        PREFILL: (ones(batch * length, 4, 16), k, k[..., :v_size], spread(length), host, length),
        EXTEND: (q, spread(2), spread(length), cache, cache[..., :v_size], table, lengths, 2, length),
        DECODE: (q, cache, cache[..., :v_size], table, lengths, 131072, 2),
        MLA_PREFILL: (q, k, k[..., :8], spread(2), spread(length), 2, length, 0.5, lengths),
        MLA_DECODE: (q.view(batch, 2, 4, 16), cache[:, :, 0], table, lengths, length, 8, 12, 4, 0.5),
        MERGE: (q, q[..., 0], q, q[..., 0]),
    }
    return getattr(tk, mode)(*args[mode], **({"is_causal": False} if mode == EXTEND else {}) | options)


@pytest.fixture
def plugin():
    """Registers a kernel that does nothing, by default above all others, and gives the list of its calls."""

    def register(mode, name="spy", priority=Priority.PLUGIN, **declared):
        calls, signatures = [], formats.plain_signatures(mode, [torch.float32, *formats.FP8_DTYPES])

        @register_kernel(
            "attention", mode, name=name, solution=name, signatures=signatures, priority=priority, **declared
        )
        def spy(**keywords):
            calls.append(keywords)
            out = keywords["out"].fill_(1) if "out" in keywords else torch.zeros(4, 4, 8)  # as `mla_prefill` has it
            return (out, out) if keywords.get("return_lse", True) else out

        return calls

    yield register
    KernelRegistry.reset()


@pytest.fixture
def simulate():
    yield lambda name: Platform.override(builtin_platform(name))
    Platform.reset()


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        (PREFILL, "q k v cu_seqlens cu_seqlens_cpu max_seqlen"),
        (EXTEND, "q cu_seqlens_q k_cache v_cache page_table cache_seqlens max_seqlen_q max_seqlen_k is_causal"),
        (DECODE, "q k_cache v_cache page_table cache_seqlens max_seqlen_k max_seqlen_q"),
        (MLA_PREFILL, "q k v cu_seqlens_q cu_seqlens_kv max_seqlen_q max_seqlen_kv is_causal"),
        (MLA_DECODE, "q kv_cache page_table cache_seqlens max_seqlen_k kv_lora_rank"),
    ],
)
def test_a_kernel_gets_normalised_keywords(plugin, mode, names):
    calls = plugin(mode)
    call(mode, sinks=torch.ones(8)[::2], logit_cap=30, q_scale=2, k_scale=torch.tensor([[0.5]]).half())
    (got,) = calls
    assert got.keys() == {*names.split(), *OPTIONS} - ({"v_scale"} if mode == MLA_DECODE else set())
    assert got["softmax_scale"] == (0.5 if mode.startswith("mla") else 0.25)
    assert [type(got[name]) for name in ("logit_cap", "q_scale")] == [float, float]
    assert (got["k_scale"].tolist(), got["k_scale"].dtype, got["sinks"].stride()) == ([0.5], torch.float32, (1,))
    assert all(x.stride(-1) == 1 for x in got.values() if getattr(x, "dtype", None) == torch.int32)
    if mode == MLA_DECODE:
        assert got["kv_cache"].shape == (3, 4, 1, 16) and not got["kv_cache"].is_contiguous()  # not a copy


@pytest.mark.parametrize(("features", "step", "is_passed"), [({"out"}, 1, True), ({"out"}, 2, False), (None, 1, False)])
def test_out_reaches_a_kernel_that_can_write_it(plugin, features, step, is_passed):
    calls, out = plugin(MLA_PREFILL, features=features), torch.full((4 * step, 4, 8), 7.0)[::step]
    assert call(MLA_PREFILL, out=out) is out
    assert (calls[0].get("out") is out) == is_passed
    assert calls[0]["out"].is_contiguous() if features else "out" not in calls[0]
    assert (out == bool(features)).all()


@pytest.mark.parametrize("mode", MODES[:-1])
@pytest.mark.parametrize(
    ("trait", "option"),
    [
        ("sliding_window", {"window_left": 0}),
        ("support_logit_cap", {"logit_cap": 1.0}),
        ("support_sinks", {"sinks": torch.ones(4)}),
        ("support_scales", {"k_scale": 1.0}),
        ("return_lse", {"return_lse": True}),
    ],
)
def test_a_kernel_never_gets_an_option_that_it_declines(plugin, mode, trait, option):
    calls = plugin(mode, traits={trait: {False}})
    call(mode)
    call(mode, **option)
    assert len(calls) == 1


@pytest.mark.parametrize(("mode", "feature"), [(mode, name) for mode in MODES[:-1] for name in sorted(FEATURES[mode])])
def test_a_feature_and_its_keywords_reach_only_a_kernel_that_declares_it(plugin, mode, feature):
    options, keywords = USES[feature]
    if (mode, feature) == (MLA_DECODE, "head_scales"):
        options = {"k_scale": torch.ones(2, 1)}
    released = plugin(mode, "released", Priority.PLUGIN + 2)
    lacking = plugin(mode, "lacking", Priority.PLUGIN + 1, features=FEATURES[mode] - {feature})
    calls = plugin(mode, features=FEATURES[mode])
    call(mode)
    call(mode, **options)
    assert (len(released), len(lacking), len(calls)) == (1, 0, 1)
    assert calls[0].keys() == released[0].keys() | keywords
    with pytest.raises(tk.NoKernelFoundError, match=f"lacks .*{feature}"):
        call(mode, **options, override="released")


@pytest.mark.parametrize("mode", [PREFILL, EXTEND, DECODE])
def test_a_right_window_of_0_is_the_causal_call(plugin, mode):
    calls = plugin(mode)
    for options in {"is_causal": False, "window_right": 0}, {"is_causal": True, "window_right": 0}:
        call(mode, **options)
    assert [(got.get("is_causal", True), "window_right" in got) for got in calls] == [(True, False)] * 2


def test_a_lone_query_needs_no_feature_to_see_later_keys(plugin):
    calls, cache, indices = plugin(DECODE), torch.ones(3, 4, 2, 16), torch.ones(1, 2, dtype=torch.int32)
    tk.mha_decode_with_kvcache(cache[0, :1], cache, cache, indices, indices[:, 0], 8, 1, is_causal=False)
    assert "is_causal" not in calls[0]


@pytest.mark.parametrize("table", [None, torch.zeros(1, 1, dtype=torch.int32)])
def test_one_selection_serves_every_length_of_a_dense_cache(plugin, monkeypatch, table):
    paged = plugin(DECODE, "paged", Priority.PLUGIN + 1, traits={"page_size": {64}})
    calls = plugin(DECODE, features={"dense_cache"})
    for length in 1, 2, 3, 63, 64, 65:
        cache, lengths = torch.ones(1, 2, length, 16).transpose(1, 2), torch.tensor([length], dtype=torch.int32)
        tk.mha_decode_with_kvcache(torch.ones(1, 4, 16), cache, cache, table, lengths, length, 1)
        monkeypatch.setattr(plan, "Selector", None)
    assert (len(paged), len(calls)) == (0, 6)


def test_a_paged_cache_keeps_its_kernel_while_its_table_has_one_column(plugin):
    calls = plugin(DECODE, traits={"page_size": {4}})
    call(DECODE, width=1)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("mode", "traits"),
    [
        (PREFILL, {"head_dim": 16, "gqa_ratio": 2, "graph_capture": False}),
        (EXTEND, {"head_dim": 16, "gqa_ratio": 2, "page_size": 4, "is_causal": False, "graph_capture": False}),
        (DECODE, {"head_dim": 16, "gqa_ratio": 2, "page_size": 4, "q_len": 2}),
        (MLA_PREFILL, {"qk_head_dim": 16, "v_head_dim": 8, "gqa_ratio": 2, "is_causal": True, "graph_capture": False}),
        (MLA_DECODE, {"num_q_heads": 4, "qk_nope_head_dim": 8, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "q_len": 2}),
        (MERGE, {"head_dim": 16}),
    ],
)
def test_the_geometry_is_requested_as_traits(plugin, mode, traits):
    others = [plugin(mode, name, Priority.PLUGIN + 1, traits={name: {99}}) for name in traits]
    calls = plugin(mode, traits={name: {value} for name, value in traits.items()})
    call(mode)
    assert calls and not any(others)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [PREFILL, EXTEND, MLA_PREFILL])
def test_a_kernel_that_reads_the_host_stays_out_of_graphs(plugin, device, mode):
    eager, captured = plugin(mode, "eager", Priority.PLUGIN + 1, traits={"graph_capture": {False}}), plugin(mode)
    call(mode, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(mode, device=device)
    call(mode, device=device)
    assert (len(eager), len(captured)) == (2, 1)


@pytest.mark.parametrize("mode", MODES)
def test_a_repeated_call_follows_overrides_and_objectives(plugin, simulate, mode):
    simulate("cpu")
    calls = plugin(mode)
    call(mode)
    for block in kernel_override("attention", mode, "reference"), kernel_objective("determinism"):
        with block:
            call(mode)
    call(mode, solution="reference")
    call(mode, override=f"torch_{mode.removesuffix('_with_kvcache')}")
    assert len(calls) == 1
    call(mode)
    assert len(calls) == 2


@pytest.mark.parametrize("mode", MODES)
def test_one_selection_serves_every_batch_length_and_table_width_of_a_shape_class(plugin, monkeypatch, mode):
    calls = plugin(mode)
    call(mode, batch=32, length=32)
    monkeypatch.setattr(plan, "Selector", None)
    for n in range(17, 32):
        call(mode, batch=n, length=n + 1, width=n + 2)
    assert len(calls) == 16


def test_a_growing_max_seqlen_k_needs_no_new_plan_and_is_recorded(plugin, monkeypatch, tmp_path):
    plugin(DECODE)
    q, cache = torch.ones(1, 4, 16), torch.ones(3, 4, 2, 16)
    batch = q, cache, cache, torch.zeros(1, 3, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    tk.mha_decode_with_kvcache(*batch, 1, 1)
    monkeypatch.setattr(plan.Plan, "__init__", None)
    with shape_capture(tmp_path / "shapes.json"):
        for most in 5, 9, 99:
            tk.mha_decode_with_kvcache(*batch, most, 1)
    assert sorted(record.shape_params["kv_len"] for record in read_shapes(tmp_path / "shapes.json")) == [5, 9, 12]


@pytest.mark.parametrize("mode", MODES)
def test_shapes_are_recorded_without_reading_a_tensor(plugin, tmp_path, mode):
    heads, paged = {"num_q_heads": 4, "num_kv_heads": 2}, {"q_len": 2, "kv_len": 6, "page_size": 4}
    expected = {
        PREFILL: {**heads, "seq_len": 6, "head_dim": 16},
        EXTEND: {**heads, **paged, "head_dim": 16, "is_causal": 0},
        DECODE: {**heads, **paged, "head_dim": 16, "kv_len": 12},  # the table's capacity, not the context limit
        MLA_PREFILL: {**heads, "q_len": 2, "kv_len": 6, "qk_head_dim": 16, "v_head_dim": 8, "is_causal": 1},
        MLA_DECODE: {**paged, "num_q_heads": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 4},
        MERGE: {"num_heads": 4, "head_dim": 16},
    }[mode]
    plugin(mode)
    with shape_capture(tmp_path / "shapes.json"):
        for batch in 2, 5, 2:
            call(mode, batch, device="meta")  # a meta tensor has no values to read
    sizes = [{"tokens": 2 * batch} if mode == MERGE else {"batch": batch} for batch in (2, 5)]
    records = read_shapes(tmp_path / "shapes.json")
    assert [(r.mode, r.kernel_name, r.count) for r in records] == [(mode, "spy", 2), (mode, "spy", 1)]
    assert [r.shape_params for r in records] == [expected | size for size in sizes]


def test_a_tracing_tool_can_replace_the_profiling_scope(plugin, monkeypatch):
    scopes = []
    plugin(DECODE)
    monkeypatch.setattr(attention, "kernel_scope", lambda *args, **shape: scopes.append((args, shape)) or nullcontext())
    call(DECODE, batch=3)
    ((args, shape),) = scopes
    assert args == ("attention", DECODE, torch.float32) and (shape["kernel_name"], shape["batch"]) == ("spy", 3)


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "mi300x"])
def test_mha_plan_asks_for_a_fast_prefill_kernel_that_fits(plugin, simulate, gpu):
    def plan(dtype=torch.float32, head_dim=128, **options):
        return tk.mha_plan(dtype, head_dim, **options)["extend_mode"]

    simulate(gpu)
    plugin(PREFILL, "slow", Priority.PERFORMANT - 1)
    assert plan() == "prewrite"
    traits = dict.fromkeys(["sliding_window", "support_logit_cap", "support_sinks", "return_lse"], frozenset({False}))
    nvidia = CapabilityRequirement(vendors=frozenset({"nvidia"}))
    calls = plugin(PREFILL, "fast", Priority.PERFORMANT, capability=nvidia, traits=traits | {"head_dim": {128}})
    assert plan() == plan(solution="fast") == ("prewrite" if gpu == "mi300x" else "postwrite")
    misfits = [{"window_left": 0}, {"logit_cap": 30.0}, {"sinks": torch.ones(4)}, {"return_lse": True}]
    misfits += [{"head_dim": 64}, {"solution": "slow"}, *({"dtype": dtype} for dtype in formats.FP8_DTYPES)]
    featured = [{"is_causal": False}, {"is_causal": False, "window_right": 8}, {"v_head_dim": 64}]
    assert {plan(**misfit) for misfit in [*misfits, *featured, {"dtype": formats.E5M2}]} == {"prewrite"}
    plugin(PREFILL, "full", Priority.PERFORMANT, features=FEATURES[PREFILL])
    assert {plan(**options) for options in featured} == {"postwrite"}
    assert not calls


@pytest.mark.parametrize("platform", ["cpu", "h100", "mi355x"])
def test_mha_plan_does_not_count_the_portable_kernels_as_fast(simulate, platform):
    simulate(platform)
    assert tk.mha_plan(torch.bfloat16, 128, solution="triton") == {"extend_mode": "prewrite"}
