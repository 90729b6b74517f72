"""The MXFP8, MXFP4 and NVFP4 quantizers as a caller meets them, and their codes against ml_dtypes."""

import math

import numpy as np
import pytest
import torch

from tokenspeed_kernel import mm, nvfp4_global_scale
from tokenspeed_kernel.ops.quantization import quantize_mxfp4, quantize_mxfp8, quantize_nvfp4
from tokenspeed_kernel.ops.quantization.microscaling import (
    dequantize,
    pack_e2m1,
    swizzle,
    ue8m0_to_float,
    unpack_e2m1,
    unswizzle,
    untile,
)

SOLUTIONS = ["reference", "triton"]
DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture
def ml():
    return pytest.importorskip("ml_dtypes")


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 96, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()]


def blocks_of_every_value(dtype, block, leaders):
    """Rows of 512. Every value is once its block's largest, and again in a block led by each larger leader."""
    values = every_finite(dtype)
    sizes = values[~values.signbit()]
    # Each magnitude leads a block, with either sign and at any place in it.
    alone = torch.zeros(len(sizes), block, dtype=dtype)
    index = torch.arange(len(sizes))
    alone[index, index % block] = torch.where(index % 3 == 0, -sizes, sizes)
    parts = [alone]
    for leader in leaders:
        below = values[values.abs() <= leader]
        below = torch.nn.functional.pad(below, (0, -len(below) % (block - 1))).view(-1, block - 1)
        parts.append(torch.nn.functional.pad(below, (1, 0), value=leader))
    flat = torch.cat(parts).flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % 512)).view(-1, 512)


def as_blocks(x, block):
    blocks = x.double().numpy().reshape(-1, block)
    return blocks, np.abs(blocks).max(axis=1, keepdims=True)


def assert_bytes(got, wanted):
    np.testing.assert_array_equal(got.view(torch.uint8).cpu().numpy().ravel(), wanted.view(np.uint8).ravel())


def assert_nibbles(got, wanted):
    assert_bytes(torch.stack([got & 15, got >> 4], dim=-1), wanted)


def as_e8m0(ml, exponents):
    """Through float32, since ml_dtypes flushes a float64 2^-127."""
    return np.ldexp(1.0, exponents.clip(-127).astype(int)).astype(np.float32).astype(ml.float8_e8m0fnu)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_helpers_agree_with_ml_dtypes_on_every_value(ml, dtype):
    values = torch.cat([every_finite(dtype), torch.tensor([math.inf, -math.inf], dtype=dtype)])
    assert_nibbles(pack_e2m1(values), values.float().numpy().astype(ml.float4_e2m1fn))
    codes = torch.arange(256, dtype=torch.uint8)
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten().numpy()
    assert_bytes(unpack_e2m1(codes), nibbles.view(ml.float4_e2m1fn).astype(np.float32))
    np.testing.assert_array_equal(ue8m0_to_float(codes), codes.numpy().view(ml.float8_e8m0fnu).astype(np.float32))


