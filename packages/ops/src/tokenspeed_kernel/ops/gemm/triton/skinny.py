"""The product for a few rows of A, where the time goes into streaming B from memory.

It computes the transpose, B @ A.T, so that B's rows fill the long side of the matrix instruction (64 on Hopper)
and A's rows the short one. To spread a narrow B over every SM, a tile takes only BLOCK_N rows of B, but FOLD slices
of K from each, stacked as further rows. A is stacked alike. The products of matching slices lie on the diagonal, and
the rest is dropped: the tensor cores have time to spare.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.triton.epilogue import finish, load_terms
from tokenspeed_kernel.ops.triton_support import View, address, jit, pdl_start, prefetch, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import operand, regained


@jit(varying=("M",))
def skinny_kernel(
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
    FOLD: tl.constexpr,
    AHEAD: tl.constexpr = 0,
    FNUZ: tl.constexpr = False,
) -> None:
    first_n, split = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    if AHEAD:
        # Memory idles while the norm or activation before this kernel runs. A prefetch may precede the wait, even if
        # that kernel is writing B, because every SM reads through the one L2.
        LINE: tl.constexpr = 128 * 8 // b.data.dtype.element_ty.primitive_bitwidth
        lines = split * k_per_split + tl.arange(0, AHEAD)[None, :] * LINE
        b_rows = first_n + tl.arange(0, BLOCK_N)[:, None]
        prefetch(address(b, 0, tl.minimum(b_rows, N - 1), tl.minimum(lines, K - 1)))
    if PDL:
        pdl_start()
    A_PACK: tl.constexpr = 4 if a.data.dtype.element_ty == tl.uint32 else 1  # values in an element
    B_PACK: tl.constexpr = 4 if b.data.dtype.element_ty == tl.uint32 else 1
    rows, columns = tl.arange(0, BLOCK_N * FOLD), tl.arange(0, FOLD * BLOCK_M)
    b_places, a_places = tl.arange(0, BLOCK_K // B_PACK), tl.arange(0, BLOCK_K // A_PACK)
    n, b_slice = first_n + rows // FOLD, rows % FOLD
    m, a_slice = columns % BLOCK_M, columns // BLOCK_M
    b_ks = b_slice[:, None] * (BLOCK_K // B_PACK) + b_places[None, :]
    a_ks = a_slice[None, :] * (BLOCK_K // A_PACK) + a_places[:, None]

    k_end = tl.minimum(K, (split + 1) * k_per_split)
    b_tile = address(b, 0, n[:, None], b_ks)
    a_tile = address(a, 0, m[None, :], a_ks)
    if a_blocks is not None:
        tl.static_assert(BLOCK_K == 128 and BLOCK_N <= 128, "a slice must lie inside one block of scales")
        a_scales = address(a_blocks, 0, m, a_slice)
        b_scales = address(b_blocks, 0, first_n // 128, b_slice if FOLD > 1 else 0)

    out_m, out_n = tl.arange(0, BLOCK_M)[None, :], first_n + tl.arange(0, BLOCK_N)[:, None]
    terms = load_terms(m_scales, n_scales, alpha, bias, 0, out_m, out_n, M, N)

    sums = tl.zeros((BLOCK_N * FOLD, FOLD * BLOCK_M), tl.float32)
    for k in tl.range(split * k_per_split, k_end, FOLD * BLOCK_K, num_stages=STAGES):
        step, left = tl.cast(k, tl.int64), k_end - k
        b_step, b_left, a_step, a_left = step // B_PACK, left // B_PACK, step // A_PACK, left // A_PACK
        w = tl.load(b_tile + b_step * b.column_stride, mask=(n[:, None] < N) & (b_ks < b_left), other=0.0)
        x = tl.load(a_tile + a_step * a.column_stride, mask=(m[None, :] < M) & (a_ks < a_left), other=0.0)
        w, x = operand(w, FNUZ), operand(x, FNUZ, K_AXIS=0)
        if a_blocks is not None and b_blocks is not None:
            a_inside = (m < M) & (a_slice * 128 < left)
            x_scales = tl.load(a_scales + step // 128 * a_blocks.column_stride, mask=a_inside, other=0.0)
            w_scales = b_scales + step // 128 * b_blocks.column_stride
            if FOLD > 1:
                w_scales = tl.load(w_scales, mask=b_slice * 128 < left, other=0.0)[:, None]
            else:
                w_scales = tl.load(w_scales)
            sums += tl.dot(w, x) * (x_scales[None, :] * w_scales)
        else:
            sums = tl.dot(w, x, sums, max_num_imprecise_acc=BLOCK_K)
    if FOLD > 1:
        diagonal = tl.where(b_slice[:, None] == a_slice[None, :], sums, 0.0)
        sums = tl.sum(tl.sum(diagonal.reshape(BLOCK_N, FOLD, FOLD, BLOCK_M), 2), 1)
    sums = regained(regained(sums, a.data, FNUZ), b.data, FNUZ)
    finish(sums, terms, out, split, out_m, out_n, M, N)
