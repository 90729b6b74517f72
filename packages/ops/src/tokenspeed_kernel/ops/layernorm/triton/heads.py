"""RMS norm of each head of the queries and of the keys, in one launch."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.rows import whole_rows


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
