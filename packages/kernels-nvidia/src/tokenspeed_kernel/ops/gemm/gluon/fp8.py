"""FP8 `mm` on Hopper with TMA and warp specialisation, for any kind of float32 scales. It has not run on a GPU."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon import tiling
from tokenspeed_kernel.ops.gemm.triton.epilogue import epilogue
from tokenspeed_kernel.ops.hopper_support.declare import declare
from tokenspeed_kernel.ops.tensors import has_aligned_rows, with_aligned_rows
from tokenspeed_kernel.ops.triton_support import Chain, View, launching, view
from tokenspeed_kernel.platform import platform_for_device


@declare(
    "gemm.mm",
    "gluon_mm_fp8",
    features={"bias", "out", "pdl"},
    signatures=[form(torch.float8_e4m3fn) for form in (formats.per_tensor, formats.per_channel, formats.per_block)],
    traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": {torch.bfloat16, torch.float16}},
    launch_configs=tiling.launch_configs,
)
def gluon_mm_fp8(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.gemm.gluon.kernel import fp8_product_kernel
    from tokenspeed_kernel.ops.hopper_support.language import GROUP_ROWS, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    (M, K), N, platform = A.shape, len(B), platform_for_device(A.device)
    t = tiling.Tiling(**config) if config else tiling.choose(M, N, platform)
    result = out if out is not None and has_aligned_rows(out) else A.new_empty((M, N), dtype=out_dtype)
    blocks: tuple[View | None, View | None]
    if block_size is not None:
        blocks, last = (view(A_scales), view(B_scales)), epilogue(result, None, None, alpha, bias)
    else:
        blocks, last = (None, None), epilogue(result, A_scales, B_scales, alpha, bias)
    tiles = t.tiles(M, N)
    with launching(A):
        fp8_product_kernel[(min(tiles, platform.sm_count),)](
            tiles_of(with_aligned_rows(A), GROUP_ROWS, 128),
            tiles_of(with_aligned_rows(B)[None], 1, t.width, 128),
            tiles_of(result, GROUP_ROWS, t.width),
            *(*blocks, *last[1:], M, N, K, tiles, t, t.stages(platform)),
            num_warps=4,
            **Chain(platform, enable_pdl).next(),
        )
    return result if out is None or out is result else out.copy_(result)
