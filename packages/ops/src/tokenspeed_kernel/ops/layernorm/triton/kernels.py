"""RMSNorm of rows, after an optional residual and before an optional quantization, and of the heads of q and k."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.layernorm.formats import qk_signature
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.ops.quantization.triton.epilogue import quantizing, row_factor, row_kernel, store_result
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.rows import whole_rows


@jit()
def _load(
    x: View, residual: View | None, weight: View, m: tl.tensor, k: tl.tensor, inside: tl.tensor, GEMMA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x + residual, and that times the weights."""
    total = tl.load(address(x, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(address(residual, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    weights = tl.load(address(weight, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    return total, total * (weights + 1.0 if GEMMA else weights)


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
    total, weighted = _load(x, residual, weight, m, ks, (m < M) & (ks < K), GEMMA)
    if residual_out is not None and K <= COLUMNS:  # These stores then overlap the reduction.
        tl.store(address(residual_out, 0, m, ks), total, mask=(m < M) & (ks < K))
    squares, largest = total * total, finite_magnitude(weighted)
    for first in range(COLUMNS, K, COLUMNS):
        total, weighted = _load(x, residual, weight, m, first + ks, (m < M) & (first + ks < K), GEMMA)
        squares, largest = squares + total * total, tl.maximum(largest, finite_magnitude(weighted))
    inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / K) + eps)
    amax = finite_magnitude(tl.max(largest, 1, keep_dims=True) * inverse)
    factor = row_factor(amax, scales, scale, m, M, GROUP, FP8_MAX)

    for first in range(0, K, COLUMNS):
        inside = (m < M) & (first + ks < K)
        if K > COLUMNS:
            total, weighted = _load(x, residual, weight, m, first + ks, inside, GEMMA)
            tl.debug_barrier()  # in place, another thread may store what this one loads
            if residual_out is not None:
                tl.store(address(residual_out, 0, m, first + ks), total, mask=inside)
        store_result(weighted * inverse, factor, out, scales, m, first, M, K, GROUP, FP8_MAX)


@row_kernel("layernorm.rmsnorm_quantize_fp8", traits={"dtype": {torch.float8_e4m3fn}})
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
    residuals = (None, None) if residual is None or residual_out is None else (view(residual), view(residual_out))
    with launching(x):
        _rmsnorm_kernel[(ceil_div(M, tile.rows),)](
            *(view(x), *residuals, view(weight), float(eps), M, K, gemma, tile.rows, tile.columns),
            **quantizing(out, scales, scale, group_size),
            **early(x, enable_pdl, tile.warps),
        )
    return (out, scales) if residual is None else (out, scales, residual_out)


@row_kernel("layernorm.rmsnorm")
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


@jit()
def _normalize(
    x: View,
    weight: View,
    out: View,
    eps: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GEMMA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, channel = row // HEADS, row % HEADS, tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (channel < SIZE)
    values = tl.load(address(x, token, head, channel), mask=inside, other=0.0).to(tl.float32)
    weights = tl.load(address(weight, token, head, channel), mask=inside, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / SIZE) + eps)
    result = values * (weights + 1.0 if GEMMA else weights) * inverse
    tl.store(address(out, token, head, channel), result, mask=inside)


@jit(varying=("tokens", "q_tiles"))
def _qk_rmsnorm_kernel(
    q: View,
    q_weight: View,
    q_out: View,
    k: View,
    k_weight: View,
    k_out: View,
    eps: tl.tensor,
    tokens: tl.tensor,
    q_tiles: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GEMMA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    tile = tl.program_id(0)
    if tile < q_tiles:
        _normalize(q, q_weight, q_out, eps, tile, tokens, Q_HEADS, SIZE, GEMMA, ROWS, COLUMNS)
    else:
        _normalize(k, k_weight, k_out, eps, tile - q_tiles, tokens, K_HEADS, SIZE, GEMMA, ROWS, COLUMNS)


@row_kernel("layernorm.qk_rmsnorm", formats=[qk_signature(dtype) for dtype in FLOAT_DTYPES])
@replayed()
def qk_rmsnorm(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    gemma: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    (tokens, q_heads, size), k_heads = q.shape, k.shape[1]
    tile = whole_rows(size)
    q_tiles = ceil_div(tokens * q_heads, tile.rows)
    with launching(q):
        _qk_rmsnorm_kernel[(q_tiles + ceil_div(tokens * k_heads, tile.rows),)](
            *(view(q), view(q_weight), view(q_out), view(k), view(k_weight), view(k_out), float(eps), tokens, q_tiles),
            *(max(q_heads, 1), max(k_heads, 1), size, gemma, tile.rows, next_power_of_2(size)),
            **early(q, enable_pdl, tile.warps),
        )
    return q_out, k_out
