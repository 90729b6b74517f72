"""The mixture-of-experts definitions pass what right hardware does, and fail each planted fault."""

import json
import math
from functools import partial

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.benchmark.timing import cold_copies
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel, make_inputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.moe import reference, routers
from tokenspeed_kernel.numerics.runners import map_tensors, tensors
from tokenspeed_kernel.ops.moe.formats import WEIGHT_DTYPES, router_signature, signature
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, SILU, Routing, correction_bias_of, layer_of
from tokenspeed_kernel.ops.quantization.microscaling import pack_e2m1, unpack_e2m1
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.profiling import read_shapes, shape_capture
from tokenspeed_kernel.registry import KernelRegistry, register_kernel

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
CPU, H100 = builtin_platform("cpu"), builtin_platform("h100")
SHAPE = {"tokens": 5, "num_experts": 4, "top_k": 2, "hidden_size": 160, "intermediate_size": 96}
GPT_OSS = {"alpha": 1.702, "limit": 7.0, "beta": 1.0, "interleaved": True, "bias": "bf16"}
BOTH_MODES = {"kernel_routing", "precomputed_topk"}

pytestmark = pytest.mark.usefixtures("planting")


def plant(impl, weight_dtype="unquant", rounding="input", dtype=BF16, traits=(), **declared):
    traits = {"weight_dtype": weight_dtype, "activation_rounding": rounding, "routing_mode": BOTH_MODES, **dict(traits)}
    formats = {"signatures": signature(dtype), "traits": traits}
    register_kernel("moe", "apply", name="planted", solution="planted", **formats, **declared)(impl)
    return KernelRegistry.get().get_by_name("planted")


def check(spec, case):
    (formats,) = spec.format_signatures
    return check_kernel(spec, formats, case if isinstance(case, Case) else Case(case), device="cpu")


def results(spec, *, interpreter=False):
    """With `interpreter`, only the few cases that a Triton kernel meets without a GPU."""
    (formats,) = spec.format_signatures
    seen_as = attrs.evolve(spec, capability=TRITON) if interpreter else spec
    return (check(spec, case) for case in get_definition("moe", spec.mode).hazards(seen_as, formats, CPU))


def assert_caught(spec, **which):
    verdict = next((r for r in results(spec, **which) if r.status is not Status.PASSED), None)
    assert verdict and verdict.status is Status.FAILED, verdict


def in_groups(values, size, convert):
    return torch.cat([convert(group, group.abs().amax(1, keepdim=True)) for group in values.split(size, 1)], 1)


def through_fp8(values, _, power_of_two=False):
    def convert(group, largest):
        scale = largest.clamp_min(1e-10) / 448
        scale = scale.log2().ceil().exp2() if power_of_two else scale
        return (group / scale).to(FP8).float() * scale

    return in_groups(values, 128, convert)


def through_fp4(values, input_scale):
    def convert(group, largest):
        scale = (largest / 6 / input_scale).clamp_max(448).to(FP8).float() * input_scale
        return unpack_e2m1(pack_e2m1(group / scale)) * scale

    return in_groups(values, 16, convert)


QUANTIZERS = {"input": lambda values, _: values, "fp8": through_fp8, "fp4": through_fp4}


