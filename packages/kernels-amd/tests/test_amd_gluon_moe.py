"""The Gluon fused MoE: where it is chosen, how it falls back, and its logic under a stand-in for Gluon."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import check_kernel, check_launches, definition_of, make_inputs
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.numerics.moe import bound as exact
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.gluon import configs, grouped_gemm, mxfp4
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.triton_support import gluon as library
from tokenspeed_kernel.platform import Platform, builtin_platform, builtin_platform_names, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

from .gluon_double import interpret

NAME = "gluon_mxfp4_moe_apply"
BF16, FP16 = formats.signature(torch.bfloat16), formats.signature(torch.float16)
GPT_OSS = {"activation": "swiglu", "alpha": 1.702, "limit": 7.0, "beta": 1.0, "interleaved": True, "bias": "bf16"}
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")


@pytest.fixture
def spec():
    """The kernel, on a simulated MI355X."""
    load_builtin_kernels()
    Platform.override(builtin_platform("mi355x"))
    yield KernelRegistry.get().get_by_name(NAME)
    Platform.reset()


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(library, "INTERPRETED", False)
    interpret(monkeypatch, grouped_gemm)


def layer(spec, *sizes, **options):
    shape = dict(zip(("tokens", "num_experts", "top_k", "hidden_size", "intermediate_size"), sizes, strict=True))
    case = Case(shape | {"weight_dtype": "mxfp4"}, {"internal_activation_dtype": "fp8", **options})
    return make_inputs(spec, BF16, case, device="cpu")


@pytest.mark.parametrize("name", builtin_platform_names())
def test_only_gfx950_gets_it_and_only_for_fp8_activations(spec, name):
    Platform.override(platform := builtin_platform(name))
    is_gfx950 = platform.is_amd and platform.arch_version.minor == 5
    for weights, activations in ("mxfp4", "fp8"), ("mxfp4", None), ("mxfp4", "input"), ("nvfp4", "fp8"):
        plan = tk.moe_plan(weights, internal_activation_dtype=activations, with_bias=True, ep_size=2)
        assert (plan["apply_kernel_name"] == NAME) == (is_gfx950 and (weights, activations) == ("mxfp4", "fp8"))


def through_mxfp8(values):
    blocks = values.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((blocks / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)


def with_the_same_rounding(inputs):
    """The layer in float64, but for the two roundings to MXFP8. The op's bound has to allow for those."""
    x, activation = through_mxfp8(inputs["x"].double()), layer_of(inputs["w"]).activation
    out = torch.zeros_like(x)
    for visit in exact.visits(inputs):
        gate, up = visit.gate_up(x[visit.tokens]).chunk(2, dim=1)
        inner = through_mxfp8(exact.gate_factor(gate, activation) * exact.up_factor(up, activation))
        out.index_add_(0, visit.tokens, visit.weights * visit.down(inner))
    return out


def assert_rounds_as_described(inputs, token_rows=None):
    got = mxfp4.gluon_mxfp4_moe_apply(**inputs, config=None if token_rows is None else {"token_rows": token_rows})
    torch.testing.assert_close(got.double(), with_the_same_rounding(inputs), rtol=2**-7, atol=1e-3)


@interpreted
@pytest.mark.parametrize("signature", [BF16, FP16], ids=["bf16", "fp16"])
def test_it_meets_the_definitions_cases(spec, stand_in, signature):
    """Those sized for the interpreter."""
    Platform.reset()
    cases = definition_of(spec).cases(spec, signature, platform_for_device("cpu"))
    Platform.override(builtin_platform("mi355x"))
    assert len(cases) > (10 if signature == BF16 else 1)
    for case in cases:
        result = check_kernel(spec, signature, case, device="cpu")
        assert result.status is Status.PASSED, (case.label, result.reason)
        if case.params["tokens"] == 2:  # With so few experts, only a lone token would skip the sort.
            (result,) = check_launches(spec, signature, case, [{"token_rows": configs.UNSORTED}], device="cpu")
            assert result.status is Status.PASSED, (case.label, result.reason)


@interpreted
@pytest.mark.parametrize("token_rows", configs._TILES)
def test_every_tile_with_every_edge_ragged(spec, stand_in, token_rows):
    """Gate and up take two steps and a part of a third. Sorted rows spill into a second tile."""
    step = configs._TILES[token_rows].block_k
    options = GPT_OSS if token_rows in (16, 128) else {"bias": "fp32"}
    inputs = layer(spec, token_rows + 1, 2, 1, 2 * step + 32, 160, topk_ids="one", **options)
    assert_rounds_as_described(inputs, token_rows)


@interpreted
@pytest.mark.parametrize(
    ("name", "axis"), [("w13_weight", 0), ("w13_weight", 1), ("w2_weight_scale", 0), ("w2_weight_scale", 1)]
)
def test_weights_past_2_gib(spec, stand_in, name, axis):
    inputs = layer(spec, 3, 3, 1, 160, 64, topk_ids="one")
    setattr(inputs["w"], name, layouts.far(axis)(getattr(inputs["w"], name)))
    assert_rounds_as_described(inputs)


@pytest.mark.parametrize("layout", [layouts.padded, layouts.misaligned, layouts.odd_pitch])
def test_only_misaligned_weights_are_copied(layout):
    weight = layout(torch.arange(128, dtype=torch.uint8).view(2, 4, 16))
    aligned = grouped_gemm._aligned(weight)
    assert torch.equal(aligned, weight) and (aligned is weight) == (layout is layouts.padded)


def test_a_batch_gets_the_smallest_tile_with_room_and_tunes_its_neighbours():
    assert [configs.token_rows_for(tokens, 4, 128) for tokens in (1, 8, 9, 400, 1000, 9999)] == [0, 0, 16, 32, 64, 128]
    call = {"tokens": 64, "top_k": 4, "num_experts": 128}
    assert configs.launch_configs(BF16, call, builtin_platform("mi355x")) == [{"token_rows": 0}, {"token_rows": 32}]


@interpreted
@pytest.mark.parametrize(("name", "value", "why"), [("INTERPRETED", True, "interpreter"), ("_DEFINED", False, "jit")])
def test_the_portable_kernel_takes_over_if_gluon_cannot_launch(spec, monkeypatch, name, value, why):
    monkeypatch.setattr(library, name, value)
    inputs, plan = layer(spec, 1, 2, 1, 64, 32), tk.moe_plan("mxfp4", internal_activation_dtype="fp8")
    assert plan["apply_kernel_name"] == NAME
    with pytest.warns(UserWarning, match=f"'gluon' failed.*{why}"):
        got = tk.moe_apply(plan, inputs["x"], inputs["w"], inputs["router_logits"])
    torch.testing.assert_close(got.double(), exact.evaluate(inputs), rtol=0.03, atol=0.03)
