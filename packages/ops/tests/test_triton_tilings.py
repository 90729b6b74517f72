"""Every way of tiling a GEMM gives the same answer, whichever of them this machine would choose."""

import pytest
import torch

from tokenspeed_kernel.ops.gemm.integers import pack_nibbles
from tokenspeed_kernel.ops.gemm.triton.configs import Tiling, Workload, microscaled_split_k, split_k, whole_k
from tokenspeed_kernel.ops.gemm.triton.matmul import triton_gemm
from tokenspeed_kernel.ops.gemm.triton.mixed import triton_mixed
from tokenspeed_kernel.ops.gemm.triton.w8a8 import triton_w8a8
from tokenspeed_kernel.platform import builtin_platform, builtin_platform_names, platform_for_device


@pytest.mark.parametrize("form", ["dense", "channel", "block"])
@pytest.mark.parametrize(
    ("M", "tiling"),
    [
        (3, Tiling(8, 16, 128, 3, fold=4)),
        (13, Tiling(16, 32, 128, 3, splits=2, fold=2)),
        (29, Tiling(32, 64, 128, 3, splits=8, fold=1)),  # more splits than K has steps
        (70, Tiling(64, 64, 128, 2, splits=4)),
        (600, Tiling(64, 128, 128, 2)),  # two bands of tile rows, the second one short
    ],
)
def test_small_integers_multiply_exactly(device, form, M, tiling):
    N, K, generator = 150, 656, torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(device, torch.float32)

    A, B, bias, alpha = integers(-2, 3, M, K), integers(-2, 3, N, K), integers(-9, 9, N), integers(3, 4, 1)
    a, b, dtype, left, right = None, None, torch.float8_e4m3fn, A, B
    if form == "dense":
        dtype = torch.bfloat16
    elif form == "channel":
        a, b = integers(1, 9, M), integers(1, 9, N)
        left, right = A * a[:, None], B * b[:, None]
    else:
        a, b = integers(1, 9, M, 6), integers(1, 9, 2, 6)
        left = A * a.repeat_interleave(128, 1)[:, :K]
        right = B * b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]

    options = {"alpha": alpha, "bias": bias, "block_size": [128, 128] if form == "block" else None}
    result = triton_gemm(A.to(dtype), B.to(dtype), a, b, torch.float32, choose=lambda *_: tiling, **options)
    assert torch.equal(result.double(), left.double() @ right.double().T * 3 + bias)


@pytest.mark.parametrize("name", builtin_platform_names())
@pytest.mark.parametrize(("itemsize", "block_scaled"), [(1, True), (1, False), (2, False), (4, False)])
def test_choices_cover_the_rows_and_keep_one_order_of_summation(name, itemsize, block_scaled):
    platform = builtin_platform(name)
    for N, K in (7, 16), (576, 1536), (4096, 14336), (128256, 4096):
        workloads = [Workload(1, M, N, K, itemsize, block_scaled, True) for M in range(1, 257)]
        assert len({(t.block_k, t.splits, t.fold) for t in (whole_k(w, platform) for w in workloads)}) == 1
        for w in workloads:
            t = split_k(w, platform)
            assert not t.fold or t.block_m >= w.M
            assert not block_scaled or t.block_k == 128


@pytest.mark.parametrize("chip", ["h100", "a100", "mi300x"])
@pytest.mark.parametrize("M", [3, 13, 29, 70])
def test_a_gpu_s_tiles_multiply_integer_weights_exactly(device, chip, M):
    """Another chip's tiles would not build on a GPU, so there each case takes its own."""
    N, K, generator = 70, 1280 if M == 3 else 600, torch.Generator().manual_seed(0)
    platform = builtin_platform(chip) if device.type == "cpu" else platform_for_device(device)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(device)

    A, codes, zeros, scales = (
        integers(-2, 3, M, K),
        integers(0, 16, N, K),
        integers(0, 16, N, 14),
        integers(1, 9, N, 14),
    )
    groups = torch.arange(K, device=device) // 96
    call = {"name": "int4", "block_size": [1, 96], "B_zeros": zeros.char()}
    call["choose"] = lambda M, N, operands, _: microscaled_split_k(M, N, operands, platform)
    result = triton_mixed(A.half(), pack_nibbles(codes.byte()), None, scales.half(), torch.float32, **call)
    assert torch.equal(result.double(), A.double() @ ((codes - zeros[:, groups]) * scales[:, groups]).double().T)

    by_row, by_column = integers(1, 9, M).float(), integers(1, 9, N).float()
    choose = {"choose": lambda w, _: split_k(w, platform)}
    result = triton_w8a8(A.char(), codes.char(), by_row, by_column, torch.float32, **choose)
    assert torch.equal(result.double(), A.double() @ codes.double().T * by_row[:, None] * by_column)


def test_a_sum_of_int8_products_does_not_wrap(device):
    A, one = torch.full((1, 2**17), -128, dtype=torch.int8, device=device), torch.ones(1, device=device)
    choose = {"choose": lambda *_: Tiling(16, 32, 128 if device.type == "cuda" else 4096, 2)}
    assert triton_w8a8(A, A, one, one, torch.float32, **choose).item() == 2**31