@pytest.mark.parametrize("solution", SOLUTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp8_agrees_with_ml_dtypes_on_every_value(ml, dtype, solution, device):
    x = blocks_of_every_value(dtype, 32, [448.0, 1.0, torch.finfo(dtype).max])
    blocks, amax = as_blocks(x, 32)
    scales = as_e8m0(ml, np.ceil(np.log2(amax.clip(1e-300) / 448)))
    values, got = quantize_mxfp8(x.to(device), solution=solution)
    assert_bytes(got, scales)
    assert_bytes(values, (blocks / scales.astype(np.float64)).astype(ml.float8_e4m3fn))


@pytest.mark.parametrize("solution", SOLUTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp4_agrees_with_ml_dtypes_on_every_value(ml, dtype, solution, device):
    x = blocks_of_every_value(dtype, 32, [6.875, 1.0, torch.finfo(dtype).max])
    blocks, amax = as_blocks(x, 32)
    half_significand, exponent = np.frexp(amax.clip(1e-300))
    scales = as_e8m0(ml, exponent - 1 - 2 + (half_significand >= 0.875))
    values, got = quantize_mxfp4(x.to(device), scale_layout="linear", solution=solution)
    assert_bytes(got, scales)
    assert_nibbles(values, (blocks / scales.astype(np.float64)).astype(ml.float4_e2m1fn))


@pytest.mark.parametrize("solution", SOLUTIONS)
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 5 / 2688), (torch.bfloat16, 1 - 2**-24)]
)
def test_nvfp4_agrees_with_ml_dtypes_on_every_value(ml, dtype, scale, solution, device):
    x = blocks_of_every_value(dtype, 16, [6.0, 5.0, torch.finfo(dtype).max])
    blocks, amax = (array.astype(np.float32) for array in as_blocks(x, 16))
    factor = np.float32(scale)
    with np.errstate(all="ignore"):
        scales = (amax / (6 * factor)).clip(0, 448).astype(ml.float8_e4m3fn)
        steps = scales.astype(np.float32) * factor
        elements = np.where(steps > 0, blocks / steps, 0).astype(ml.float4_e2m1fn)
    values, got = quantize_nvfp4(x.to(device), scale, "linear", solution=solution)
    assert_bytes(got, scales)
    assert_nibbles(values, elements)


@pytest.mark.parametrize("solution", SOLUTIONS)
def test_a_bad_value_spoils_its_own_block_and_no_other(solution, device):
    x = torch.ones(1, 128, device=device)
    x[0, 5], x[0, 64:96], x[0, 127] = math.inf, 0, math.nan
    for quantized, spoiled in (
        (quantize_mxfp8(x, solution=solution), 32),
        (quantize_mxfp4(x, scale_layout="linear", solution=solution), 32),
        (quantize_nvfp4(x, 1 / 6, "linear", solution=solution), 16),
    ):
        wanted = x.clone()
        wanted[0, :spoiled] = wanted[0, -spoiled:] = math.nan
        factor = 1 / 6 if spoiled == 16 else 1
        torch.testing.assert_close(dequantize(*quantized) * factor, wanted, equal_nan=True)


@pytest.mark.parametrize("solution", SOLUTIONS)
def test_a_negative_or_nan_tensor_scale_gives_nan(x, solution):
    for scale in -1.0, math.nan:
        scales = quantize_nvfp4(x, x.new_tensor(scale), solution=solution)[1]
        assert unswizzle(scales, 6, 6).float().isnan().all() and scales.view(torch.uint8).count_nonzero() == 36


def test_shapes_and_layouts(x):
    values, scales = quantize_mxfp8(x)
    assert (values.shape, values.dtype, scales.shape, scales.dtype) == (
        x.shape,
        torch.float8_e4m3fn,
        (6, 3),
        torch.uint8,
    )
    (values, linear), (_, swizzled) = quantize_nvfp4(x, 1, "linear"), quantize_nvfp4(x, 1, enable_pdl=True)
    assert (values.shape, linear.shape, swizzled.shape) == ((2, 3, 48), (6, 6), (128, 8))
    assert torch.equal(swizzle(linear).float(), swizzled.float())
    linear, tiled, small = (
        quantize_mxfp4(x, **options)[1] for options in ({"scale_layout": "linear"}, {}, {"scale_layout": "8x4"})
    )
    assert (linear.shape, tiled.shape, small.shape) == ((6, 3), (1, 1, 32, 4, 4), (1, 1, 8, 4))
    assert torch.equal(untile(tiled, 6, 3), linear) and torch.equal(untile(small, 6, 3), linear)
    values, scales = quantize_mxfp4(x[0, 0], None, 16, "linear")
    assert (values.shape, scales.shape) == ((48,), (1, 6))


def test_a_global_scale_multiplies_the_stored_values(x):
    for quantize, one in (quantize_mxfp4, None), (quantize_nvfp4, 1):
        plain = quantize(x, one, scale_layout="linear")
        for scale in 8, x.new_tensor([[8.0]]):
            for got, wanted in zip(quantize(8 * x, scale, scale_layout="linear"), plain, strict=True):
                assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


