"""The attention definitions pass what right hardware does, and fail each planted fault."""

import itertools
import json
import math
from functools import partial

import pytest
import torch

import tokenspeed_kernel
from tokenspeed_kernel.benchmark.throughput import ThroughputCalculator
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.attention import batch, problem, reference, runners
from tokenspeed_kernel.numerics.attention.exact import evaluate
from tokenspeed_kernel.numerics.attention.merge import torch_attn_merge_state
from tokenspeed_kernel.numerics.attention.problem import (
    MERGE,
    MHA_DECODE,
    MHA_EXTEND,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
)
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel, make_inputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.harness.classes import call_of, class_of, explain_call
from tokenspeed_kernel.ops.attention.formats import ROLES, output_dtype, signature
from tokenspeed_kernel.ops.attention.traits import FEATURES
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, register_kernel

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
MODES = [MHA_PREFILL, MHA_EXTEND, MHA_DECODE, MLA_PREFILL, MLA_DECODE]
CPU, H100 = builtin_platform("cpu"), builtin_platform("h100")
GEOMETRY = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 128, "page_size": 16}

pytestmark = pytest.mark.usefixtures("planting")


def plant(mode, impl, q_dtype=BF16, kv_dtype=None, **declared):
    formats = signature(mode, q_dtype, kv_dtype)
    register_kernel("attention", mode, name="planted", solution="planted", signatures={formats}, **declared)(impl)
    return KernelRegistry.get().get_by_name("planted"), formats


def results(spec, formats):
    cases = get_definition("attention", spec.mode).cases(spec, formats, CPU)
    return (check_kernel(spec, formats, case, device="cpu") for case in cases)


