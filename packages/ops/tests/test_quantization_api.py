"""The quantizers as a caller meets them."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm import fp8_utils

FP8 = torch.float8_e4m3fn


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 300, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def test_static_rounds_to_even_saturates_and_keeps_nan(device):
    x = torch.tensor([17, 19, 1.97, 1e6, -torch.inf, torch.nan], device=device)
    expected = torch.tensor([16, 20, 2, 448, -448, torch.nan], device=device)
    for result in tk.quantize_fp8(x), tk.quantize_fp8(4 * x, 4), tk.quantize_fp8(4 * x, x.new_tensor(4)):
        assert result.dtype == FP8
        torch.testing.assert_close(result.float(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("granularity", "group_size", "shape"),
    [("tensor", None, (1,)), ("token", None, (6, 1)), ("token_group", 128, (6, 3)), ("token_group", 1000, (6, 1))],
)
def test_scales_are_token_major_multipliers(x, granularity, group_size, shape):
    values, scales = tk.quantize_fp8_with_scale(x, granularity, group_size)
    assert (values.shape, values.dtype, scales.shape) == (x.shape, FP8, shape)
    assert scales.is_contiguous() and values.float().abs().max() == 448
    spread = scales.repeat_interleave(group_size or 300, -1)[..., :300]
    torch.testing.assert_close(values.float().view(6, 300) * spread, x.float().view(6, 300), rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(("granularity", "group_size"), [("tensor", None), ("token", None), ("token_group", 64)])
def test_ue8m0_rounds_scales_up_to_powers_of_two_and_packs_them(x, granularity, group_size):
    _, exact = tk.quantize_fp8_with_scale(x, granularity, group_size)
    _, exponents = tk.quantize_fp8_with_scale(x, granularity, group_size, "ue8m0")
    _, packed = tk.quantize_fp8_with_scale(x, granularity, group_size, "packed_ue8m0")
    assert torch.equal(exponents, (exact.double().log2().ceil() + 127).to(torch.uint8))
    unpacked = torch.stack([packed >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(-2)
    assert packed.dtype == torch.int32
    assert torch.equal(unpacked[..., : exponents.shape[-1]], exponents.int())
    assert not unpacked[..., exponents.shape[-1] :].any()


def test_a_padding_row_of_nan_leaves_the_tensor_scale_alone(x):
    padded = torch.cat([x, torch.full_like(x, torch.nan)])
    assert torch.equal(tk.quantize_fp8_with_scale(padded)[1], tk.quantize_fp8_with_scale(x)[1])


@pytest.mark.parametrize("encoding", ["float32", "ue8m0", "packed_ue8m0"])
def test_no_tokens(x, encoding):
    empty = x[0, :0]
    assert tk.quantize_fp8(empty).shape == (0, 300)
    values, scales = tk.quantize_fp8_with_scale(empty, "token_group", 64, encoding, column_major_scales=True)
    assert (values.shape, scales.shape) == ((0, 300), (0, 2 if encoding == "packed_ue8m0" else 5))
    assert tk.quantize_fp8_with_scale(empty, scale_encoding=encoding)[1].shape == (1,)


def test_shorthands(x):
    rows = x.view(6, 300)
    _, plain = fp8_utils.per_token_group_quant_fp8(rows, 128)
    for aligned, strides in (False, (1, 6)), (True, (1, 8)):
        _, scales = fp8_utils.per_token_group_quant_fp8(rows, 128, True, aligned)
        assert scales.stride() == strides and torch.equal(scales, plain)
    assert fp8_utils.per_token_group_quant_fp8(rows, 128, True, True, True)[1].dtype == torch.int32
    assert torch.equal(fp8_utils.per_token_quant_fp8(rows)[1], plain.amax(1, keepdim=True))
    values, scales = fp8_utils.static_quant_fp8(rows, plain.max(), repeat_scale=True)
    assert scales.shape == (6, 1) and values.float().abs().max() == 448


def test_block_scales_follow_ragged_blocks(device):
    levels = torch.tensor([[1.0, 2, 4], [8, 16, 32]], device=device)
    weight = levels.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :300]
    values, scales = fp8_utils.per_block_quant_fp8(weight)
    assert values.shape == weight.shape and (values.float() == 448).all()
    torch.testing.assert_close(scales, levels / 448)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tk.quantize_fp8(x.int()), "x must be bfloat16"),
        (lambda x: tk.quantize_fp8(x[0, 0, 0]), "at least one axis"),
        (lambda x: tk.quantize_fp8(x, 0.0), "positive and finite"),
        (lambda x: tk.quantize_fp8(x, x[0, 0]), "one element"),
        (lambda x: tk.quantize_fp8_with_scale(x, "channel"), "unknown granularity"),
        (lambda x: tk.quantize_fp8_with_scale(x, "token_group"), "positive integer group_size"),
        (lambda x: tk.quantize_fp8_with_scale(x, "token_group", -1), "positive integer group_size"),
        (lambda x: tk.quantize_fp8_with_scale(x, group_size=128), "group_size needs"),
        (lambda x: tk.quantize_fp8_with_scale(x, scale_encoding="e8m0"), "unknown scale_encoding"),
        (lambda x: tk.quantize_fp8_with_scale(x, dtype=torch.int8), "dtype must be"),
    ],
)
def test_bad_arguments(x, call, message):
    with pytest.raises(ValueError, match=message):
        call(x)
