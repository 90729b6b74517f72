"""The general product: one program for each tile of the result, and for each split of K."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.triton.epilogue import finish, load_terms
from tokenspeed_kernel.ops.triton_support import View, address, jit, pdl_start, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import operand, regained


@jit()
def banded(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Programs that run together cover a band of 8 rows, so that they share operands in L2."""
    band_start = tile // (8 * tiles_n) * 8
    band_rows, in_band = tl.minimum(tiles_m - band_start, 8), tile % (8 * tiles_n)
    return band_start + in_band % band_rows, in_band // band_rows


@jit(varying=("M",))
def tiled_kernel(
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
    FNUZ: tl.constexpr = False,
) -> None:
    if PDL:
        pdl_start()
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    batch, tile = tl.program_id(0) // (tiles_m * tiles_n), tl.program_id(0) % (tiles_m * tiles_n)
    tile_m, tile_n = banded(tile, tiles_m, tiles_n)
    first_n = tile_n * BLOCK_N
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = first_n + tl.arange(0, BLOCK_N)
    A_PACK: tl.constexpr = 4 if a.data.dtype.element_ty == tl.uint32 else 1  # values in an element
    B_PACK: tl.constexpr = 4 if b.data.dtype.element_ty == tl.uint32 else 1
    a_ks, b_ks = tl.arange(0, BLOCK_K // A_PACK), tl.arange(0, BLOCK_K // B_PACK)

    split = tl.program_id(1)
    k_end = tl.minimum(K, (split + 1) * k_per_split)
    a_tile = address(a, batch, m[:, None], a_ks[None, :])
    b_tile = address(b, batch, n[None, :], b_ks[:, None])
    if a_blocks is not None:
        tl.static_assert(BLOCK_K == 128 and BLOCK_N <= 128, "a tile must lie inside one block of scales")
        a_scales = address(a_blocks, batch, m, 0)
        b_scales = address(b_blocks, batch, first_n // 128, 0)

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.range(split * k_per_split, k_end, BLOCK_K, num_stages=STAGES):
        step = tl.cast(k, tl.int64)
        a_inside, b_inside = a_ks < (k_end - k) // A_PACK, b_ks < (k_end - k) // B_PACK
        x = tl.load(a_tile + step // A_PACK * a.column_stride, mask=(m[:, None] < M) & a_inside[None, :], other=0.0)
        w = tl.load(b_tile + step // B_PACK * b.column_stride, mask=(n[None, :] < N) & b_inside[:, None], other=0.0)
        x, w = operand(x, FNUZ), operand(w, FNUZ, K_AXIS=0)
        if a_blocks is not None and b_blocks is not None:
            scales = tl.load(a_scales + step // 128 * a_blocks.column_stride, mask=m < M, other=0.0)
            scales *= tl.load(b_scales + step // 128 * b_blocks.column_stride)
            sums += tl.dot(x, w) * scales[:, None]
        else:
            # Hopper's FP8 instruction keeps about 14 bits of its running sum: move it to float32 at every step.
            sums = tl.dot(x, w, sums, input_precision="ieee", max_num_imprecise_acc=BLOCK_K)
    terms = load_terms(m_scales, n_scales, alpha, bias, batch, m[:, None], n[None, :], M, N)
    sums = regained(regained(sums, a.data, FNUZ), b.data, FNUZ)
    finish(sums, terms, out, batch + split, m[:, None], n[None, :], M, N)
