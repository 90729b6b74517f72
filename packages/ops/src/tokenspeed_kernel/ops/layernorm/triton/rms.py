"""RMS norm over the rows of a matrix, after an optional residual and before an optional quantization."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.triton.fused import quantizing, row_factor, store_result
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.rows import whole_rows


@jit()
def _load(
    x: View, residual: View | None, weight: View, m: tl.tensor, k: tl.tensor, inside: tl.tensor, GEMMA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sums, and the sums times their weights."""
    sums = tl.load(address(x, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        sums += tl.load(address(residual, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    weights = tl.load(address(weight, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    return sums, sums * (weights + 1.0 if GEMMA else weights)


@jit(varying=("M",))
def _rmsnorm_kernel(
    x: View,
    residual: View | None,
    residual_out: View | None,
    weight: View,
    eps: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    GEMMA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    out: View,
    scales: View | None,
    scale: tl.tensor | None,
    GROUP: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    M = tl.program_id(0).to(tl.int64) + 1 if ROWS == 1 else M  # The compiler then drops the rows' masks.
    ks = tl.arange(0, COLUMNS)[None, :]
    sums, weighted = _load(x, residual, weight, m, ks, (m < M) & (ks < K), GEMMA)
    if residual_out is not None and K <= COLUMNS:  # These stores then overlap the reduction.
        tl.store(address(residual_out, 0, m, ks), sums, mask=(m < M) & (ks < K))
    squares, largest = sums * sums, finite_magnitude(weighted)
    for first in range(COLUMNS, K, COLUMNS):
        sums, weighted = _load(x, residual, weight, m, first + ks, (m < M) & (first + ks < K), GEMMA)
        squares, largest = squares + sums * sums, tl.maximum(largest, finite_magnitude(weighted))
    inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / K) + eps)
    amax = finite_magnitude(tl.max(largest, 1, keep_dims=True) * inverse)
    factor = row_factor(amax, scales, scale, m, M, GROUP, FP8_MAX)

    for first in range(0, K, COLUMNS):
        inside = (m < M) & (first + ks < K)
        if K > COLUMNS:
            sums, weighted = _load(x, residual, weight, m, first + ks, inside, GEMMA)
            tl.debug_barrier()  # in place, another thread may store what this one loads
            if residual_out is not None:
                tl.store(address(residual_out, 0, m, first + ks), sums, mask=inside)
        store_result(weighted * inverse, factor, out, scales, m, first, M, K, GROUP, FP8_MAX)


@replayed()
def rmsnorm_quantize_fp8(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    M, K = x.shape
    tile = whole_rows(K, group_size)
    sums = (None, None) if residual is None or residual_out is None else (view(residual), view(residual_out))
    with launching(x):
        _rmsnorm_kernel[(ceil_div(M, tile.rows),)](
            *(view(x), *sums, view(weight), float(eps), M, K, gemma, tile.rows, tile.columns),
            **quantizing(out, scales, scale, group_size),
            **early(x, enable_pdl, tile.warps),
        )
    return (out, scales) if residual is None else (out, scales, residual_out)


def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    residual_out: torch.Tensor | None,
    enable_pdl: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    rmsnorm_quantize_fp8(x, weight, eps, gemma, residual, residual_out, out, None, None, None, enable_pdl)
    return out if residual_out is None else (out, residual_out)