def flash(fault=None, split=32, **call):
    """Attention as GPUs compute it, with every rounding that the bound allows, or with one fault."""
    for name in call.keys() & batch.OFFSETS:
        offsets = call[name].clamp(0, len(call["k" if name.endswith("kv") else "q"]))
        call[name] = offsets if fault == "follows falling offsets" else offsets.cummax(0).values
    q, rows = call["q"].flatten(0, -3), batch.query_rows(call)
    stored, out_dtype = batch.keys_and_values(call), output_dtype(q.dtype)
    p_dtype = FP8 if fault == "FP8 weights" else FP16 if q.dtype == FP8 else q.dtype
    call["v_scale"] = call["k_scale"] if "kv_cache" in call else call["v_scale"]
    absent = {
        "sinks": None,
        "logit_cap": 0.0,
        "window_left": -1,
        "is_causal": True,
        "softmax_scale": q.shape[2] ** -0.5,
    }
    call |= {name: absent.get(name) for name in [*absent, *problem.SCALES] if fault == f"ignores {name}"}
    q_scale, k_scale, v_scale = (1.0 if call[name] is None else float(call[name]) for name in problem.SCALES)
    cap, window = call["logit_cap"], call["window_left"]
    if fault == "window 0 is off":
        window = window or -1
    sinks = torch.full(q.shape[1:2], -math.inf) if call["sinks"] is None else call["sinks"].float()
    out, lse = torch.zeros(*q.shape[:2], stored[1].shape[-1]), sinks.repeat(len(q), 1)

    for request, (own, keys) in enumerate(zip(rows, batch.key_rows(call), strict=True)):
        length = len(keys)
        if fault == "trusts the hint":
            length = min(length, call.get("max_seqlen_k") or call.get("max_seqlen_kv") or call["max_seqlen"])
        if fault == "cuts a length to the table":
            length = min(length, call["page_table"].shape[1] * stored[0].shape[1])
        if not own or not length:
            continue
        first = max(0, length - len(own) - window - (fault == "wide window")) if window >= 0 else 0
        end = length + (-length % stored[0].shape[1] if fault == "reads whole pages" else 0)
        if fault == "reads freed pages":
            first = 0
        index, (missing,) = batch.key_index(call, [request], range(first, end))
        k, v = (part[index][0].float().masked_fill(missing[:, None, None], 0.0) for part in stored)
        heads = torch.arange(q.shape[1])
        heads = heads % k.shape[1] if fault == "interleaves heads" else heads // (q.shape[1] // k.shape[1])
        scores = torch.einsum("qhd,khd->qhk", q[own.start : own.stop].float(), k[:, heads])
        scores *= call["softmax_scale"] * q_scale * k_scale
        if cap:
            scores = cap * (scores / cap).tanh().half().float()

        position, key = torch.arange(length - len(own), length)[:, None], torch.arange(first, end)
        visible = (key < length - (fault == "drops the last key")) & (key >= (fault == "drops the first key"))
        visible = visible & ((key <= position + (fault == "sees the next key")) | (not call.get("is_causal", True)))
        visible &= ~missing | (fault == "sees missing keys as zeros")
        if window >= 0:
            visible &= position - key <= window + (fault == "wide window") - (fault == "narrow window")
        scores = scores.masked_fill(~visible[:, None], -math.inf)

        step = split + len(rows) if fault == "splits by batch" else split
        parts, lses = [], []
        for part, values in zip(scores.split(step, dim=-1), v[:, heads].split(step), strict=True):
            peak = part.amax(dim=-1, keepdim=True).nan_to_num(neginf=0.0) * (fault != "no maximum")
            weights = (part - peak).exp().to(p_dtype).float()
            total = weights.sum(dim=-1, keepdim=True)
            parts.append((torch.einsum("qhk,khd->qhd", weights, values) / total.clamp_min(1e-30)).to(out_dtype))
            lses.append((peak + total.log())[..., 0])
        lses = torch.stack(lses)
        merged = lses.logsumexp(dim=0).logaddexp(sinks + math.log(len(lses)) * (fault == "a sink in each split"))
        shares = (lses - merged.nan_to_num(neginf=0.0)).exp()[..., None]
        out[own.start : own.stop] = (torch.stack(parts) * shares).sum(dim=0).to(out_dtype).float() * v_scale
        lse[own.start : own.stop] = merged

    if fault == "NaN without keys":
        out[lse == -math.inf] = math.nan
    if fault == "shares a NaN":
        out += 0 * out.sum()
    lse = {"base-2 LSE": lse / math.log(2), "finite empty LSE": lse.clamp_min(-5e4)}.get(fault, lse)
    out = out.to(out_dtype).view(*call["q"].shape[:-1], -1)
    if "out" in call and fault != "ignores out":
        out = call["out"].copy_(out)
    return (out, lse.view(out.shape[:-1])) if call["return_lse"] else out


@pytest.mark.parametrize(
    ("mode", "dtypes"),
    [*itertools.product(MODES, [(BF16,), (FP16,), (FP8,)]), *itertools.product(problem.PAGED, [(FP16, FP8)])],
    ids=str,
)
def test_every_rounding_of_a_right_kernel_is_allowed(mode, dtypes):
    for result in results(*plant(mode, flash, *dtypes, features={"out"}, tags={"determinism"})):
        assert result.status is Status.PASSED, (result.case.label, result.reason)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("values", ["peaked", "gentle", "flat"])
@pytest.mark.parametrize("split", [256, 8192])
def test_they_are_allowed_over_thousands_of_keys(dtype, values, split):
    case = Case(GEOMETRY | {"batch": 1, "q_len": 4, "kv_len": 4100, "values": values, "return_lse": True})
    result = check_kernel(*plant(MHA_DECODE, partial(flash, split=split), dtype), case, device="cpu")
    assert result.status is Status.PASSED
    assert result.error_share < 0.75


