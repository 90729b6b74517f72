"""GEMM with weights that stay packed in memory and are dequantized in registers.

They are MXFP8, MXFP4 or NVFP4, or else INT4, INT8 or FP8 with float scales. A microscaled A is dequantized first, in a
launch of its own: every tile of B would otherwise repeat that work.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.scaled_formats import WEIGHT_ONLY, weight_only_signatures
from tokenspeed_kernel.ops.gemm.triton.configs import Operands, Tile, microscaled_split_k, microscaled_whole_k
from tokenspeed_kernel.ops.gemm.triton.dequant import (
    PackedRows,
    Prepared,
    for_wgmma,
    load_microscaled,
    load_scales,
    prepare,
    scale_rows,
)
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, epilogue, finish, load_terms, sum_splits
from tokenspeed_kernel.ops.gemm.triton.mainloop import Activations, mainloop_microscaled
from tokenspeed_kernel.ops.gemm.triton.matmul import SMALL_M, banded, split_k_kernel, whole_k_kernel
from tokenspeed_kernel.ops.gemm.triton.scaled import Rows, mainloop_scaled, tiled_as
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import (
    Chain,
    View,
    address,
    has_pdl,
    jit,
    launching,
    pdl_start,
    ptx_version,
    replayed,
    tl,
    view,
)
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device

_DEQUANT_ROWS, _DEQUANT_COLUMNS = 16, 256


@jit()
def _packed_rows(
    codes: View, scales: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, rows: tl.tensor, SWIZZLED: tl.constexpr
) -> PackedRows:
    at_scales, scale_stride, quad_stride = scale_rows(scales, row_stride, stride, rows, SWIZZLED)
    return PackedRows(address(codes, 0, rows, 0), codes.column_stride, at_scales, scale_stride, quad_stride)


@jit(varying=("M",))
def _dequantize_kernel(
    a: View,
    scales: View,
    out: View,
    M: tl.tensor,
    K: tl.constexpr,
    SWIZZLED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    m = tl.program_id(0) // tl.cdiv(K, COLUMNS) * ROWS + tl.arange(0, ROWS)
    k = tl.program_id(0) % tl.cdiv(K, COLUMNS) * COLUMNS
    rows = _packed_rows(a, scales.data, scales.row_stride, scales.column_stride, tl.minimum(m, M - 1), SWIZZLED)
    values = load_microscaled(rows, load_scales(rows, k, K, COLUMNS, FORMAT), k, K, COLUMNS, FORMAT, PTX)
    ks = k + tl.arange(0, COLUMNS)[None, :]
    tl.store(address(out, 0, m[:, None], ks), values, mask=(m[:, None] < M) & (ks < K))


@jit(varying=("M",))
def _mixed_kernel(
    a: View | tl.tensor_descriptor,
    b: View,
    scales: tl.tensor,
    zeros: View | None,
    out: View,
    alpha: tl.tensor | None,
    bias: View | None,
    M: tl.tensor,
    N: tl.tensor,
    k_per_split: tl.tensor,
    block_n: tl.tensor,
    K: tl.constexpr,
    # Constants, because rows of scales are often aligned to less than the 16 bytes that Triton notices.
    SCALE_ROW_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    SWIZZLED: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    T: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A float scale covers `block_n` rows and `GROUP` columns. `GROUP` is None for the microscaled formats."""
    if PDL:
        pdl_start()
    tile_m, tile_n = banded(tl.program_id(0), tl.cdiv(M, T.tokens), tl.cdiv(N, T.rows))
    m, n = tile_m * T.tokens + tl.arange(0, T.tokens), tile_n * T.rows + tl.arange(0, T.rows)
    split = tl.program_id(1)
    ORDER: tl.constexpr = T.order
    x = Prepared(a, tile_m * T.tokens) if ORDER == "wgmma" else Activations(address(a, 0, m, 0), a.column_stride, m < M)
    rows, start = tl.minimum(n, N - 1), split * k_per_split
    end = tl.minimum(K, start + k_per_split)
    if GROUP is None:
        w = _packed_rows(b, scales, SCALE_ROW_STRIDE, SCALE_STRIDE, rows, SWIZZLED)
        acc = mainloop_microscaled(x, w, start, end, K, FORMAT, T, PTX)
    else:
        codes, blocks = Rows(address(b, 0, rows, 0), b.column_stride), rows // block_n
        at_scales = Rows(scales + blocks.to(tl.int64) * SCALE_ROW_STRIDE, SCALE_STRIDE)
        at_zeros = None if zeros is None else Rows(address(zeros, 0, blocks, 0), zeros.column_stride)
        acc = mainloop_scaled(x, codes, at_scales, at_zeros, start, end, K, FORMAT, GROUP, T, PTX)
    terms = load_terms(None, None, alpha, bias, 0, m[:, None], n[None, :], M, N)
    finish(acc, terms, out, split, m[:, None], n[None, :], M, N)