def model(*, x, w, router_logits, topk_weights, topk_ids, do_finalize, quantize=QUANTIZERS["input"], **_):
    """A kernel that makes every rounding that the bound allows."""
    layer = layer_of(w)
    if topk_ids is None:
        topk_weights, topk_ids = routers.reference_routes(router_logits, layer.routing, correction_bias_of(w))

    def project(rows, name, expert):
        matrix, bias = reference._matrix(w, layer, name, expert), getattr(w, f"{name}_weight_bias", None)
        matrix = matrix.to(x.dtype) if layer.weight_dtype in ("fp8", "int4", "int8") else matrix
        scale = getattr(w, f"{name}_input_scale")[expert].max() if layer.weight_dtype == "nvfp4" else None
        product = quantize(rows.float(), scale) @ matrix.float().T
        return (product if bias is None else product + bias[expert]).to(x.dtype).float()

    ids = topk_ids.flatten().long() - layer.first_expert
    present = (ids >= 0) & (ids < layer.local_experts)
    rows = x.new_empty(len(ids), layer.hidden)
    for expert in ids[present].unique().tolist():
        (routes,) = torch.where(ids == expert)
        h = reference._activate(project(x[routes // layer.routing.top_k], "w13", expert), layer)
        rows[routes] = project(h.to(x.dtype), "w2", expert).to(x.dtype)
    if not do_finalize:
        return rows.flip(0), topk_weights.float(), torch.arange(len(ids)).flip(0).where(present, -1).int()
    weighted = (rows.float() * topk_weights.reshape(-1, 1)).where(present[:, None], 0.0)
    return weighted.view(len(x), -1, layer.hidden).sum(1).to(x.dtype)


RIGHT = [
    *((name, "input", QUANTIZERS["input"]) for name in WEIGHT_DTYPES),
    ("fp8", "fp8", through_fp8),
    ("mxfp4", "fp8", partial(through_fp8, power_of_two=True)),
    ("nvfp4", "fp4", through_fp4),
]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("weight_dtype", "rounding", "quantize"), RIGHT)
def test_a_kernel_that_makes_every_rounding_passes_without_much_room(weight_dtype, rounding, quantize, dtype):
    spec = plant(partial(model, quantize=quantize), weight_dtype, rounding, dtype)
    found = list(results(spec, interpreter=dtype == FP16))
    assert [(r.case.label, r.reason) for r in found if r.status is not Status.PASSED] == []
    assert 0.25 < max(r.error_share for r in found) < 0.8


def with_layer(change):
    def fault(call):
        setattr(call["w"], LAYER_ATTRIBUTE, change(layer_of(call["w"])))

    return fault


def with_setting(part, **values):
    return with_layer(lambda layer: attrs.evolve(layer, **{part: attrs.evolve(getattr(layer, part), **values)}))


def with_tensor(name, change):
    def fault(call):
        call.update(map_tensors(call, lambda found, tensor: change(tensor) if found == name else tensor))

    return fault


def on_bytes(change):
    return lambda tensor: change(tensor.view(torch.uint8)).view(tensor.dtype)


def swapped_halves(call):
    w, layer = call["w"], layer_of(call["w"])
    for name in "w13_weight", "w13_weight_scale", "w13_weight_scale_inv", "w13_weight_scale_2", "w13_weight_bias":
        if not layer.interleaved and hasattr(w, name):
            setattr(w, name, torch.cat(getattr(w, name).chunk(2, 1)[::-1], 1))


def dropped_route(call):
    if call["topk_ids"] is None:
        layer = layer_of(call["w"])
        routes = routers.reference_routes(call["router_logits"], layer.routing, correction_bias_of(call["w"]))
        call["topk_weights"], call["topk_ids"] = routes
    call["topk_ids"] = call["topk_ids"].clone()
    call["topk_ids"][-1, -1] = -1


def silu_for_gelu(layer):
    return attrs.evolve(layer, activation=SILU) if layer.activation.function == "gelu_tanh" else layer


def with_scaling(**values):
    return with_layer(lambda layer: attrs.evolve(layer, scalings=[each._replace(**values) for each in layer.scalings]))


def without_last_column(tensor):
    return tensor.index_fill(-1, torch.tensor(tensor.shape[-1] - 1), 0)


ANY_FORMAT = {
    "gate and up swapped": swapped_halves,
    "interleaving ignored": with_layer(partial(attrs.evolve, interleaved=False)),
    "alpha ignored": with_setting("activation", alpha=1.0),
    "beta ignored": with_setting("activation", beta=0.0),
    "limit ignored": with_setting("activation", limit=math.inf),
    "first bias ignored": with_tensor("w.w13_weight_bias", torch.zeros_like),
    "second bias ignored": with_tensor("w.w2_weight_bias", torch.zeros_like),
    "routed scale ignored": with_setting("routing", scale=1.0),
    "always normalized": with_setting("routing", normalize=True),
    "groups ignored": with_setting("routing", groups=1, chosen_groups=1),
    "correction bias ignored": with_tensor("w.routing_config.correction_bias", torch.zeros_like),
    "rank ignored": with_layer(partial(attrs.evolve, first_expert=0)),
    "one token's last expert dropped": dropped_route,
    "-1 taken for an expert": with_tensor("topk_ids", lambda ids: ids.where(ids != -1, 7)),
    "ids cut to 32 bits": with_tensor("topk_ids", lambda ids: ids.int()),
    "last channel of h dropped": with_tensor("w.w2_weight", on_bytes(without_last_column)),
    "NaN reaches other rows": with_tensor("x", lambda x: x + 0 * x.sum()),
}
NIBBLES = on_bytes(lambda codes: codes >> 4 | codes << 4)
NEXT_BLOCK = on_bytes(lambda scales: scales.roll(1, -1))
FAULTS = [
    *((name, "unquant", "input", fault) for name, fault in ANY_FORMAT.items()),
    *((name, "fp8", "fp8", fault) for name, fault in ANY_FORMAT.items()),
    ("the next block's scale", "fp8", "fp8", with_tensor("w.w13_weight_scale_inv", lambda scales: scales.roll(1, 2))),
    ("the next rows' scale", "fp8", "fp8", with_tensor("w.w2_weight_scale_inv", lambda scales: scales.roll(1, 1))),
    ("gate's scales for up", "fp8", "fp8", with_tensor("w.w13_weight_scale_inv", lambda s: s[:, :1].expand_as(s))),
    ("15% high", "fp8", "fp8", with_tensor("w.w2_weight_scale_inv", lambda scales: scales * 1.15)),
    ("2% high", "fp8", "input", with_tensor("w.w2_weight_scale_inv", lambda scales: scales * 1.02)),
    ("FP8 activations undeclared", "fp8", "input", lambda call: call.update(quantize=through_fp8)),
    *(
        (f"{name} in {part}", weight_dtype, rounding, with_tensor(f"w.{part}_{end}", change))
        for weight_dtype, rounding in (("mxfp4", "input"), ("mxfp4", "fp8"), ("nvfp4", "input"))
        for name, end, change in (("nibble order", "weight", NIBBLES), ("next scale", "weight_scale", NEXT_BLOCK))
        for part in ("w13", "w2")
    ),
    ("nibble order", "nvfp4", "fp4", with_tensor("w.w2_weight", NIBBLES)),
    ("gate's second scale for up", "nvfp4", "input", with_tensor("w.w13_weight_scale_2", lambda s: s[:, [0, 0]])),
    ("one second scale", "nvfp4", "input", with_tensor("w.w2_weight_scale_2", lambda s: s[:1].expand_as(s))),
    ("second scale ignored", "nvfp4", "input", with_tensor("w.w2_weight_scale_2", torch.ones_like)),
    ("SiLU for GELU", "unquant", "input", with_layer(silu_for_gelu)),
    ("equal shares", "int4", "input", with_layer(lambda x: attrs.evolve(x, first_expert=x.rank * x.local_experts))),
    ("gate's channels for up", "fp8", "fp8", with_tensor("w.w13_weight_scale", lambda scales: scales.flip(1))),
    ("next scale", "mxfp8", "input", with_tensor("w.w2_weight_scale", NEXT_BLOCK)),
    ("nibble order", "int4", "input", with_tensor("w.w13_weight", NIBBLES)),
    ("next group", "int4", "input", with_tensor("w.w2_weight_scale", lambda scales: scales.roll(1, 2))),
    ("zero points ignored", "int4", "input", with_scaling(zeros=False)),
    ("zero points off by one", "int8", "input", with_tensor("w.w2_weight_zero_point", lambda zeros: zeros ^ 1)),
    ("one order", "int4", "input", with_tensor("w.w2_weight_order", lambda order: order[:1].expand_as(order))),
    ("padding read", "int4", "input", with_tensor("w.w13_weight_order", lambda order: order.clamp_min(0))),
]


@pytest.mark.parametrize(
    ("weight_dtype", "rounding", "fault"),
    [pytest.param(*rest, id=f"{name}-{rest[0]}-{rest[1]}") for name, *rest in FAULTS],
)
def test_even_the_interpreters_few_cases_catch(weight_dtype, rounding, fault):
    def wrong(**call):
        call = map_tensors(call, lambda _, tensor: tensor) | {"quantize": QUANTIZERS[rounding]}
        fault(call)
        return model(**call)

    assert_caught(plant(wrong, weight_dtype, rounding), interpreter=True)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda rows, weights, index: (rows, weights, index.clamp_min(0)), "outside their bound"),
        (lambda rows, weights, index: (rows, weights, index + len(rows)), "neither -1 nor"),
        (lambda rows, weights, index: (rows, weights.to(BF16), index), "instead of rows, weights"),
        (lambda rows, weights, index: rows, "instead of rows, weights"),
    ],
)
def test_a_deferred_result_is_judged_once_it_is_finalized(spoil, reason):
    result = check(plant(lambda **call: spoil(*model(**call))), SHAPE | {"do_finalize": False, "topk_ids": "absent"})
    assert result.status is Status.FAILED and reason in result.reason


