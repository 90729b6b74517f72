"""The GEMM of 16-bit activations with 4-bit weights, whose programs stay on their SMs. An item is a split of a tile."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_mainloop import (
    Staged,
    Tiled,
    copy_steps,
    gathered,
    in_pieces,
    multiply,
    new_staged,
    scale_places,
    store_piece,
    token_places,
)
from tokenspeed_kernel.ops.gemm.triton.dequant import scale_rows
from tokenspeed_kernel.ops.gemm.triton.epilogue import load_terms
from tokenspeed_kernel.ops.gemm.triton.matmul import banded
from tokenspeed_kernel.ops.sm90.language import column_numbers, hopper, tma
from tokenspeed_kernel.ops.triton_support import View, address, pdl_start
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _item(item: gl.tensor, sizes: gl.tuple, L: gl.constexpr) -> gl.tuple:
    """Its first token and weight row, its split, and that split's range of steps."""
    M, N, steps, _ = sizes
    tiles_m, tiles_n = gl.cdiv(M, L.tokens), gl.cdiv(N, 2 * L.rows)
    split, tile = item // (tiles_m * tiles_n), item % (tiles_m * tiles_n)
    if tiles_m == 1:  # A short GEMM feels the divisions that this saves.
        tile_m, tile_n = tile * 0, tile
    else:
        tile_m, tile_n = banded(tile, tiles_m, tiles_n)
    end = gl.minimum(split * steps + steps, (L.K + L.step - 1) // L.step)
    return tile_m * L.tokens, tile_n * (2 * L.rows), split, split * steps, end


@jit()
def _copy(
    staged: Staged,
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    block_n: gl.tensor,
    sizes: gl.tuple,
    L: gl.constexpr,
) -> None:
    M, N, _, items = sizes
    step = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        m, n, _split, first, end = _item(item, sizes, L)
        if L.copy != "tma":
            tokens = m + token_places(L)[0]
            source = gathered(x, tokens, tokens < M, L)
        else:
            source = Tiled(x, m)
        rows = gl.minimum(n + scale_places(L)[0], N - 1) // block_n
        at_scales = scale_rows(scales, L.scale_row_stride, L.scale_stride, rows, L.swizzled)
        at_zeros = None if zeros is None else scale_rows(zeros.data, zeros.row_stride, zeros.column_stride, rows, False)
        step = copy_steps(staged, step, source, w, (n,), at_scales, at_zeros, (first, end), L)


@jit()
def _multiply(
    staged: Staged,
    out: View,
    alpha: gl.tensor | None,
    bias: View | None,
    sizes: gl.tuple,
    L: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    M, N, _, items = sizes
    step = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        m, n, split, first, end = _item(item, sizes, L)
        n += GROUP * L.rows
        sums, step = multiply(staged, step, end - first, L.step, L, GROUP, L.tokens)
        pieces = in_pieces(sums)
        columns = n + column_numbers(pieces[0])[None, :]
        _m, _n, factor, offset = load_terms(None, None, alpha, bias, 0, 0, columns, M, N)
        for piece in gl.static_range(len(pieces)):
            values, row = pieces[piece] * factor + gl.cast(offset, gl.float32), m + piece * pieces[0].shape[0]
            store_piece(address(out, split, row, n), out.row_stride, values, M - row, N - n)


@jit(varying=("M", "steps", "items"))
def mixed_gemm_kernel(
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    out: View,
    alpha: gl.tensor | None,
    bias: View | None,
    M: gl.tensor,
    N: gl.tensor,
    steps: gl.tensor,
    items: gl.tensor,
    block_n: gl.tensor,
    BF16: gl.constexpr,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`out` has a matrix for each split of `steps`, with contiguous rows. `block_n` weight rows share their scales."""
    sizes = M, N, steps, items
    staged = new_staged(w, gl.bfloat16 if BF16 else gl.float16, L)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    gl.warp_specialize(
        [
            (_multiply, (staged, out, alpha, bias, sizes, L, 0)),
            (_multiply, (staged, out, alpha, bias, sizes, L, 1)),
            (_copy, (staged, x, w, scales, zeros, block_n, sizes, L)),
        ],
        [4, 4],
        [L.consumer_registers, L.producer_registers],
    )