FAULTS = [
    *(f"ignores {name}" for name in ("softmax_scale", "q_scale", "k_scale", "sinks", "logit_cap", "window_left")),
    *("drops the last key", "drops the first key", "sees the next key"),
    *("wide window", "narrow window", "window 0 is off"),
    *("base-2 LSE", "finite empty LSE", "NaN without keys", "no maximum", "a sink in each split"),
    *("trusts the hint", "shares a NaN", "splits by batch", "FP8 weights"),
]
FAULTS_OF_SOME = {
    "ignores v_scale": [MHA_PREFILL, MHA_EXTEND, MHA_DECODE, MLA_PREFILL],
    "ignores is_causal": [MHA_EXTEND, MLA_PREFILL],
    "ignores out": [MLA_PREFILL, MLA_DECODE],
    "interleaves heads": [MHA_PREFILL, MHA_EXTEND, MHA_DECODE],
    "reads whole pages": problem.PAGED,
    "reads freed pages": problem.PAGED,
    "sees missing keys as zeros": problem.PAGED,
    "cuts a length to the table": problem.PAGED,
    "follows falling offsets": [MHA_PREFILL, MHA_EXTEND, MLA_PREFILL],
}


@pytest.mark.parametrize(
    ("fault", "mode"),
    [*itertools.product(FAULTS, MODES), *((fault, mode) for fault, modes in FAULTS_OF_SOME.items() for mode in modes)],
)
def test_a_planted_fault_fails(fault, mode):
    kernel = plant(mode, partial(flash, fault), features={"out"}, tags={"determinism"})
    assert any(result.status is Status.FAILED for result in results(*kernel))


def mishandled(fault, mode, **call):
    """The reference, with one feature read wrongly."""
    name = fault.split()[-1]
    for key, value in list(call.items()):
        if fault == f"ignores {key}" and not (mode == MHA_EXTEND and key == "is_causal"):
            del call[key]
        elif fault == f"adds 1 to {key}":
            call[key] = value + 1
        elif not isinstance(value, torch.Tensor):
            continue
        elif fault == f"wraps {key}":
            call[key] = value.int()
        elif key == name and fault.startswith("takes the first") and value.numel() > 1:
            call[key] = value[:1].expand(value.shape)
    if fault == "windows a tree by index" and "tree_mask" in call and (window := call["window_left"]) >= 0:
        call["tree_mask"] = call["tree_mask"].triu(-window)
    return getattr(reference, f"torch_{mode.removesuffix('_with_kvcache')}")(**call)


CACHED = [MHA_EXTEND, MHA_DECODE]
FAULTS_IN_FEATURES = {
    "ignores is_causal": [MHA_PREFILL, MHA_DECODE],
    **dict.fromkeys(["ignores window_right", "adds 1 to window_right"], (MHA_PREFILL, *CACHED)),
    **dict.fromkeys(["ignores cache_leftpad", "adds 1 to cache_leftpad", "wraps cache_leftpad"], CACHED),
    **dict.fromkeys(["ignores tree_mask", "windows a tree by index"], (MHA_DECODE,)),
    **dict.fromkeys(["wraps page_table", "wraps cache_seqlens"], problem.PAGED),
    **dict.fromkeys(["takes the first k_scale", "takes the first v_scale"], (MHA_PREFILL, *CACHED, MLA_PREFILL)),
    "wraps cu_seqlens": [MHA_PREFILL],
    "wraps cu_seqlens_q": [MHA_EXTEND, MLA_PREFILL],
}


@pytest.mark.parametrize(("fault", "mode"), [(f, mode) for f, modes in FAULTS_IN_FEATURES.items() for mode in modes])
def test_a_planted_fault_in_a_feature_fails(fault, mode):
    kernel = plant(mode, partial(mishandled, fault, mode), features=FEATURES[mode])
    assert any(result.status is Status.FAILED for result in results(*kernel))