def test_results_that_depend_on_the_run_or_the_batch_fail():
    runs = iter(range(1000))
    drifting = plant(lambda **call: model(**call) * (1 + 2**-7 * (next(runs) % 2)))
    assert "when it is run again" in list(results(drifting))[-1].reason
    KernelRegistry.get()._unregister("planted")
    by_batch = plant(lambda **call: model(**call) * (1 + 2**-7 * (len(call["x"]) == 1)), tags={"determinism"})
    assert "differ between batches" in next(results(by_batch, interpreter=True)).reason


def test_layouts_and_snapshots_reach_the_weights():
    def overwriting(**call):
        out = model(**call)
        call["w"].w2_weight[0, 0, 0] += 1
        return out

    spec = plant(overwriting)
    assert check(spec, SHAPE).reason == "overwrote its input w.w2_weight"
    inputs = make_inputs(spec, signature(BF16), Case(SHAPE, layouts={"w.w2_weight": layouts.odd_pitch}), device="cpu")
    assert inputs["w"].w2_weight.stride(1) % 2 and inputs["w"].w13_weight.is_contiguous()


def test_a_preprocessor_runs_once_for_each_copy_and_the_reference_never_sees_its_work():
    prepared, calls = [], []

    def preprocess(plan, w):
        if layer_of(w).interleaved:
            raise ValueError("no interleaved rows")
        prepared.append(plan["apply_kernel_name"])
        w.negated = torch.nn.Parameter(w.w2_weight.neg_())
        del w.w2_weight

    def kernel(**call):
        calls.append(call["w"])
        call = map_tensors(call, lambda _, tensor: tensor.detach())
        call["w"].w2_weight = -call["w"].negated
        return model(**call)

    spec = plant(kernel, weight_preprocessor=preprocess)
    assert check(spec, SHAPE).status is Status.PASSED and prepared == ["planted"]
    refused = check(spec, SHAPE | {"interleaved": True})
    assert refused.status is Status.SKIPPED and "no interleaved rows" in refused.reason

    runner, skips = BenchmarkRunner(BenchmarkConfig(warmup_iters=0, bench_iters=3, verify=False), device="cpu"), []
    runner.on_skip = skips.append
    (result,) = runner.benchmark_kernel("planted", shapes=[SHAPE, SHAPE | {"interleaved": True}])
    assert not result.failed and (len(prepared), len(calls)) == (2, 4)
    assert len(skips) == 1 and "no interleaved rows" in skips[0]


