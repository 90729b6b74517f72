"""An e4m3fn checkpoint through the public ops on a simulated AMD GPU, with that GPU's tiles, in the interpreter."""

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8, to_platform_fp8
from tokenspeed_kernel.ops.moe.triton import fused_moe
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")


@pytest.fixture(autouse=True)
def simulate():
    def use(name):
        Platform.override(attrs.evolve(builtin_platform(name), runtime_features={"lib:triton"}))

    load_builtin_kernels()
    use("mi300x")
    yield use
    Platform.reset()


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def small_integers(dtype, *shape):
    """In e4m3fn, each zero is -0: the byte that e4m3fnuz reads as NaN."""
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(shape[-2])).float()
    return values.where(values != 0, -0.0).to(dtype)


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(FN, FN), (FNUZ, FN), (FN, FNUZ)])
@pytest.mark.parametrize(("op", "M", "K"), [("mm", 3, 528), ("mm", 3, 131), ("mm", 40, 260), ("bmm", 5, 131)])
@pytest.mark.parametrize("blocks", [False, True])
def test_products_are_exact_and_keep_nan(a_dtype, b_dtype, op, M, K, blocks):
    batch, N, groups = (2,) if op == "bmm" else (), 20, -(-K // 128)
    A, B = small_integers(a_dtype, *batch, M, K), small_integers(b_dtype, *batch, N, K)
    for operand in A, B:
        operand[..., 1, K - 1], operand[..., 2, 5] = torch.nan, torch.finfo(operand.dtype).max
    shapes = ((*batch, M, groups), (*batch, 1, groups)) if blocks else ((*batch, M), (*batch, N))
    options = {"block_size": [128, 128]} if blocks else {"b_layout": "NK"} if op == "mm" else {}
    scales = {"A_scales": torch.full(shapes[0], 0.5), "B_scales": torch.full(shapes[1], 3.0)}
    result = getattr(tk, op)(A, B, out_dtype=torch.float32, override="triton", **scales, **options)
    assert_same(result, A.double() @ B.double().mT * 1.5)


def test_a_weight_gives_one_result_however_the_activations_are_quantized():
    x, weight = torch.randn(2, 5, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    checkpoint = per_block_quant_fp8(weight, dtype=FN)
    quantized, x_scales = tk.quantize_fp8_with_scale(x, "token_group", 128, solution="triton")
    assert quantized.dtype == FNUZ
    expected = tk.mm(x, checkpoint[0], B_scales=checkpoint[1], block_size=[128, 128], override="reference")
    for B, scales in checkpoint, to_platform_fp8(*checkpoint):
        options = {"B_scales": scales, "block_size": [128, 128], "override": "triton"}
        on_the_fly = tk.mm(x, B, **options)
        torch.testing.assert_close(on_the_fly, expected)
        assert_same(tk.mm(quantized, B, A_scales=x_scales, **options), on_the_fly)


def test_converting_a_weight_keeps_every_value(simulate):
    weight, scales = torch.arange(256, dtype=torch.uint8).view(FN), torch.tensor([3.0])
    converted, doubled = to_platform_fp8(weight, scales)
    assert converted.dtype == FNUZ
    assert_same(converted.float() * doubled, weight.float() * scales)
    assert to_platform_fp8(converted, doubled)[0] is converted
    with pytest.raises(ValueError, match="float32 scales"):
        to_platform_fp8(weight, torch.tensor([127], dtype=torch.uint8))
    simulate("mi355x")
    assert to_platform_fp8(weight, scales)[0] is weight


@pytest.mark.parametrize(
    ("name", "hidden", "native"), [("mi300x", 256, FNUZ), ("mi300x", 130, FNUZ), ("mi355x", 256, FN)]
)
def test_the_expert_layer_multiplies_in_the_native_type(simulate, monkeypatch, name, hidden, native):
    simulate(name)
    seen, project = set(), fused_moe.project_fp8

    def watched(x, scales, p, *rest):
        seen.add((x.dtype, p.weight.dtype, bool((p.weight.view(torch.uint8) == 0x80).any())))
        return project(x, scales, p, *rest)

    op = get_definition("moe", "apply")
    generate = op.generator.generate

    def with_negative_zeros(self, **shape):
        inputs = generate(self, **shape)
        for weight in inputs["w"].w13_weight, inputs["w"].w2_weight:
            weight.view(torch.uint8)[..., 3::7] = 0x80
        return inputs

    monkeypatch.setattr(fused_moe, "project_fp8", watched)
    monkeypatch.setattr(op.generator, "generate", with_negative_zeros)
    shape = {"tokens": 24, "num_experts": 2, "top_k": 2, "hidden_size": hidden, "intermediate_size": 128}
    spec = KernelRegistry.get().get_by_name("triton_fp8_moe_apply")
    result = check_kernel(spec, op.formats(Platform.get())["bf16"], Case(shape | {"weight_dtype": "fp8"}))
    assert result.status is Status.PASSED, result.reason
    assert seen == {(native, FN, True)}


@pytest.mark.parametrize("name", ["mha_decode_fp8", "mla_decode_fp8"])
def test_attention_reads_an_e4m3fn_cache(name):
    spec = KernelRegistry.get().get_by_name(f"triton_{name}")
    op, cpu = get_definition("attention", spec.mode), builtin_platform("cpu")
    result = check_kernel(spec, op.formats(cpu)["bf16-fp8kv"], Case(op.standard_shapes(cpu)[0]))
    assert result.status is Status.PASSED, result.reason
