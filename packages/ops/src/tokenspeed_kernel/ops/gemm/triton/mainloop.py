"""Loops over K that multiply a tile of activations by a tile of weights, given pointers to the starts of their rows.

Each returns float32 [activation rows, weight rows], but puts the weights on the long side of the matrix instruction. A
few activations then waste little of it, and weights that were dequantized in registers can stay there.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.gemm.triton.dequant import (
    PackedRows,
    dequantize_e4m3,
    load_microscaled,
    load_scales,
    reorder,
)
from tokenspeed_kernel.ops.triton_support import jit, tl


class Activations(NamedTuple):
    rows: Any
    stride: Any  # along K
    used: Any  # the other rows read as zeros


@jit()
def load_weights(rows: tl.tensor, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    ks = tl.arange(0, BLOCK_K)[None, :]
    at = rows[:, None] + ks + k
    return tl.load(at) if K % BLOCK_K == 0 else tl.load(at, mask=ks < K - k, other=0.0)


@jit()
def load_activations(x: Activations, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    ks = tl.arange(0, BLOCK_K)[None, :]
    at = x.rows[:, None] + ks.to(tl.int64) * x.stride + tl.cast(k, tl.int64) * x.stride
    return tl.load(at, mask=x.used[:, None] if K % BLOCK_K == 0 else x.used[:, None] & (ks < K - k), other=0.0)


@jit()
def mainloop_dense(x: Activations, w: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """From 64 rows on, the activations fill the long side themselves, and the result needs no transposing."""
    SWAP: tl.constexpr = x.rows.shape[0] < 64
    acc = tl.zeros((w.shape[0], x.rows.shape[0]) if SWAP else (x.rows.shape[0], w.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        a, b = load_activations(x, k, K, BLOCK_K), load_weights(w, k, K, BLOCK_K)
        acc = tl.dot(b, a.T, acc, input_precision="ieee") if SWAP else tl.dot(a, b.T, acc, input_precision="ieee")
    return acc.T if SWAP else acc


@jit()
def mainloop_block_fp8(
    x: Activations, w: tl.tensor, scales: tl.tensor, K: tl.constexpr, STAGES: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """`w` points to FP8 bytes, and `scales` to each row's float32 scales, one for 128 of them."""
    acc = tl.zeros((w.shape[0], x.rows.shape[0]), tl.float32)
    for k in tl.range(0, K, 128, num_stages=STAGES):
        a = load_activations(x, k, K, 128)
        b = dequantize_e4m3(load_weights(w, k, K, 128), a.dtype, PTX)
        acc += tl.dot(b, a.T, input_precision="ieee") * tl.load(scales + k // 128)[:, None]
    return acc.T


@jit()
def mainloop_microscaled(
    x: tl.tuple,
    w: PackedRows,
    start: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    T: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The part of the GEMM from `start` to `end`, each a multiple of the step or else `K`.

    x is `Prepared` in the order for wgmma, and `Activations` in any other.
    """
    ORDER: tl.constexpr = T.order
    BLOCK_K: tl.constexpr = T.block_k
    TOKENS: tl.constexpr = T.tokens
    acc = tl.zeros((w.codes.shape[0], TOKENS), tl.float32)
    # Triton loads scales ahead only from rows aligned to 4 bytes, and for wgmma it is faster to do that here anyway.
    AHEAD: tl.constexpr = ORDER != "mma" or K % 128 != 0
    if AHEAD:
        ahead = load_scales(w, start, K, BLOCK_K, FORMAT)
    for k in range(start, end, BLOCK_K):
        scales = load_scales(w, k + BLOCK_K * AHEAD, K, BLOCK_K, FORMAT)
        if AHEAD:
            scales, ahead = ahead, scales
        a = x.tiles.load([x.first_row, k]) if ORDER == "wgmma" else reorder(load_activations(x, k, K, BLOCK_K), ORDER)
        b = reorder(load_microscaled(w, scales, k, K, BLOCK_K, FORMAT, PTX), ORDER)
        if a.dtype == tl.bfloat16:
            acc = tl.dot(b, a.T, acc)
        elif a.dtype == tl.float32:
            acc = tl.dot(b.to(tl.float32), a.T, acc, input_precision="ieee")
        elif FORMAT == "nvfp4":
            acc = tl.dot(b.to(tl.float32).to(tl.float16), a.T, acc)
        else:  # float16 lacks the range of a UE8M0 scale, and bfloat16 the digits of float16. TF32 has both.
            acc = tl.dot(b.to(tl.float32), a.to(tl.float32).T, acc)
        if T.drain:  # Any other use of the accumulator makes Triton wait for the dot. The move itself costs nothing.
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
    return acc.T