def test_a_narrow_kernel_gets_sizes_options_and_routes_that_it_takes():
    def kernel(**call):
        assert call["topk_ids"] is not None
        return model(**call)

    traits = {"routing_mode": "precomputed_topk", "activation": "swiglu", "internal_activation_dtype": "fp8"}
    spec = plant(
        kernel, "mxfp4", traits=traits | {"ispp_alignment": 64, "hidden_alignment": 128, "supports_bias": False}
    )
    found = list(results(spec, interpreter=True))
    assert len(found) > 5 and {result.status for result in found} == {Status.PASSED}


@pytest.mark.parametrize("weight_dtype", WEIGHT_DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"normalize": False},
        GPT_OSS | {"ep_size": 2, "ep_rank": 1},
        {"scoring": "sigmoid", "n_group": 2},
        {"activation": "relu2", "ep_size": 3, "fp8_scale_block_shape": [1, -1], "act_order": True, "order_padding": 8},
    ],
)
def test_generated_calls_are_those_of_the_public_ops(weight_dtype, options, tmp_path):
    spec, shape = plant(model, weight_dtype), SHAPE | options | {"weight_dtype": weight_dtype}
    inputs = make_inputs(spec, signature(BF16), Case(shape), device="cpu")
    expected, w, generated = model(**inputs), inputs["w"], inputs["plan"]
    request = ("activation", "ep_size", "ispp", "fp8_scale_block_shape", "with_bias")
    plan = tk.moe_plan(weight_dtype, **{key: generated[key] for key in request}, override="planted")
    assert plan | {"override": None} == generated
    layer = vars(w).pop(LAYER_ATTRIBUTE)
    tk.moe_process_weights(plan, w)
    assert layer_of(w) == layer
    with shape_capture(tmp_path / "shapes.json"):
        assert torch.equal(tk.moe_apply(plan, inputs["x"], w, inputs["router_logits"]), expected)
    (captured,) = read_shapes(tmp_path / "shapes.json")
    (case,) = get_definition("moe", "apply").cases(spec, signature(BF16), CPU, [captured.shape_params])
    assert check(spec, case).status is Status.PASSED