def _dequantize(A: torch.Tensor, scales: torch.Tensor, swizzled: bool, K: int, name: str, chain: Chain) -> torch.Tensor:
    out = A.new_empty((len(A), K), dtype=torch.bfloat16)
    _dequantize_kernel[(ceil_div(len(A), _DEQUANT_ROWS) * ceil_div(K, _DEQUANT_COLUMNS),)](
        *(view(A.view(torch.uint8)), view(scales.view(torch.uint8)), view(out), len(A)),
        *(K, swizzled, _DEQUANT_ROWS, _DEQUANT_COLUMNS, name, ptx_version(chain.platform)),
        **chain.next(),
    )
    return out


@replayed()
def triton_mixed(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    name: str,
    choose: Callable[[int, int, Operands, PlatformInfo], Tile],
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    B_zeros: torch.Tensor | None = None,
    swizzled: tuple[bool, bool] = (False, False),
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
) -> torch.Tensor:
    """`mm` in the format `name`, with the tiles that `choose` gives."""
    M, N, K = len(A), len(B), A.shape[1] if A_scales is None else B.shape[1] * FORMATS[name].per_byte
    if block_size is None or name in FORMATS:
        operands, scales, block_n, group = Operands(name, K, A.dtype), B_scales.view(torch.uint8), 1, None
    else:
        operands, scales, block_n, group = tiled_as(name, K, A.dtype), B_scales, block_size[0], min(block_size[1], K)
    chain = Chain(platform_for_device(A.device), enable_pdl)
    t = choose(M, N, operands, chain.platform)
    if out is None:
        out = A.new_empty((M, N), dtype=out_dtype)
    last = epilogue(out, None, None, alpha, bias)
    parts = A.new_empty((t.slices, M, N), dtype=torch.float32) if t.slices > 1 else None
    first = last if parts is None else Epilogue(view(parts))
    with launching(A):
        if A_scales is not None:
            A = _dequantize(A, A_scales, swizzled[0], K, name, chain)
        a = for_wgmma(prepare(A, chain), t.tokens, t.block_k) if t.order == "wgmma" else view(A)
        _mixed_kernel[ceil_div(M, t.tokens) * ceil_div(N, t.rows), t.slices](
            *(a, view(B.view(torch.uint8)), scales, None if B_zeros is None else view(B_zeros)),
            *(first.out, first.alpha, first.bias, M, N, ceil_div(K, t.block_k * t.slices) * t.block_k, block_n),
            *(K, *scales.stride(), swizzled[1], name, group, t, ptx_version(chain.platform)),
            **matrix_options(t.warps, t.stages, chain.platform),
            **chain.next(early=False),
        )
        if parts is not None:
            sum_splits(parts, last, has_pdl(chain.platform))
    return out


def _register(kernel: str, name: str, **spec: Any) -> None:
    """They use no narrow instruction, so any GPU runs them."""
    launcher, spec = partial(triton_mixed, name=name), spec | {"launch_configs": None}
    whole_k_kernel("gemm.mm", name=kernel, **spec)(partial(launcher, choose=microscaled_whole_k))
    spec["traits"] = spec.get("traits", {}) | SMALL_M
    split_k_kernel(name=f"{kernel}_splitk", **spec)(partial(launcher, choose=microscaled_split_k))


for _name in formats.MICROSCALED:
    _formats = [formats.microscaled(_name, dtype) for dtype in (None, torch.bfloat16, torch.float16)]
    _register(f"triton_mm_{_name}", _name, formats=_formats, traits={"block_scale_layout": {"linear", "swizzled"}})
for _name in WEIGHT_ONLY:
    _register(f"triton_mm_{_name}_a16", _name, formats=weight_only_signatures(_name))
