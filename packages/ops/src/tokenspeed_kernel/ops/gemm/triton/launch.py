"""The launcher of the Triton products."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, scaling, sum_splits
from tokenspeed_kernel.ops.gemm.triton.skinny import skinny_kernel
from tokenspeed_kernel.ops.gemm.triton.tiled import tiled_kernel
from tokenspeed_kernel.ops.gemm.triton.tiling import Tiling, Workload, lines_ahead
from tokenspeed_kernel.ops.tensors import ceil_div, has_aligned_rows
from tokenspeed_kernel.ops.triton_support import has_pdl, launching, replayed, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_product
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device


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