def test_a_gpus_cases_are_valid_and_of_bounded_size():
    definition, spec = get_definition("moe", "apply"), plant(model, set(WEIGHT_DTYPES), tags={"determinism"})
    cases = definition.cases(spec, signature(BF16), H100)
    assert not any(case_misfits(spec, signature(BF16), case) for case in cases)
    assert max(definition.cost(signature(BF16), case.params).bytes for case in cases) < 2**29
    assert {case.shape["top_k"] for case in cases} >= {1, 4, 6, 8, 10}
    assert len({case.label for case in cases}) == len(cases)


@pytest.mark.parametrize("weight_dtype", WEIGHT_DTYPES)
def test_the_cost_counts_the_experts_in_use(weight_dtype):
    definition, shape = get_definition("moe", "apply"), SHAPE | {"weight_dtype": weight_dtype, "bias": "bf16"}
    inputs = make_inputs(plant(model, weight_dtype), signature(BF16), Case(shape), device="cpu")
    held = sum(tensor.nbytes for name, tensor in tensors(inputs).items() if "_weight" in name and "_2" not in name)
    one, many = (definition.cost(signature(BF16), shape | {"tokens": tokens}) for tokens in (1, 1000))
    assert (one.operand_bytes["w"], many.operand_bytes["w"]) == (held // 2, held)
    assert one.flops == 2 * 2 * 3 * 160 * 96
    assert definition.cost(signature(BF16), shape | {"tokens": 1, "activation": "relu2"}).flops == 2 * 2 * 2 * 160 * 96


def test_copies_of_a_layer_that_is_hardly_read_still_fit_the_card():
    assert cold_copies(20e6, H100, bytes_held=5e9) == 2 < cold_copies(20e6, H100)


def run_command(capsys, *arguments):
    status = main([*arguments, "--json", "--platform", "cpu"])
    out, err = capsys.readouterr()
    return status, json.loads(out) if out else err


@pytest.mark.parametrize(("command", "key"), [("verify", "shape"), ("bench", "shape_params"), ("explain", "shape")])
def test_the_commands_take_one_weight_format_or_all(capsys, command, key):
    registry = KernelRegistry.get()
    for spec in registry.list_kernels("moe", "apply"):
        registry._unregister(spec.name)
        if spec.solution == "reference":
            registry.register(spec, reference.torch_moe_apply)
    for formats, extra, wanted in (
        ("mxfp4", {}, ["mxfp4"]),
        ("fp16", {}, list(WEIGHT_DTYPES)),
        ("bf16", {"weight_dtype": "fp8"}, ["fp8"]),
    ):
        status, records = run_command(
            capsys, command, "moe.apply", "--format", formats, "--shape", json.dumps(SHAPE | extra)
        )
        assert status == 0 and [record[key]["weight_dtype"] for record in records] == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 40}, "multiples of 32"),
        ({"top_k": 5}, "cannot exceed"),
        ({"n_group": 2}, "scoring=sigmoid"),
        ({"ep_size": 5}, "not num_experts"),
        ({"weight_dtype": "int4", "group_size": 6}, "multiple of 4"),
        ({"weight_dtype": "fp8", "fp8_scale_block_shape": 64}, "must be two sizes"),
        ({"activation": "silu", "alpha": 2}, "swiglu"),
        ({"weight_dtype": "int3"}, "must be one of"),
    ],
)
def test_a_bad_shape_is_the_users_error(capsys, change, message):
    status, error = run_command(capsys, "verify", "moe.apply", "--shape", json.dumps(SHAPE | change))
    assert status == 2 and message in error


