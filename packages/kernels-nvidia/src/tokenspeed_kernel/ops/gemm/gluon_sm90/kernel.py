"""The FP8 and INT8 GEMM, with one program for each SM. The next tile is copied in while this one is stored.

With block scales at large M, shared memory and power are the limit: every wgmma reads both operands from shared memory,
and without TMA multicast each SM fetches its own tiles.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.gluon_sm90.mainloop import (
    Staged,
    accumulate_integers,
    copy_scales,
    copy_step,
    hand_over,
    multiply_piece,
    multiply_tile,
    new_staged,
)
from tokenspeed_kernel.ops.gemm.triton.epilogue import load_terms
from tokenspeed_kernel.ops.gemm.triton.matmul import banded
from tokenspeed_kernel.ops.sm90.language import (
    column_numbers,
    for_storing,
    hopper,
    lanes,
    prefetch_rows,
    row_numbers,
    store_rows,
    tma,
    tma_store,
    zero_sums,
)
from tokenspeed_kernel.ops.sm90.pipeline import (
    Stream,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_commit,
)
from tokenspeed_kernel.ops.triton_support import View, address, pdl_start
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _corner(tile: gl.tensor, M: gl.tensor, N: gl.tensor, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """TMA is slow to fill in rows that do not exist, so the last tile overlaps the one before it instead."""
    ROWS: gl.constexpr = 64 * T.groups
    tiles_m = gl.cdiv(M, ROWS)
    if tiles_m <= 8:  # This is one band. A short GEMM feels the divisions that it saves.
        tile_m, tile_n = tile % tiles_m, tile // tiles_m
    else:
        tile_m, tile_n = banded(tile, tiles_m, gl.cdiv(N, T.pieces * T.width))
    return gl.minimum(tile_m * ROWS, gl.maximum(M - ROWS, 0)), tile_n * (T.pieces * T.width)


@jit()
def _copy(staged: Staged, a: tma.tensor_descriptor, b: tma.tensor_descriptor, sizes: gl.tuple, T: gl.constexpr) -> None:
    M, N, K, tiles = sizes
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n = _corner(tile, M, N, T)
        for block in range(gl.cdiv(K, 128)):
            copy_step(staged, step + block, a, b, (m, 0, n, n + T.width), 128 * block, T)
        step += gl.cdiv(K, 128)


@jit()
def _copy_scales(staged: Staged, a: View | None, b: View | None, sizes: gl.tuple, T: gl.constexpr) -> None:
    if a is not None and b is not None:
        M, N, K, tiles = sizes
        step = 0
        for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
            m, n = _corner(tile, M, N, T)
            # Rows and columns outside the result are not stored, so any scale does for them.
            sources = (
                address(a, 0, gl.minimum(m + lanes(64), M - 1), 0),
                address(a, 0, gl.minimum(m + 64 + lanes(64), M - 1), 0),
                address(b, 0, gl.minimum(n + T.width * lanes(2), N - 1) // 128, 0),
            )
            for block in range(gl.cdiv(K, 128)):
                slot, blocks = producer_acquire(staged.pipeline, step + block), gl.cast(block, gl.int64)
                copy_scales(staged, slot, sources, (blocks * a.column_stride, blocks * b.column_stride), T)
                hand_over(staged, slot)
            step += gl.cdiv(K, 128)


@jit()
def _terms(
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    corner: gl.tuple,
    sizes: gl.tuple,
    T: gl.constexpr,
) -> gl.tuple:
    zeros = zero_sums(T.width, 32)
    rows, columns = (corner[0] + row_numbers(zeros))[:, None], (corner[1] + column_numbers(zeros))[None, :]
    return load_terms(m_scales, n_scales, alpha, bias, 0, rows, columns, sizes[0], sizes[1])


@jit()
def _finished(acc: gl.tensor, terms: gl.tuple) -> gl.tensor:
    by_m, by_n, factor, offset = terms
    return acc * by_m * by_n * factor + gl.cast(offset, gl.float32)


@jit()
def _store(values: gl.tensor, out: View, m: gl.tensor, n: gl.tensor, sizes: gl.tuple) -> None:
    """For a short GEMM, which would feel the wait for one more descriptor."""
    result = for_storing(values.to(out.data.dtype.element_ty))
    store_rows(address(out, 0, m, n), out.row_stride, result, sizes[0] - m, sizes[1] - n)


@jit()
def _store_by_tma(
    values: gl.tensor, out: tma.tensor_descriptor, buffer: gl.shared_memory_descriptor, m: gl.tensor, n: gl.tensor
) -> None:
    result = values.to(out.dtype)
    tma.store_wait(0)
    buffer.store(result)
    hopper.fence_async_shared()
    tma_store(out, [m, n], buffer)


@jit()
def _multiply(
    staged: Staged,
    results: gl.tuple,
    m_scales: View | None,
    n_scales: View | None,
    alpha: gl.tensor | None,
    bias: View | None,
    sizes: gl.tuple,
    T: gl.constexpr,
    SCALED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    M, N, K, tiles = sizes
    out, buffers, handed = results
    step, done = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        m, n = _corner(tile, M, N, T)
        m += 64 * (GROUP % T.groups)
        if T.pieces == 2:
            if staged.a.dtype.is_fp8():
                left, right, step = multiply_tile(staged, step, K, GROUP, SCALED, EARLY=not SCALED)
            else:
                left, right, step = accumulate_integers(staged, step, K, GROUP)
            left = _finished(left, _terms(m_scales, n_scales, alpha, bias, (m, n), sizes, T))
            _store_by_tma(left, out, buffers.index(GROUP), m, n)
            right = _finished(right, _terms(m_scales, n_scales, alpha, bias, (m, n + T.width), sizes, T))
            _store_by_tma(right, out, buffers.index(GROUP), m, n + T.width)
        else:
            terms = _terms(m_scales, n_scales, alpha, bias, (m, n), sizes, T)  # These loads hide behind the mainloop.
            acc, step = multiply_piece(staged, step, K, T, GROUP, SCALED)
            if T.groups == 2:
                _store(_finished(acc, terms), out, m, n, sizes)
            elif GROUP == 1:
                handed.tiles.index(producer_acquire(handed.pipeline, done)).store(acc)
                producer_commit(handed.pipeline, done)
            else:
                acc += handed.tiles.index(consumer_wait(handed.pipeline, done)).load(acc.type.layout)
                consumer_release(handed.pipeline, done)
                _store(_finished(acc, terms), out, m, n, sizes)
            done += 1
    if T.pieces == 2:
        tma.store_wait(0)


@jit(varying=("M", "tiles"))
def w8a8_gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    weights: View,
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
    AHEAD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`weights` is B again, to prefetch `AHEAD` cache lines of each row. For tiles of one piece, `out` is a `View`.

    The other operands are as in the portable GEMM.
    """
    SCALED: gl.constexpr = a_blocks is not None
    prefetch_rows(weights, _corner(gl.program_id(0), M, N, T)[1], N, K, T.pieces * T.width, AHEAD)
    staged = new_staged(b, T, STAGES, 32 if SCALED else 0)
    if T.groups == 1:
        acc = gl.allocate_shared_memory(gl.float32, [1, 64, T.width], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
        handed = Stream(new_pipeline(1, 1), acc)
    else:
        handed = Stream(staged.pipeline, staged.a)  # It is not used, and the memory of an unused barrier is given away.
    buffers = gl.allocate_shared_memory(out.dtype, [2, 64, T.width], out.layout) if T.pieces == 2 else staged.a
    results = out, buffers, handed
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    sizes = M, N, K, tiles
    gl.warp_specialize(
        [
            (_multiply, (staged, results, m_scales, n_scales, alpha, bias, sizes, T, SCALED, 0)),
            (_multiply, (staged, results, m_scales, n_scales, alpha, bias, sizes, T, SCALED, 1)),
            (_copy, (staged, a, b, sizes, T)),
            (_copy_scales, (staged, a_blocks, b_blocks, sizes, T)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
