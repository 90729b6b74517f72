"""The definitions of the norms, activations and Hadamard transform fail near misses, and pass other right kernels."""

import math

import pytest
import torch
from torch.nn import functional

from tokenspeed_kernel.numerics.activation.gated import torch_act_and_mul_quantize_fp8, torch_swiglu_oai
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.numerics.layernorm.norm import torch_qk_rmsnorm, torch_rmsnorm, torch_rmsnorm_quantize_fp8
from tokenspeed_kernel.numerics.quantization import fused
from tokenspeed_kernel.numerics.rowwise import Exact, fp8_tolerances
from tokenspeed_kernel.numerics.transform import torch_hadamard_transform
from tokenspeed_kernel.platform import builtin_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec

pytestmark = pytest.mark.usefixtures("planting")
NORM, HEADS, FUSED_NORM = (f"layernorm.{mode}" for mode in ("rmsnorm", "qk_rmsnorm", "rmsnorm_quantize_fp8"))
FUSED_ACTIVATION, HADAMARD = "activation.act_and_mul_quantize_fp8", "transform.hadamard_transform"


def first_failure(op, kernel, dtype="bf16", **declared):
    definition, platform = get_definition(*op.split(".")), platform_for_device("cpu")
    signature = definition.formats(platform)[dtype]
    spec = KernelSpec("planted", *op.split("."), format_signatures={signature}, **declared)
    KernelRegistry.get().register(spec, kernel)
    for case in definition.cases(spec, signature, platform):
        result = check_kernel(spec, signature, case, device="cpu")
        assert result.status in (Status.PASSED, Status.FAILED), result.reason
        if result.status is Status.FAILED:
            return result
    return None


def given(reference, change):
    """The reference, with some of its arguments replaced."""
    return lambda **call: reference(**call | change(**call))


def norm(total=lambda s, x: s, mean=lambda s: s.square().mean(-1, keepdim=True), normed=lambda y, x: y):
    def kernel(x, weight, eps, gemma, residual, out, residual_out):
        summed = x.float() if residual is None else x.float() + residual
        s = total(summed, x)
        y = normed(s / (mean(s) + eps).sqrt(), x) * (weight.float() + gemma)
        return out.copy_(y) if residual is None else (out.copy_(y), residual_out.copy_(summed))

    return kernel


def rounded(values, x):
    return values.to(x.dtype).float()


def sum_stored_first(x, residual, residual_out, **call):
    if residual is not None:
        residual_out.copy_(x + residual)
    result = torch_rmsnorm(x=x, residual=residual, residual_out=None, **call)
    return result if residual is None else (result, residual_out)


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, tensor.contiguous().stride())


def gated(activation):
    def kernel(x, out):
        gate, up = x.float().chunk(2, -1)
        return out.copy_(activation(gate, x) * up)

    return kernel


def oai(clip):
    def kernel(x, out, alpha, limit):
        return torch_swiglu_oai(
            x=torch.cat(clip(*x.float().chunk(2, -1), limit), -1), out=out, alpha=alpha, limit=math.inf
        )

    return kernel


def quantizing(before=lambda y, x: y, after=lambda out, scales: None):
    """A fused norm from two steps, with a change between or after them."""

    def kernel(x, out, scales, scale, group_size, residual_out, **call):
        y = torch.empty(x.shape)
        torch_rmsnorm(x=x, out=y, residual_out=residual_out, **call)
        fused.quantize_into(before(y, x), out, scales, scale, group_size)
        after(out, scales)
        return out, scales, residual_out

    return kernel


def unsaturated(x, out, scale, **call):
    result = torch_act_and_mul_quantize_fp8(x=x, out=out, scale=scale, **call)
    if scale is not None:
        out.view(torch.uint8).masked_fill_(out.float() == 448, 127)
    return result


def hadamard_in_halves(x, *, scale, out):
    """Each half is rounded before the last level."""
    if x.shape[1] == 1:
        return out.copy_(x.float() * scale)
    a, b = (torch_hadamard_transform(half, scale=scale, out=half.clone()).float() for half in x.chunk(2, 1))
    return out.copy_(torch.cat([a + b, a - b], 1))