ROUTERS = {
    "softmax_topk": routers.torch_moe_softmax_topk,
    "sigmoid_bias_topk": routers.torch_moe_sigmoid_bias_topk,
}


def given(**changes):
    return lambda router, call: router(**call | {name: value for name, value in changes.items() if name in call})


def returning(change):
    return lambda router, call: change(*router(**call))


def ties_to_the_highest_id(router, call):
    weights, ids = router(**map_tensors(call, lambda _, tensor: tensor.flip(-1)))
    return weights, call["router_logits"].shape[1] - 1 - ids


def nan_wins(router, call):
    return router(**call | {"router_logits": call["router_logits"].nan_to_num(nan=50.0, neginf=-math.inf)})


def one_id_without_finite_logits(router, call):
    weights, ids = router(**call)
    return weights, ids * call["router_logits"].isfinite().any(1, keepdim=True)


def bias_in_the_weights(router, call):
    weights, ids = router(**call)
    return weights if call["normalize_topk_weights"] else weights + call["correction_bias"][ids], ids


def groups_by_their_best(router, call):
    scores = call["router_logits"].float().sigmoid().nan_to_num(nan=-math.inf)
    scores = scores if call["correction_bias"] is None else scores + call["correction_bias"]
    groups = scores.unflatten(1, (call["n_group"], -1))
    losers = groups.amax(2).argsort(descending=True, stable=True)[:, call["topk_group"] :]
    logits = call["router_logits"].reshape(groups.shape).clone()
    logits[torch.arange(len(logits))[:, None], losers] = math.nan
    weights, ids = router(**call | {"router_logits": logits.flatten(1), "n_group": 1, "topk_group": 1})
    return (weights, ids) if call["router_logits"].isfinite().all() else router(**call)


EITHER_ROUTER = [
    given(routed_scaling_factor=1.0),
    given(renormalize=True, normalize_topk_weights=True),
    returning(lambda weights, ids: (weights.flip(1), ids.flip(1))),
    returning(lambda weights, ids: (weights.half().float(), ids)),
    returning(lambda weights, ids: (weights, ids.short())),
    ties_to_the_highest_id,
    nan_wins,
    one_id_without_finite_logits,
]


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        *((mode, fault) for mode in ROUTERS for fault in EITHER_ROUTER),
        *(("sigmoid_bias_topk", fault) for fault in (given(correction_bias=None), given(n_group=1, topk_group=1))),
        ("sigmoid_bias_topk", bias_in_the_weights),
        ("sigmoid_bias_topk", groups_by_their_best),
    ],
)
def test_a_wrong_router_fails(mode, fault):
    planted = register_kernel("moe", mode, name="planted", solution="planted", signatures=router_signature(BF16))
    planted(lambda **call: fault(ROUTERS[mode], call))
    assert_caught(KernelRegistry.get().get_by_name("planted"))


def test_generated_logits_leave_a_margin_between_winners_and_losers():
    spec = KernelRegistry.get().get_by_name("torch_moe_sigmoid_bias_topk")
    shape = {"tokens": 500, "num_experts": 256, "top_k": 8, "n_group": 8, "topk_group": 4}
    inputs = make_inputs(spec, router_signature(BF16), Case(shape), device="cpu")
    ranks = routers.rankings(inputs["router_logits"], inputs["correction_bias"], Routing(8, "sigmoid", True, 1.0, 8, 4))
    for values, count in zip(ranks, (8, 4), strict=True):
        best = values.topk(count + 1).values
        assert (best[:, -2] - best[:, -1]).min() > 1e-4