@pytest.mark.parametrize("q_dtype", [BF16, FP8], ids=str)
def test_an_fp8_cache_does_not_excuse_fp8_weights(q_dtype):
    checked = results(*plant(MHA_DECODE, partial(flash, "FP8 weights"), q_dtype, FP8))
    assert any(result.status is Status.FAILED for result in checked)


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
@pytest.mark.parametrize(
    ("fault", "window_left"),
    [
        *[("drops the last key", -1), ("drops the first key", -1), ("sees the next key", -1)],
        *[("wide window", 4095), ("narrow window", 4095)],
    ],
)
def test_one_wrong_key_among_thousands_shows_in_the_output(fault, window_left, dtype):
    case = Case(GEOMETRY | {"batch": 1, "q_len": 2, "kv_len": 5000, "window_left": window_left})
    result = check_kernel(*plant(MHA_DECODE, partial(flash, fault, 8192), dtype), case, device="cpu")
    assert result.error_share > 3


def faulty_merge(fault, out_a, lse_a, out_b, lse_b, lse_scale_log2, inplace, enable_pdl):
    if fault == "ignores the base":
        lse_scale_log2 = math.log2(math.e)
    if fault == "ignores strides":
        out_b = out_b.as_strided(out_b.shape, torch.empty(out_b.shape).stride()) if 0 not in out_b.stride() else out_b
    spoilt = 0 * out_b if fault == "multiplies an empty side by 0" else 0
    if fault == "no maximum":
        spoilt = 0 * lse_b.exp()[..., None].to(out_b.dtype)
    inplace = {"never in place": False, "always in place": 0 not in out_a.stride()}.get(fault, inplace)
    out, lse = torch_attn_merge_state(out_a, lse_a, out_b, lse_b, lse_scale_log2, inplace)
    if fault == "NaN from two empty states":
        out[lse == -math.inf] = math.nan
    return out.add_(spoilt).mul_(1.01 if fault == "1% high" else 1), lse


@pytest.mark.parametrize(
    "fault",
    [
        *(None, "ignores the base", "ignores strides", "multiplies an empty side by 0", "no maximum"),
        *("never in place", "always in place", "NaN from two empty states", "1% high"),
    ],
)
def test_a_merge_fails_exactly_when_it_has_a_fault(fault):
    statuses = {result.status for result in results(*plant(MERGE, partial(faulty_merge, fault)))}
    assert Status.FAILED in statuses if fault else statuses == {Status.PASSED}


def specialisation(mode, case):
    """What a compiler may tell apart: all but lengths, hints, values, and aligned strides other than a key's."""
    params = case.params
    sizes = tuple(params[key] for key in problem.GEOMETRY[mode])
    given = tuple(key in params for key in (*problem.SCALES, "window_left", "logit_cap"))
    flags = tuple(params.get(key) for key in ("return_lse", "sinks", "tensor_scales", "is_causal"))
    queries = params.get("q_len") if mode in problem.DECODES else None
    layout = case.layouts.get(ROLES[mode][1]) if not case.name.endswith("_cache axis 0") else None
    layout = layouts.heads_first if case.name.endswith("axis -2") else layout
    return sizes, given, flags, queries, layout, params.get("softmax_scale", 1) > 0


def is_of_a_further_kind(mode, case):
    """It needs a feature, or has the sizes of a large head or of a dense cache."""
    sizes = case.params.get("head_dim", 0) > 256 or case.params.get("page_size") == 0
    return sizes or problem.features(mode, case.params) - {"out"}


def further_specialisation(mode, case):
    """Windows and causality are numbers to a kernel."""
    params = {key: value for key, value in case.params.items() if not key.startswith("window") and key != "is_causal"}
    keys = "v_head_dim", "index_dtype", "head_scales", "dense_cache", "cache_leftpad", "tree_mask"
    return specialisation(mode, Case(params, name=case.name, layouts=case.layouts)), *map(params.get, keys)


