"""The GEMM of 16-bit activations with 4-bit weights, with one program for each SM. An item is a split of a tile."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_mainloop import (
    Groups,
    Staged,
    copy_step,
    multiply,
    new_staged,
    scale_places,
)
from tokenspeed_kernel.ops.gemm.triton.epilogue import load_terms
from tokenspeed_kernel.ops.gemm.triton.matmul import banded
from tokenspeed_kernel.ops.sm90.language import hopper, row_numbers, store_rows, tma
from tokenspeed_kernel.ops.triton_support import View, address, pdl_start
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _item(item: gl.tensor, staged: Staged, sizes: gl.tuple) -> gl.tuple:
    """Its first token and weight row, its split, and that split's columns."""
    M, N, K, k_per_split = sizes
    tiles_m, tiles_n = gl.cdiv(M, staged.x.shape[1]), gl.cdiv(N, 2 * staged.w.shape[1])
    split = item // (tiles_m * tiles_n)
    tile_m, tile_n = banded(item % (tiles_m * tiles_n), tiles_m, tiles_n)
    start = split * k_per_split
    return tile_m * staged.x.shape[1], tile_n * 2 * staged.w.shape[1], split, start, gl.minimum(start + k_per_split, K)


@jit()
def _copy(
    staged: Staged, x: tma.tensor_descriptor, w: tma.tensor_descriptor, sizes: gl.tuple, items: gl.tensor
) -> None:
    step = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        m, n, _, start, end = _item(item, staged, sizes)
        for k in range(start, end, 64):
            copy_step(staged, step, x, w, m, n, k)
            step += 1


@jit()
def _groups(matrix: View, rows: gl.tensor, SWIZZLED: gl.constexpr) -> Groups:
    if SWIZZLED:  # 512 bytes hold 4 scales of 128 rows, with rows that are 32 apart side by side
        return Groups(address(matrix, 0, rows // 128 * 128, 0) + rows % 32 * 16 + rows % 128 // 32 * 4, 1, 512)
    else:
        return Groups(address(matrix, 0, rows, 0), matrix.column_stride, 4 * gl.cast(matrix.column_stride, gl.int64))


@jit()
def _store(values: gl.tensor, first: gl.tensor, stride: gl.tensor, tokens: gl.tensor, rows: gl.tensor) -> None:
    """The accumulator is the transpose of the result."""
    result = values.to(first.dtype.element_ty).permute(1, 0)
    if first.dtype.element_ty != gl.float32:  # Eight neighbours of float32 fill a sector as they lie.
        result = gl.convert_layout(result, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    store_rows(first, stride, result, tokens, rows)


@jit()
def _multiply(
    staged: Staged,
    scales: View,
    zeros: View | None,
    out: View,
    alpha: gl.tensor | None,
    bias: View | None,
    sizes: gl.tuple,
    items: gl.tensor,
    block_n: gl.tensor,
    F: gl.constexpr,
    SWIZZLED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    M, N, K, _ = sizes
    step = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        m, n, split, start, end = _item(item, staged, sizes)
        n += GROUP * staged.w.shape[1]
        rows = gl.minimum(n + scale_places(staged, F)[0], N - 1) // block_n
        acc, step = multiply(
            staged,
            step,
            _groups(scales, rows, SWIZZLED),
            None if zeros is None else _groups(zeros, rows, False),
            (start, end, K),
            F,
            GROUP,
        )
        _m, _n, factor, offset = load_terms(None, None, alpha, bias, 0, 0, n + row_numbers(acc)[:, None], M, N)
        _store(acc * factor + gl.cast(offset, gl.float32), address(out, split, m, n), out.row_stride, M - m, N - n)


@jit(varying=("M", "items"))
def mixed_gemm_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: View,
    zeros: View | None,
    out: View,
    alpha: gl.tensor | None,
    bias: View | None,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    k_per_split: gl.tensor,
    items: gl.tensor,
    block_n: gl.tensor,
    F: gl.constexpr,
    SWIZZLED: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`out` has a matrix for each split, with contiguous rows. `block_n` rows of the weights share their scales."""
    staged = new_staged(x, w, STAGES)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    sizes = M, N, K, k_per_split
    gl.warp_specialize(
        [
            (_multiply, (staged, scales, zeros, out, alpha, bias, sizes, items, block_n, F, SWIZZLED, 0)),
            (_multiply, (staged, scales, zeros, out, alpha, bias, sizes, items, block_n, F, SWIZZLED, 1)),
            (_copy, (staged, x, w, sizes, items)),
        ],
        [4, 1],
        [232, 40],
    )
