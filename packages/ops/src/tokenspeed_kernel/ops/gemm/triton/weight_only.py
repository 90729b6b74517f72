"""GEMM of 16-bit activations with INT4, INT8 or FP8 weights that have float scales."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.scaled_formats import WEIGHT_ONLY, weight_only_signatures
from tokenspeed_kernel.ops.gemm.triton.configs import Operands, Tile, microscaled_split_k, microscaled_whole_k
from tokenspeed_kernel.ops.gemm.triton.dequant import Prepared, for_wgmma, prepare
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, epilogue, finish, load_terms, sum_splits
from tokenspeed_kernel.ops.gemm.triton.mainloop import Activations
from tokenspeed_kernel.ops.gemm.triton.matmul import banded, split_k_kernel, whole_k_kernel
from tokenspeed_kernel.ops.gemm.triton.scaled import Rows, mainloop_scaled, tiled_as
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


@jit()
def _rows(matrix: View, rows: tl.tensor) -> Rows:
    return Rows(address(matrix, 0, rows, 0), matrix.column_stride)


@jit(varying=("M",))
def _weight_only_kernel(
    a: View | tl.tensor_descriptor,
    b: View,
    scales: View,
    zeros: View | None,
    out: View,
    alpha: tl.tensor | None,
    bias: View | None,
    M: tl.tensor,
    N: tl.tensor,
    k_per_split: tl.tensor,
    block_n: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    T: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    tile_m, tile_n = banded(tl.program_id(0), tl.cdiv(M, T.tokens), tl.cdiv(N, T.rows))
    m, n = tile_m * T.tokens + tl.arange(0, T.tokens), tile_n * T.rows + tl.arange(0, T.rows)
    split, rows = tl.program_id(1), tl.minimum(n, N - 1)
    ORDER: tl.constexpr = T.order
    x = Prepared(a, tile_m * T.tokens) if ORDER == "wgmma" else Activations(address(a, 0, m, 0), a.column_stride, m < M)
    start = split * k_per_split
    acc = mainloop_scaled(
        x,
        _rows(b, rows),
        _rows(scales, rows // block_n),
        None if zeros is None else _rows(zeros, rows // block_n),
        start,
        tl.minimum(K, start + k_per_split),
        K,
        FORMAT,
        GROUP,
        T,
        PTX,
    )
    terms = load_terms(None, None, alpha, bias, 0, m[:, None], n[None, :], M, N)
    finish(acc, terms, out, split, m[:, None], n[None, :], M, N)


@replayed()
def triton_weight_only(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: None,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    name: str,
    choose: Callable[[int, int, Operands, PlatformInfo], Tile],
    block_size: list[int],
    B_zeros: torch.Tensor | None = None,
    alpha: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
) -> torch.Tensor:
    """`mm` with weights in the format `name`, and the tiles that `choose` gives."""
    (M, K), N = A.shape, len(B)
    chain = Chain(platform_for_device(A.device), enable_pdl)
    t = choose(M, N, tiled_as(name, K, A.dtype), chain.platform)
    if out is None:
        out = A.new_empty((M, N), dtype=out_dtype)
    last = epilogue(out, None, None, alpha, bias)
    parts = A.new_empty((t.slices, M, N), dtype=torch.float32) if t.slices > 1 else None
    first = last if parts is None else Epilogue(view(parts))
    with launching(A):
        a = for_wgmma(prepare(A, chain), t.tokens, t.block_k) if t.order == "wgmma" else view(A)
        _weight_only_kernel[ceil_div(M, t.tokens) * ceil_div(N, t.rows), t.slices](
            *(a, view(B.view(torch.uint8)), view(B_scales), None if B_zeros is None else view(B_zeros)),
            *(first.out, first.alpha, first.bias, M, N, ceil_div(K, t.block_k * t.slices) * t.block_k, block_size[0]),
            *(K, name, min(block_size[1], K), t, ptx_version(chain.platform)),
            **matrix_options(t.warps, t.stages, chain.platform),
            **chain.next(early=False),
        )
        if parts is not None:
            sum_splits(parts, last, has_pdl(chain.platform))
    return out


for _name in WEIGHT_ONLY:
    _kernel, _launcher = f"triton_mm_{_name}_a16", partial(triton_weight_only, name=_name)
    _spec: dict[str, Any] = {"formats": weight_only_signatures(_name), "launch_configs": None}
    whole_k_kernel("gemm.mm", name=_kernel, **_spec)(partial(_launcher, choose=microscaled_whole_k))
    split_k_kernel(name=f"{_kernel}_splitk", **_spec)(partial(_launcher, choose=microscaled_split_k))
