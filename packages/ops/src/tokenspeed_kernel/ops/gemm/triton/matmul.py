"""Dense and FP8 GEMMs: a tiled kernel for any M, a skinny one for a few rows, and the launcher of both."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.triton.configs import (
    Tiling,
    Workload,
    lines_ahead,
    split_k,
    split_k_configs,
    whole_k,
    whole_k_configs,
)
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, finish, load_terms, scaling, sum_splits
from tokenspeed_kernel.ops.tensors import ceil_div, has_aligned_rows
from tokenspeed_kernel.ops.triton_support import (
    TRITON,
    View,
    address,
    has_pdl,
    jit,
    launching,
    pdl_start,
    prefetch,
    replayed,
    tl,
    triton_kernel,
    view,
)
from tokenspeed_kernel.ops.triton_support.e4m3 import for_product, operand, regained
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import CapabilityRequirement, PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import Priority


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
    """One program for each tile of the result, and for each split of K."""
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

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in tl.range(split * k_per_split, k_end, BLOCK_K, num_stages=STAGES):
        step = tl.cast(k, tl.int64)
        a_inside, b_inside = a_ks < (k_end - k) // A_PACK, b_ks < (k_end - k) // B_PACK
        x = tl.load(a_tile + step // A_PACK * a.column_stride, mask=(m[:, None] < M) & a_inside[None, :], other=0.0)
        w = tl.load(b_tile + step // B_PACK * b.column_stride, mask=(n[None, :] < N) & b_inside[:, None], other=0.0)
        x, w = operand(x, FNUZ), operand(w, FNUZ, K_AXIS=0)
        if a_blocks is not None and b_blocks is not None:
            scales = tl.load(a_scales + step // 128 * a_blocks.column_stride, mask=m < M, other=0.0)
            scales *= tl.load(b_scales + step // 128 * b_blocks.column_stride)
            acc += tl.dot(x, w) * scales[:, None]
        else:
            # Hopper's FP8 instruction keeps about 14 bits of its running sum: move it to float32 at every step.
            acc = tl.dot(x, w, acc, input_precision="ieee", max_num_imprecise_acc=BLOCK_K)
    terms = load_terms(m_scales, n_scales, alpha, bias, batch, m[:, None], n[None, :], M, N)
    acc = regained(regained(acc, a.data, FNUZ), b.data, FNUZ)
    finish(acc, terms, out, batch + split, m[:, None], n[None, :], M, N)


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
    """For a few rows of A, where the time goes into streaming B from memory.

    It computes the transpose, B @ A.T, so that B's rows fill the long side of the matrix instruction (64 on Hopper)
    and A's rows the short one. To spread a narrow B over every SM, a tile takes only BLOCK_N rows of B, but FOLD slices
    of K from each, stacked as further rows. A is stacked alike. The products of matching slices lie on the diagonal,
    and the rest is dropped: the tensor cores have time to spare.
    """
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

    acc = tl.zeros((BLOCK_N * FOLD, FOLD * BLOCK_M), tl.float32)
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
            acc += tl.dot(w, x) * (x_scales[None, :] * w_scales)
        else:
            acc = tl.dot(w, x, acc, max_num_imprecise_acc=BLOCK_K)
    if FOLD > 1:
        diagonal = tl.where(b_slice[:, None] == a_slice[None, :], acc, 0.0)
        acc = tl.sum(tl.sum(diagonal.reshape(BLOCK_N, FOLD, FOLD, BLOCK_M), 2), 1)
    acc = regained(regained(acc, a.data, FNUZ), b.data, FNUZ)
    finish(acc, terms, out, split, out_m, out_n, M, N)


@replayed()
def triton_gemm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    choose: Callable[[Workload, PlatformInfo], Tiling],
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """`mm` or `bmm` with a tuned `config`'s tiles, else those from `choose`. Only `mm` may split K or fold."""
    (M, K), N = A.shape[-2:], B.shape[-2]
    batch = A.shape[0] if A.ndim == 3 else 1
    platform = platform_for_device(A.device)
    vectorized = K % 16 == 0 and has_aligned_rows(A) and has_aligned_rows(B)
    t = Tiling(**config) if config and vectorized else None  # It was checked and timed on aligned operands.
    if t is None or (t.fold and t.block_m < M):
        t = choose(Workload(batch, M, N, K, A.itemsize, block_size is not None, vectorized), platform)

    if out is None:
        out = A.new_empty((*A.shape[:-1], N), dtype=out_dtype)
    blocks, last = scaling(out, A_scales, B_scales, block_size, alpha, bias)
    parts = A.new_empty((t.splits, M, N), dtype=torch.float32) if t.splits > 1 else None

    k_step = t.block_k * max(t.fold, 1)
    k_per_split = ceil_div(K, k_step * t.splits) * k_step
    pdl = has_pdl(platform) and (enable_pdl or parts is not None)
    options = {"launch_pdl": True} if pdl and enable_pdl else {}
    ahead = lines_ahead(N * t.splits, k_per_split * B.itemsize) if options and vectorized else 0
    kernel, skinny = (skinny_kernel, (t.fold, ahead)) if t.fold else (tiled_kernel, ())
    with launching(A):
        kernel[batch * ceil_div(M, t.block_m) * ceil_div(N, t.block_n), t.splits](
            view(for_product(A, platform)),
            view(for_product(B, platform)),
            *blocks,
            *(last if parts is None else Epilogue(view(parts))),
            *(M, N, K, k_per_split),
            *(t.block_m, t.block_n, t.block_k, t.stages, pdl, *skinny),
            FNUZ=platform.is_fp8e4m3fnuz,
            **matrix_options(t.warps, t.stages, platform, fp8=A.itemsize == 1),
            **options,
        )
        if parts is not None:
            sum_splits(parts, last, pdl)
    return out


