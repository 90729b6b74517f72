"""The FP8 product, with one program for each SM. The next tile is copied in while this one is stored."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.gluon.sweep import Scales, Staged, copy_tile, multiply_tile, new_staged
from tokenspeed_kernel.ops.gemm.triton.epilogue import load_terms
from tokenspeed_kernel.ops.gemm.triton.tiled import banded
from tokenspeed_kernel.ops.hopper_support.language import (
    column_numbers,
    hopper,
    row_numbers,
    tma,
    tma_store,
    zero_sums,
)
from tokenspeed_kernel.ops.triton_support import View, address, pdl_start
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _corner(tile: gl.tensor, M: gl.tensor, N: gl.tensor, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    tile_m, tile_n = banded(tile, gl.cdiv(M, 64 * T.groups), gl.cdiv(N, T.pieces * T.width))
    return tile_m * (64 * T.groups), tile_n * (T.pieces * T.width)


@jit()
def _copy(staged: Staged, a: tma.tensor_descriptor, b: tma.tensor_descriptor, sizes: gl.tuple, T: gl.constexpr) -> None:
    M, N, K, tiles = sizes
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n = _corner(tile, M, N, T)
        step = copy_tile(staged, step, a, b, (m, 0, n, n + T.width), K, T)


@jit()
def _store(
    sums: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    m: gl.tensor,
    n: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
) -> None:
    rows, columns = (m + row_numbers(sums))[:, None], (n + column_numbers(sums))[None, :]
    by_m, by_n, factor, offset = load_terms(m_scales, n_scales, alpha, bias, 0, rows, columns, M, N)
    result = (sums * by_m * by_n * factor + gl.cast(offset, gl.float32)).to(out.dtype)
    tma.store_wait(0)
    buffer.store(result)
    hopper.fence_async_shared()
    tma_store(out, [m, n], buffer)


@jit()
def _multiply(
    staged: Staged,
    buffers: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    a_blocks: View | None,
    b_blocks: View | None,
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    sizes: gl.tuple,
    T: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    M, N, K, tiles = sizes
    step, buffer = 0, buffers.index(GROUP)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n = _corner(tile, M, N, T)
        m += 64 * GROUP
        if a_blocks is not None and b_blocks is not None:
            # Rows and columns outside the result are not stored, so any scale does for them.
            scales = Scales(
                address(a_blocks, 0, gl.minimum(m + row_numbers(zero_sums(T.width, 32)), M - 1), 0),
                address(b_blocks, 0, n // 128, 0),
                address(b_blocks, 0, gl.minimum(n + T.width, N - 1) // 128, 0),
                a_blocks.column_stride,
                b_blocks.column_stride,
            )
            left, right, step = multiply_tile(staged, step, scales, K, T, GROUP)
        else:
            left, right, step = multiply_tile(staged, step, None, K, T, GROUP)
        _store(left, buffer, out, m_scales, n_scales, alpha, bias, m, n, M, N)
        if T.pieces == 2:
            _store(right, buffer, out, m_scales, n_scales, alpha, bias, m, n + T.width, M, N)
    tma.store_wait(0)


@jit(varying=("M", "tiles"))
def fp8_product_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_blocks: View | None,
    b_blocks: View | None,
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    tiles: gl.tensor,
    T: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The operands after the three descriptors are as in the portable product."""
    staged = new_staged(a, b, T, STAGES)
    buffers = gl.allocate_shared_memory(out.dtype, [T.groups, 64, T.width], out.layout)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    sizes = M, N, K, tiles
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (staged, buffers, out, a_blocks, b_blocks, m_scales, n_scales, alpha, bias, sizes, T, 0)),
                (_copy, (staged, a, b, sizes, T)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (staged, buffers, out, a_blocks, b_blocks, m_scales, n_scales, alpha, bias, sizes, T, 0)),
                (_multiply, (staged, buffers, out, a_blocks, b_blocks, m_scales, n_scales, alpha, bias, sizes, T, 1)),
                (_copy, (staged, a, b, sizes, T)),
            ],
            [4, 1],
            [240, 24],
        )