FAULTS = {
    "the sum is rounded first": (NORM, norm(total=rounded)),
    "rounded before the weight": (NORM, norm(normed=rounded)),
    "float16 squares": (NORM, norm(mean=lambda s: s.square().clamp_max(65504).mean(-1, keepdim=True))),
    "the mean of 32768 columns": (NORM, norm(mean=lambda s: s[:, :32768].square().sum(-1, True) / s.shape[1])),
    "NaN spreads to other rows": (NORM, norm(total=lambda s, x: s + 0 * s.sum())),
    "in place, adds the residual twice": (NORM, sum_stored_first),
    "eps ignored": (NORM, given(torch_rmsnorm, lambda **_: {"eps": 1e-6})),
    "gemma ignored": (NORM, given(torch_rmsnorm, lambda **_: {"gemma": False})),
    "1 + weight rounded": (
        NORM,
        given(torch_rmsnorm, lambda weight, gemma, **_: {"weight": weight + gemma, "gemma": False}),
    ),
    "weight rounded to x's dtype": (NORM, given(torch_rmsnorm, lambda x, weight, **_: {"weight": weight.to(x.dtype)})),
    "strides ignored": (NORM, given(torch_rmsnorm, lambda x, **_: {"x": as_if_contiguous(x)})),
    "the sum goes elsewhere": (
        NORM,
        given(torch_rmsnorm, lambda residual, **_: {"residual_out": None if residual is None else residual.clone()}),
    ),
    "one weight for q and k": (HEADS, given(torch_qk_rmsnorm, lambda q_weight, **_: {"k_weight": q_weight})),
    "silu rounded before the product": ("activation.silu_and_mul", gated(lambda g, x: rounded(functional.silu(g), x))),
    "exp overflows": ("activation.silu_and_mul", gated(lambda g, x: g * g.exp() / (1 + g.exp()))),
    "tanh for erf": ("activation.gelu_and_mul", gated(lambda g, x: functional.gelu(g, approximate="tanh"))),
    "erf for tanh": ("activation.gelu_tanh_and_mul", gated(lambda g, x: functional.gelu(g))),
    "alpha ignored": ("activation.swiglu_oai", given(torch_swiglu_oai, lambda **_: {"alpha": 1.702})),
    "limit ignored": ("activation.swiglu_oai", given(torch_swiglu_oai, lambda **_: {"limit": 7.0})),
    "gate clipped from below": ("activation.swiglu_oai", oai(lambda g, u, n: (g.clamp(-n, n), u.clamp(-n, n)))),
    "up clipped from above only": ("activation.swiglu_oai", oai(lambda g, u, n: (g.clamp(max=n), u.clamp(max=n)))),
    "clipping drops NaN": ("activation.swiglu_oai", oai(lambda g, u, n: (g.where(g < n, n), u.clamp(-n, n)))),
    "quantizes the rounded norm": (FUSED_NORM, quantizing(before=rounded)),
    "NaN becomes zero": (FUSED_NORM, quantizing(before=lambda y, x: y.nan_to_num())),
    "one code a step off": (FUSED_NORM, quantizing(after=lambda out, _: out.view(torch.uint8)[-1, 0].sub_(1))),
    "scales 0.001% high": (
        FUSED_NORM,
        quantizing(after=lambda _, s: s is not None and s.is_floating_point() and s.mul_(1.00001)),
    ),
    "exponents one high": (
        FUSED_NORM,
        quantizing(after=lambda _, s: s is not None and s.dtype == torch.uint8 and s.add_(1)),
    ),
    "scales written row-major": (
        FUSED_NORM,
        given(
            torch_rmsnorm_quantize_fp8,
            lambda scales, **_: {"scales": None if scales is None else as_if_contiguous(scales)},
        ),
    ),
    "no saturation": (FUSED_ACTIVATION, unsaturated),
    "silu's limit ignored": (
        FUSED_ACTIVATION,
        given(
            torch_act_and_mul_quantize_fp8, lambda activation, **_: {"limit": math.inf} if activation == "silu" else {}
        ),
    ),
    "always silu": (FUSED_ACTIVATION, given(torch_act_and_mul_quantize_fp8, lambda **_: {"activation": "silu"})),
    "scale ignored": (HADAMARD, given(torch_hadamard_transform, lambda scale, **_: {"scale": abs(scale)})),
    "rounded between levels": (HADAMARD, hadamard_in_halves),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_is_nearly_right_fails(fault):
    assert first_failure(*FAULTS[fault])


def test_a_float32_norm_that_is_off_by_a_few_millionths_fails():
    assert first_failure(NORM, norm(normed=lambda y, x: y * (1 + 4e-6)), "fp32")


def test_a_norm_whose_bits_depend_on_the_batch_may_not_claim_determinism():
    kernel = norm(normed=lambda y, x: y * (1 + 2**-22 * (len(x) > 4)))
    assert "batch invariance" in first_failure(NORM, kernel, "fp32", tags={"determinism"}).case.name


@pytest.mark.parametrize(
    ("op", "kernel", "dtype"),
    [
        (NORM, norm(), "fp32"),
        ("activation.silu_and_mul", gated(lambda g, x: g / (1 + torch.exp2(g * -math.log2(math.e)))), "fp32"),
        ("activation.gelu_and_mul", gated(lambda g, x: 0.5 * g * (1 + torch.erf(g * 0.5**0.5))), "fp32"),
        (FUSED_NORM, quantizing(before=lambda y, x: y * (1 + 2**-21)), "bf16"),
    ],
)
def test_another_order_of_fp32_arithmetic_passes(op, kernel, dtype):
    assert first_failure(op, kernel, dtype) is None


def test_only_a_near_tie_leaves_a_code_or_an_exponent_open():
    value = torch.tensor([[300.0, 17.0, 17.001, 18.0], [448.0, 0, 0, 0]], dtype=torch.float64)
    inputs = fused.arguments({"scale_encoding": "ue8m0"}, value, 4)
    bounds = fp8_tolerances(Exact(value, value * 1e-6), inputs)
    assert bounds["out"].atol[0].tolist() == [0, 2, 0, 0] and bounds["scales"].atol.tolist() == [[0], [1]]


@pytest.mark.parametrize("op", [NORM, HEADS, FUSED_NORM, "activation.silu_and_mul", FUSED_ACTIVATION, HADAMARD])
def test_a_choosy_kernel_still_meets_the_hazards_of_a_gpu(op):
    definition, platform = get_definition(*op.split(".")), builtin_platform("h100")
    signature = definition.formats(platform)["bf16"]
    traits = {"k_align_8": {True}, "gemma": {True}, "granularity": {"static"}, "activation": {"gelu"}, "last_dim": {64}}
    spec = KernelSpec("choosy", *op.split("."), format_signatures={signature}, traits=traits, tags={"determinism"})
    names = " ".join(case.name for case in definition.hazards(spec, signature, platform))
    for hazard in "padded", "misaligned", "past 2^31", "side stream", "CUDA graph", "nonfinite", "batch invariance":
        assert hazard in names


@pytest.mark.parametrize(
    ("op", "shape", "moved"),
    [
        (NORM, {"M": 2, "K": 256, "residual": True, "weight_dtype": "fp32"}, 4 * 1024 + 1024),
        (HEADS, {"tokens": 2, "num_q_heads": 3, "num_kv_heads": 1, "head_dim": 8}, 2 * 128 + 32),
        (FUSED_NORM, {"M": 2, "K": 256, "group_size": 128}, 1024 + 512 + 512 + 16),
        (FUSED_ACTIVATION, {"M": 2, "K": 256, "scale": 0.5}, 2048 + 512 + 4),
        (HADAMARD, {"M": 2, "K": 256}, 2048),
    ],
)
def test_the_cost_counts_each_operand_once(op, shape, moved):
    definition = get_definition(*op.split("."))
    assert definition.cost(definition.formats(None)["bf16"], shape).bytes == moved


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (NORM, {"group_size": 128}, "unknown shape keys"),
        (NORM, {"eps": -1}, "must not be negative"),
        (FUSED_NORM, {"group_size": 48}, "power of two"),
        (FUSED_NORM, {"scale": 0}, "must be positive"),
        (FUSED_ACTIVATION, {"activation": "gelu", "alpha": 2}, "alpha is for"),
        (HADAMARD, {"K": 12}, "power of two"),
    ],
)
def test_a_slip_in_a_shape_is_named(op, options, message):
    definition = get_definition(*op.split("."))
    with pytest.raises(ValueError, match=message):
        definition.traits(definition.formats(None)["bf16"], {"M": 1, "K": 16} | options)
