"""The FP8 and INT8 GEMM for a few rows of A, in one launch whose time goes into streaming B from memory.

Like the portable skinny kernel, it computes the transpose, and folds slices of K into further rows so that a narrow B
still covers every SM. Block scales travel with their operands, and a step has several tiles under way at once, so one
program for each SM keeps up with memory and K need not be split.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.gluon_sm90.mainloop import zeros_for
from tokenspeed_kernel.ops.gemm.triton.epilogue import load_terms
from tokenspeed_kernel.ops.sm90.language import (
    async_copy,
    async_load,
    cache_lines,
    column_numbers,
    hopper,
    lanes,
    prefetch_rows,
    row_numbers,
)
from tokenspeed_kernel.ops.triton_support import View, address, pdl_start
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _copy_step(
    tiles: gl.tuple,
    sources: gl.tuple,
    step: gl.tensor,
    K: gl.tensor,
    T: gl.constexpr,
    STAGES: gl.constexpr,
    SCALED: gl.constexpr,
) -> None:
    w_tiles, x_tiles, scale_tiles = tiles
    w, w_ks, x, x_ks, x_inside, scales, scale_ks, scale_stride = sources
    if step * (128 * T.fold * T.depth) < K:
        for tile in gl.static_range(gl.constexpr(T.depth)):
            place, k = step % STAGES * T.depth + tile, (step * T.depth + tile) * (128 * T.fold)
            async_load(w_tiles.index(place), w + k, mask=w_ks < K - k, cache_modifier=".cg")
            async_load(x_tiles.index(place), x + k, mask=x_inside & (x_ks < K - k), cache_modifier=".cg")
            if SCALED:
                async_load(scale_tiles.index(place), scales + k // 128 * scale_stride, mask=scale_ks < K - k)
    async_copy.commit_group()


@jit()
def _factors(scales: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    """A's scales for the columns lie before B's."""
    COLUMNS: gl.constexpr = acc.shape[1]
    layout: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    return (scales.slice(0, COLUMNS).load(layout) * scales.slice(COLUMNS, COLUMNS).load(layout))[None, :]


@jit(varying=("M",))
def w8a8_skinny_kernel(
    a: View,
    b: View,
    a_blocks: View | None,
    b_blocks: View | None,
    out: View,
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    T: gl.constexpr,
    STAGES: gl.constexpr,
    AHEAD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The operands are as in the portable GEMM. `AHEAD` cache lines of each row of B are prefetched."""
    WIDTH: gl.constexpr = 64 // T.fold
    COLUMNS: gl.constexpr = T.fold * T.rows
    SCALED: gl.constexpr = a_blocks is not None
    first_n, first_m = gl.program_id(0) * WIDTH, gl.program_id(1) * T.rows
    if AHEAD:
        prefetch_rows(b, first_n, N, K, WIDTH, AHEAD)
    if PDL:
        pdl_start()

    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    tiles = (
        gl.allocate_shared_memory(b.data.dtype.element_ty, [STAGES * T.depth, 64, 128], swizzled),
        gl.allocate_shared_memory(a.data.dtype.element_ty, [STAGES * T.depth, COLUMNS, 128], swizzled),
        gl.allocate_shared_memory(gl.float32, [STAGES * T.depth, 2 * COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    rows, places = cache_lines(64, 128)
    w_ks = rows % T.fold * 128 + places
    w = address(b, 0, gl.minimum(first_n + rows // T.fold, N - 1), 0) + w_ks
    columns, places = cache_lines(COLUMNS, 128)
    m, x_ks = first_m + columns % T.rows, columns // T.rows * 128 + places
    x = address(a, 0, m, 0) + x_ks
    if a_blocks is not None and b_blocks is not None:
        lane = lanes(2 * COLUMNS)
        of_a, block = lane < COLUMNS, lane % COLUMNS // T.rows
        own = address(a_blocks, 0, gl.minimum(first_m + lane % T.rows, M - 1), block)
        scales = gl.where(of_a, own, address(b_blocks, 0, first_n // 128, block))
        stride = gl.where(of_a, a_blocks.column_stride, b_blocks.column_stride).to(gl.int64)
        sources = w, w_ks, x, x_ks, m < M, scales, 128 * block, stride
    else:
        sources = w, w_ks, x, x_ks, m < M, w, w_ks, K
    for step in range(STAGES - 1):
        _copy_step(tiles, sources, step, K, T, STAGES, SCALED)

    zeros = zeros_for(b.data.dtype.element_ty, COLUMNS)
    on_diagonal = (row_numbers(zeros) % T.fold)[:, None] == (column_numbers(zeros) // T.rows)[None, :]
    like = _unfolded(zeros, T)
    out_n, out_m = first_n + row_numbers(like)[:, None], first_m + column_numbers(like)[None, :]
    by_m, by_n, factor, offset = load_terms(m_scales, n_scales, alpha, bias, 0, out_m, out_n, M, N)

    acc = zeros
    for step in range(gl.cdiv(K, 128 * T.fold * T.depth)):
        async_copy.wait_group(STAGES - 2)
        first = step % STAGES * T.depth
        pending = ()  # type: gl.tuple
        for tile in gl.static_range(gl.constexpr(T.depth)):
            operands = tiles[0].index(first + tile), tiles[1].index(first + tile).permute((1, 0))
            pending += (hopper.warpgroup_mma(operands[0], operands[1], zeros, use_acc=False, is_async=True),)
        _copy_step(tiles, sources, step + STAGES - 1, K, T, STAGES, SCALED)
        for tile in gl.static_range(gl.constexpr(T.depth)):
            by_column = _factors(tiles[2].index(first + tile), zeros) if SCALED else 1
            acc += hopper.warpgroup_mma_wait(T.depth - 1 - tile, deps=[pending[tile]]) * by_column

    result = _unfolded(gl.where(on_diagonal, acc.to(gl.float32), 0.0), T) * by_m * by_n * factor + gl.cast(
        offset, gl.float32
    )
    gl.store(address(out, 0, out_m, out_n), result, mask=(out_m < M) & (out_n < N))


@jit()
def _unfolded(acc: gl.tensor, T: gl.constexpr) -> gl.tensor:
    if T.fold > 1:
        acc = gl.sum(gl.sum(acc.reshape([64 // T.fold, T.fold, T.fold, T.rows]), 2), 1)
    return acc