SMALL_M = {"m_class": {"tiny", "small", "medium"}}
_FEATURES = {"bias", "out", "pdl"}
# Any M. Each result is accumulated over K in one order, so a row's bits do not depend on the other rows.
whole_k_kernel = partial(
    triton_kernel, features=_FEATURES, tags={"determinism", "portability"}, launch_configs=whole_k_configs
)
# Small M, where the result alone has too few tiles to fill the GPU.
split_k_kernel = partial(
    triton_kernel,
    "gemm.mm",
    features=_FEATURES,
    traits=SMALL_M,
    priority=Priority.PORTABLE + 2,
    tags={"latency", "portability"},
    launch_configs=split_k_configs,
)
whole_k_gemm = partial(triton_gemm, choose=whole_k)
split_k_gemm = partial(triton_gemm, choose=split_k)  # One object under every name, so that tuning times it once.


def register_fp8(
    dtype: torch.dtype, on: CapabilityRequirement, suffix: str = "", mixes_with: torch.dtype | None = None
) -> None:
    """All six kernels for one FP8 type. Either operand may instead have the type that it `mixes_with`."""
    pairs = [(dtype, dtype), *([(dtype, mixes_with), (mixes_with, dtype)] if mixes_with else [])]
    scaled = [form(b, a_dtype=a) for form in (formats.per_tensor, formats.per_channel) for a, b in pairs]
    blocked = [formats.per_block(b, a_dtype=a) for a, b in pairs]
    for kind, forms in ("fp8_scaled", scaled), ("fp8_blockscale", blocked):
        for mode in "mm", "bmm":
            whole_k_kernel(f"gemm.{mode}", name=f"triton_{mode}_{kind}{suffix}", on=on, formats=forms)(whole_k_gemm)
        split_k_kernel(name=f"triton_mm_{kind}_splitk{suffix}", on=on, formats=forms)(split_k_gemm)


for _op in "gemm.mm", "gemm.bmm":
    whole_k_kernel(_op, formats=map(formats.dense, formats.FLOAT_DTYPES))(whole_k_gemm)
split_k_kernel(name="triton_mm_splitk", formats=map(formats.dense, (torch.bfloat16, torch.float16)))(split_k_gemm)
register_fp8(torch.float8_e4m3fn, TRITON)
