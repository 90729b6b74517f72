"""The norm and the activations that quantize their own result, and `mm` reading what they write."""

import math
from types import SimpleNamespace

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.core.plan import Plan
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.platform import Platform, builtin_platform

EPS, K = 1e-6, 384
REFERENCE = {"solution": "reference"}


@pytest.fixture
def x(device):
    return 3 * torch.randn(2, 3, 2 * K, generator=torch.Generator().manual_seed(0)).to(device)


def halves(x):
    return x[..., :K], x[..., K:]


# Each op, and the one that gives the same result unquantized.
OPS = {
    "norm": (
        lambda x, **how: tk.rmsnorm_quantize_fp8(halves(x)[0], x.new_full((K,), 0.5), EPS, gemma=True, **how),
        lambda x: tk.rmsnorm(halves(x)[0], x.new_full((K,), 0.5), EPS, gemma=True, **REFERENCE),
    ),
    "activation": (tk.act_and_mul_quantize_fp8, lambda x: tk.silu_and_mul(x, **REFERENCE)),
}


def same(a, b):
    return (a.dtype, a.shape, a.stride()) == (b.dtype, b.shape, b.stride()) and torch.equal(a.double(), b.double())


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("group_size", "encoding", "asked", "column_major"),
    [
        (None, "float32", None, False),
        (None, "packed_ue8m0", None, False),
        (128, "float32", None, True),
        (256, "float32", False, False),
        (32, "ue8m0", None, False),
        (32, "ue8m0", True, True),
        (32, "packed_ue8m0", None, True),
        (64, "packed_ue8m0", False, False),
    ],
)
def test_scales_are_those_of_the_plain_quantizer(x, op, group_size, encoding, asked, column_major):
    fused, plain = OPS[op]
    granularity = "token" if group_size is None else "token_group"
    for rows in x, x[:0]:
        results = fused(rows, group_size=group_size, scale_encoding=encoding, column_major_scales=asked, **REFERENCE)
        expected = tk.quantize_fp8_with_scale(
            plain(rows), granularity, group_size, encoding, column_major_scales=column_major, **REFERENCE
        )
        assert all(map(same, results, expected))


@pytest.mark.parametrize("op", OPS)
def test_a_static_scale_divides_saturates_and_comes_back(x, op):
    fused, plain = OPS[op]
    for scale in 2**-8, x.new_tensor(2**-8, dtype=torch.bfloat16):
        values, scales = fused(x, scale=scale, **REFERENCE)
        assert same(values, tk.quantize_fp8(plain(x), 2**-8, **REFERENCE)) and values.float().max() == 448
        assert same(scales, x.new_tensor([2**-8])) and same(fused(x[:0], scale=scale)[1], scales)


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({"activation": "gelu"}, tk.gelu_and_mul),
        ({"activation": "gelu_tanh"}, tk.gelu_tanh_and_mul),
        ({"activation": "swiglu_oai"}, tk.swiglu_oai),
        (
            {"activation": "swiglu_oai", "alpha": 1, "limit": math.inf},
            lambda x, **how: tk.swiglu_oai(x, alpha=1, limit=None, **how),
        ),
        (
            {"limit": 2},
            lambda x, **how: tk.silu_and_mul(torch.cat([x[..., :K].clamp(max=2), x[..., K:].clamp(-2, 2)], -1), **how),
        ),
    ],
)
def test_each_activation_and_its_defaults(x, options, plain):
    expected = tk.quantize_fp8_with_scale(plain(x, **REFERENCE), "token", **REFERENCE)
    assert all(map(same, tk.act_and_mul_quantize_fp8(x, **options, **REFERENCE), expected))


def test_the_sum_comes_last_and_may_replace_the_residual(x):
    hidden, residual = halves(x.bfloat16())
    total = hidden + residual
    values, scales, result = tk.rmsnorm_quantize_fp8(hidden, x[0, 0, :K], EPS, residual, residual_out=residual)
    assert result is residual and torch.equal(residual, total)
    assert (values.shape, scales.shape) == ((2, 3, K), (6, 1))


@pytest.mark.parametrize("op", OPS)
def test_the_default_fp8_type_follows_the_platform(x, op):
    assert OPS[op][0](x, **REFERENCE)[0].dtype == torch.float8_e4m3fn
    Platform.override(builtin_platform("mi300x"))
    try:
        values, _ = OPS[op][0](x, **REFERENCE)
    finally:
        Platform.reset()
    assert values.dtype == torch.float8_e4m3fnuz and values.float().abs().max() == 224


def per_channel(weight):
    values, scales = tk.quantize_fp8_with_scale(weight, "token", **REFERENCE)
    return values.T, {"B_scales": scales.view(-1)}


def per_tensor(weight):
    values, scales = tk.quantize_fp8_with_scale(weight, **REFERENCE)
    return values.T, {"B_scales": scales}


def per_block(weight):
    values, scales = per_block_quant_fp8(weight)
    return values, {"B_scales": scales, "block_size": [128, 128]}


def microscaled(weight):
    values, scales = tk.quantize_mxfp8(weight, **REFERENCE)
    return values, {"B_scales": scales}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("options", "quantize_weight"),
    [
        ({}, per_channel),
        ({"scale": 0.25}, per_tensor),
        ({"group_size": 128}, per_block),
        ({"group_size": 32, "scale_encoding": "ue8m0"}, microscaled),
    ],
)
def test_mm_reads_the_results_where_they_lie(x, monkeypatch, op, options, quantize_weight):
    fused, plain = OPS[op]
    x = x.flatten(0, 1).bfloat16()
    weight = torch.randn(16, K, generator=torch.Generator().manual_seed(1)).to(x.device)
    (values, scales), (B, about_b) = fused(x, **options), quantize_weight(weight)
    seen, bind = [], Plan._bind

    def watched(plan, kernel):
        def impl(A, B, A_scales, *rest, **keywords):
            seen.append((A.data_ptr(), A_scales.data_ptr()))
            return kernel.impl(A, B, A_scales, *rest, **keywords)

        return bind(plan, SimpleNamespace(name=kernel.name, spec=kernel.spec, impl=impl))

    Platform.reset()  # which drops every plan, here and below
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "_bind", watched)
        result = tk.mm(values, B, A_scales=scales, **about_b)
    Platform.reset()
    assert seen == [(values.data_ptr(), scales.data_ptr())]
    if quantize_weight is per_block:
        assert to_column_major(scales) is scales  # as DeepGEMM needs them
    expected = plain(x).float() @ weight.T
    assert (result - expected).norm() < 0.06 * expected.norm()