def test_what_the_quantizers_return_goes_into_mm(x):
    weight = x.view(6, 96).flip(0)
    exact = x.float() @ weight.float().T
    results = []
    for quantize in quantize_mxfp8, quantize_mxfp4:
        (A, A_scales), (B, B_scales) = quantize(x), quantize(weight)
        results.append(mm(A, B, A_scales=A_scales, B_scales=B_scales))
    scale = nvfp4_global_scale(x)
    (A, A_scales), (B, B_scales) = quantize_nvfp4(x, scale), quantize_nvfp4(weight, scale)
    results.append(mm(A, B.T, A_scales=A_scales, B_scales=B_scales.T, alpha=scale * scale))
    errors = [float((result - exact).norm() / exact.norm()) for result in results]
    assert errors[0] < 0.04 and max(errors) < 0.15


@pytest.mark.parametrize("deviation", [1e-20, 0.002, 1e6])
def test_nvfp4_needs_a_global_scale_and_is_then_as_precise_at_any_magnitude(device, deviation):
    weight = (deviation * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))).to(device)
    with pytest.raises(TypeError, match=r"pass scale=nvfp4_global_scale\(x\)"):
        quantize_nvfp4(weight)
    scale = nvfp4_global_scale(weight)
    restored = dequantize(*quantize_nvfp4(weight, scale, "linear", solution="reference"), torch.float64) * scale
    assert (restored - weight).norm() < 0.11 * weight.double().norm()


def test_the_global_scale_skips_what_is_not_finite_and_is_never_zero():
    x = torch.tensor([1, -5376, math.nan, -math.inf], dtype=torch.float16, requires_grad=True)
    scale = nvfp4_global_scale(x)
    assert (scale.tolist(), scale.dtype, scale.requires_grad) == ([2.0], torch.float32, False)
    for nothing in x[2:], x[:0], torch.zeros(16):
        assert nvfp4_global_scale(nothing).tolist() == [2.0**-117]


def test_nothing_to_quantize(x):
    assert [part.shape for part in quantize_mxfp8(x[:0])] == [(0, 3, 96), (0, 3)]
    assert [part.shape for part in quantize_nvfp4(x[0, :0], 2.0)] == [(0, 48), (0, 8)]
    assert [part.shape for part in quantize_mxfp4(x[0, :, :0])] == [(3, 0), (1, 0, 32, 4, 4)]


def test_torch_compile(device):
    def quantize(x, scale):
        return *quantize_mxfp8(x), *quantize_mxfp4(x, 2.0), *quantize_nvfp4(x, scale)

    compiled = torch.compile(quantize, fullgraph=True, backend="aot_eager")
    for rows in 1, 17:
        arguments = torch.randn(rows, 64, device=device).half(), torch.tensor(0.01, device=device)
        for got, wanted in zip(compiled(*arguments), quantize(*arguments), strict=True):
            assert got.dtype == wanted.dtype and torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize_mxfp8(x.int()), "x must be bfloat16"),
        (lambda x: quantize_mxfp8(x[..., :48]), "multiple of 32, got 48"),
        (lambda x: quantize_nvfp4(x[..., :24], 1), "multiple of 16, got 24"),
        (lambda x: quantize_nvfp4(x, 0), "scale must be positive"),
        (lambda x: quantize_nvfp4(x, 1, "8x4"), "unknown scale_layout"),
        (lambda x: quantize_mxfp4(x, x[0, 0]), "global_scale must have one element"),
        (lambda x: quantize_mxfp4(x, scale_size=64), "scale_size must be one of"),
        (lambda x: quantize_mxfp4(x, scale_layout="swizzled"), "unknown scale_layout"),
        (lambda x: dequantize(*quantize_nvfp4(x, 1)), "no shape of linear scales"),
        (lambda x: unswizzle(quantize_nvfp4(x, 1)[1], 6, 9), r"swizzle to \[..., 128, 12\]"),
        (lambda x: untile(quantize_mxfp4(x)[1], 129, 3), "no tiling"),
        (lambda x: pack_e2m1(x[..., :3]), "even length"),
    ],
)
def test_bad_arguments(x, call, message):
    with pytest.raises(ValueError, match=message):
        call(x)
