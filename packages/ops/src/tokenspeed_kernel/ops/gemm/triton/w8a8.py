"""GEMM of two one-byte operands: INT8 with a scale for each row and column, and FP8 in blocks of 64 x 64.

It takes the tilings of FP8 in `matmul.py`, none of which has been timed on these formats.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.scaled_formats import SMALL_BLOCK, W8A8
from tokenspeed_kernel.ops.gemm.triton.configs import Tiling, Workload, split_k, whole_k
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, finish, load_terms, scaling, sum_splits
from tokenspeed_kernel.ops.gemm.triton.matmul import banded, split_k_kernel, whole_k_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, has_aligned_rows
from tokenspeed_kernel.ops.triton_support import (
    TRITON,
    Chain,
    View,
    address,
    has_pdl,
    jit,
    launching,
    pdl_start,
    replayed,
    tl,
    view,
)
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel, operand, regained
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import CapabilityRequirement, PlatformInfo, platform_for_device

_LONGEST_SUM = 2**17 - 128  # of INT8 products that an int32 always holds


@jit(varying=("M",))
def _w8a8_kernel(
    a: View,
    b: View,
    a_blocks: View | None,
    b_blocks: View | None,
    out: View,
    m_scales: View | None,
    n_scales: View | None,
    alpha: tl.tensor | None,
    bias: View | None,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_per_split: tl.tensor,
    T: tl.constexpr,
    FNUZ: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A few rows of A go on the short side of the matrix instruction, so such a tile holds the transpose."""
    if PDL:
        pdl_start()
    SWAP: tl.constexpr = T.block_m < 64
    BLOCK_K: tl.constexpr = T.block_k
    tile_m, tile_n = banded(tl.program_id(0), tl.cdiv(M, T.block_m), tl.cdiv(N, T.block_n))
    m, n = tile_m * T.block_m + tl.arange(0, T.block_m), tile_n * T.block_n + tl.arange(0, T.block_n)
    split, ks = tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    a_tile, b_tile = address(a, 0, m[:, None], ks), address(b, 0, n[:, None], ks)
    at_m, at_n = m.expand_dims(0 if SWAP else 1), n.expand_dims(1 if SWAP else 0)
    end = tl.minimum(K, (split + 1) * k_per_split)

    acc = tl.zeros((at_m + at_n).shape, tl.int32 if a_blocks is None else tl.float32)
    for k in tl.range(split * k_per_split, end, BLOCK_K, num_stages=T.stages):
        x = tl.load(a_tile + tl.cast(k, tl.int64) * a.column_stride, mask=(m[:, None] < M) & (ks < end - k), other=0.0)
        w = tl.load(b_tile + tl.cast(k, tl.int64) * b.column_stride, mask=(n[:, None] < N) & (ks < end - k), other=0.0)
        if a_blocks is None:
            acc = tl.dot(w, x.T, acc, out_dtype=tl.int32) if SWAP else tl.dot(x, w.T, acc, out_dtype=tl.int32)
        else:
            x, w = operand(x, FNUZ), operand(w, FNUZ)
            x_scales = tl.load(address(a_blocks, 0, m, k // BLOCK_K), mask=m < M, other=0.0)
            w_scales = tl.load(address(b_blocks, 0, n // BLOCK_K, k // BLOCK_K), mask=n < N, other=0.0)
            if SWAP:
                acc += tl.dot(w, x.T) * (w_scales[:, None] * x_scales[None, :])
            else:
                acc += tl.dot(x, w.T) * (x_scales[:, None] * w_scales[None, :])
    sums = acc.to(tl.float32) if a_blocks is None else regained(regained(acc, a.data, FNUZ), b.data, FNUZ)
    finish(sums, load_terms(m_scales, n_scales, alpha, bias, 0, at_m, at_n, M, N), out, split, at_m, at_n, M, N)


@replayed()
def triton_w8a8(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    choose: Callable[[Workload, PlatformInfo], Tiling],
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """`mm` with a tuned `config`'s tiles, else those from `choose`. Further splits take the place of a fold."""
    (M, K), N = A.shape, len(B)
    chain = Chain(platform := platform_for_device(A.device), enable_pdl)
    w = Workload(1, M, N, K, 1, block_size is not None, K % 16 == 0 and has_aligned_rows(A) and has_aligned_rows(B))
    t = Tiling(**config) if config and w.vectorized else choose(w, platform)
    fold, step = max(t.fold, 1), t.block_k if block_size is None else block_size[1]
    k_per_split = min(ceil_div(K, step * t.splits * fold) * step, _LONGEST_SUM // step * step)
    rows = t.block_m if block_size is None else max(t.block_m, 16)  # Triton 3.6 would widen FP8 for 8 rows.
    t, splits = Tiling(rows, t.block_n * fold, step, t.stages, t.warps), ceil_div(K, k_per_split)

    if out is None:
        out = A.new_empty((M, N), dtype=out_dtype)
    blocks, last = scaling(out, A_scales, B_scales, block_size, alpha, bias)
    parts = A.new_empty((splits, M, N), dtype=torch.float32) if splits > 1 else None
    with launching(A):
        _w8a8_kernel[ceil_div(M, t.block_m) * ceil_div(N, t.block_n), splits](
            *(view(for_kernel(A)), view(for_kernel(B)), *blocks, *(last if parts is None else Epilogue(view(parts)))),
            *(M, N, K, k_per_split, t, platform.is_fp8e4m3fnuz),
            **matrix_options(t.warps, t.stages, platform, fp8=True),
            **chain.next(),
        )
        if parts is not None:
            sum_splits(parts, last, has_pdl(platform))
    return out


_whole_k, _split_k = partial(triton_w8a8, choose=whole_k), partial(triton_w8a8, choose=split_k)


def register_small_blocks(
    dtype: torch.dtype, on: CapabilityRequirement, suffix: str = "", mixes_with: torch.dtype | None = None
) -> None:
    """As `matmul.register_fp8`."""
    pairs = [(dtype, dtype), *([(dtype, mixes_with), (mixes_with, dtype)] if mixes_with else [])]
    forms = [formats.per_block(b, SMALL_BLOCK, a_dtype=a) for a, b in pairs]
    whole_k_kernel("gemm.mm", name=f"triton_mm_fp8_block64{suffix}", on=on, formats=forms)(_whole_k)
    split_k_kernel(name=f"triton_mm_fp8_block64_splitk{suffix}", on=on, formats=forms)(_split_k)


whole_k_kernel("gemm.mm", name="triton_mm_int8", formats=W8A8)(_whole_k)
split_k_kernel(name="triton_mm_int8_splitk", formats=W8A8)(_split_k)
register_small_blocks(torch.float8_e4m3fn, TRITON)