@pytest.mark.parametrize("names", [("bf16", "fp16", "fp8"), ("fp8", "bf16-fp8kv")], ids=["16-bit", "only FP8"])
@pytest.mark.parametrize("mode", MODES)
def test_a_gpu_kernel_is_compiled_few_times(mode, names):
    definition = get_definition("attention", mode)
    formats = {name: found for name, found in definition.formats(H100).items() if name in names}
    declared = {"features": {"out", *FEATURES[mode]}, "tags": {"determinism"}, "signatures": set(formats.values())}
    register_kernel("attention", mode, name="planted", solution="planted", **declared)(flash)
    spec = KernelRegistry.get().get_by_name("planted")
    for name, found in formats.items():
        cases = definition.cases(spec, found, H100)
        usual = [case for case in cases if not is_of_a_further_kind(mode, case)]
        assert len({specialisation(mode, case) for case in usual}) <= (25 if name == "bf16" else 8), name
        with_further, without = ({further_specialisation(mode, case) for case in each} for each in (cases, usual))
        assert len(with_further - without) <= (12 if name == "bf16" else 3), name


def test_a_narrow_kernel_meets_the_hazards_at_its_own_sizes():
    traits = {"head_dim": {64}, "page_size": {32}, "gqa_ratio": {8}, "return_lse": {False}, "graph_capture": {False}}
    spec, formats = plant(MHA_EXTEND, flash, traits=traits)
    cases = get_definition("attention", MHA_EXTEND).hazards(spec, formats, H100)
    assert not any(case_misfits(spec, formats, case) for case in cases)
    names = {case.name for case in cases}
    assert names >= {"NaN request", "1100 requests", "strided", "past 2^31 in k_cache axis 0", "every option"}
    assert not any("graph" in name for name in names)


def small_call(mode, **options):
    spec, formats = plant(mode, flash)
    definition = get_definition("attention", mode)
    case = next(case for case in definition.hazards(spec, formats, CPU) if case.name == "NaN request")
    case = Case(case.params | options)
    return make_inputs(spec, formats, case, device="cpu"), definition.cost(formats, case.params)


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_is_captured_on_a_valid_call_with_another_answer(mode):
    inputs, _ = small_call(mode)
    before, _ = evaluate(inputs)
    after, _ = evaluate(runners.reverse_requests(inputs))
    assert after.isfinite().all()
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("window_left", [-1, 0, 2])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in MODES),
        (MHA_EXTEND, {"is_causal": False}),
        (MHA_PREFILL, {"window_right": 1, "v_head_dim": 8}),
        (MHA_EXTEND, {"cache_leftpad": True}),
        (MHA_DECODE, {"q_len": 6, "window_right": 1, "cache_leftpad": True}),
    ],
)
def test_flops_count_the_visible_scores(mode, options, window_left):
    inputs, cost = small_call(mode, values="flat", window_left=window_left, **options)
    out, lse = evaluate(inputs)
    assert cost.flops == round(float(lse.exp().sum())) * 2 * (inputs["q"].shape[-1] + out.shape[-1])


def test_bytes_count_each_visible_key_once_at_its_own_size():
    shape = {"batch": 2, "kv_len": 1000, "num_q_heads": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    shape |= {"page_size": 64, "window_left": 99, "max_seqlen_k": 131072}
    cost = get_definition("attention", MLA_DECODE).cost(signature(MLA_DECODE, BF16, FP8), shape)
    assert cost.operand_bytes == {"q": 32 * 576 * 2, "kv_cache": 200 * 576, "page_table": 16, "out": 32 * 512 * 2}


def test_a_throughput_still_takes_the_other_names_of_sizes():
    shape = {"batch_size": 1, "max_seq_len": 2, "heads": 4, "head_dim": 8}
    rates = partial(ThroughputCalculator.compute, "attention", MHA_DECODE, shape, 1.0, dtype=BF16)
    assert rates(signature=signature(MHA_DECODE, BF16)) == rates() != (None, None)


@pytest.mark.parametrize("mode", [*MODES, MERGE])
def test_a_captured_shape_can_be_explained_verified_and_timed(mode, tmp_path, capfd):
    definition, formats = get_definition("attention", mode), signature(mode, BF16)
    spec = KernelRegistry.get().get_by_name(f"torch_{mode.removesuffix('_with_kvcache')}")
    shape = definition.standard_shapes(CPU)[0]
    withheld = {MHA_EXTEND: {"cu_seqlens_kv": None}, MLA_DECODE: {"qk_nope_head_dim": 128, "qk_rope_head_dim": 16}}
    inputs = make_inputs(spec, formats, Case(shape), device="cpu") | withheld.get(mode, {})
    with shape_capture(tmp_path / "shapes.json"):
        getattr(tokenspeed_kernel, mode)(**inputs, solution="reference")
    (record,) = read_shapes(tmp_path / "shapes.json")
    assert record.shape_params.items() >= shape.items()

    case = ["--format", "bf16", "--platform", "cpu", "--shapes", json.dumps(dict(record.shape_params))]
    for command in ["explain", definition.name], ["verify", spec.name], ["bench", definition.name]:
        with tokenspeed_kernel.selection.kernel_override("attention", mode, spec.name):
            assert main([*command, *case]) == 0, capfd.readouterr()


@pytest.mark.parametrize(
    "options",
    [
        {"window_right": 1},
        {"is_causal": False},
        {"v_head_dim": 64},
        {"k_scale": 0.5, "head_scales": "head"},
        {"page_size": 0},
        {"page_size": 0, "dense_cache": True},
        {"cache_leftpad": True},
        {"tree_mask": True},
    ],
    ids=str,
)
def test_a_call_with_a_feature_is_explained_and_can_be_tuned(options):
    definition, formats = get_definition("attention", MHA_DECODE), signature(MHA_DECODE, BF16)
    load_builtin_kernels()
    params = GEOMETRY | {"page_size": 64, "batch": 2, "q_len": 4, "kv_len": 99} | options
    decision = explain_call(definition, formats, params, platform=H100)
    assert decision.features == definition.features(params)
    assert decision.selected == "triton_mha_decode_balanced"
    shape = class_of(definition, formats, params)
    remade = call_of(definition, formats, {**shape.batch, **shape.sizes}, shape.options, H100)
    assert class_of(definition, formats, remade) == shape


@pytest.mark.parametrize("mode", [*MODES, MERGE])
def test_explain_needs_only_the_op(mode, capfd):
    assert main(["explain", f"attention.{mode}", "--platform", "h100"]) == 0
    assert max(map(len, capfd.readouterr().out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_q_heads": 3}, "no multiple of num_kv_heads"),
        ({"kv_len": 8}, "both 'kv_len' and 'kv_lens'"),
        ({"kv_lens": [4, -1]}, "none negative"),
        ({"kv_lens": [0]}, "no queries or no keys"),
        ({"batch": 1}, "2 lengths for a batch of 1"),
        ({"window_left": -2}, "at least -1"),
        ({"logit_cap": -1}, "must not be negative"),
        ({"sinks": True}, "not a dtype"),
        ({"dense_cache": True}, "needs page_size=0"),
        ({"is_causal": True, "window_right": 1}, "needs is_causal=false"),
        ({"is_causal": False, "tree_mask": True}, "needs is_causal=true"),
        ({"index_dtype": "int16"}, "must be one of"),
        ({"out": True}, "unknown shape keys"),
    ],
)
def test_a_bad_shape_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        problem.parse(MHA_DECODE, GEOMETRY | {"kv_lens": [4, 9]} | change)


def test_a_short_list_of_lengths_repeats_its_last_entry():
    assert problem.parse(MHA_DECODE, GEOMETRY | {"batch": 4, "kv_lens": [900, 7]}).kv_lens == [900, 7, 7, 7]
