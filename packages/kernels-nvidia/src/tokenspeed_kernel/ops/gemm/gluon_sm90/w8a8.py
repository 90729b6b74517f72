"""FP8 and INT8 `mm` on Hopper, with float32 scales: one kernel for decode batches, and one for the rest.

The launchers import Gluon when they run. A process that runs none of its kernels need not wait for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon_sm90 import configs
from tokenspeed_kernel.ops.gemm.scaled_formats import W8A8
from tokenspeed_kernel.ops.gemm.triton.configs import lines_ahead, split_k, whole_k
from tokenspeed_kernel.ops.gemm.triton.epilogue import scaling
from tokenspeed_kernel.ops.gemm.triton.matmul import split_k_gemm
from tokenspeed_kernel.ops.gemm.triton.w8a8 import triton_w8a8
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.tensors import has_aligned_rows, with_aligned_rows
from tokenspeed_kernel.ops.triton_support import Chain, launching, replayed, view
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority

_LINES_AHEAD = 4  # of each row of B. They are on their way while a program sets itself up.


def _could_overflow(B: torch.Tensor) -> bool:
    """Only the portable kernel splits a sum of INT8 products that int32 might not hold."""
    return B.dtype == torch.int8 and B.shape[1] * 128 * 128 >= 2**31


@replayed()
def gluon_mm_w8a8(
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
    from tokenspeed_kernel.ops.gemm.gluon_sm90.kernel import w8a8_gemm_kernel
    from tokenspeed_kernel.ops.sm90.language import GROUP_ROWS, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    if _could_overflow(B):
        options: dict[str, Any] = {"alpha": alpha, "bias": bias, "out": out, "enable_pdl": enable_pdl}
        return triton_w8a8(A, B, A_scales, B_scales, out_dtype, choose=whole_k, **options)
    require_gluon()
    (M, K), N, platform = A.shape, len(B), platform_for_device(A.device)
    t = configs.Tiling(**config) if config else configs.choose(M, N, platform)
    result = out if out is not None and has_aligned_rows(out) else A.new_empty((M, N), dtype=out_dtype)
    blocks, last = scaling(result, A_scales, B_scales, block_size, alpha, bias)
    B, tiles = with_aligned_rows(B), t.tiles(M, N)
    with launching(A):
        w8a8_gemm_kernel[(min(tiles, platform.sm_count),)](
            tiles_of(with_aligned_rows(A), GROUP_ROWS, 128),
            tiles_of(B[None], 1, t.width, 128),
            tiles_of(result, GROUP_ROWS, t.width) if t.pieces == 2 else view(result),
            *(view(B), *blocks, *last[1:], M, N, K, tiles, t, t.stages(platform), _LINES_AHEAD),
            num_warps=4,
            **Chain(platform, enable_pdl).next(),
        )
    return result if out is None or out is result else out.copy_(result)


@replayed()
def gluon_mm_w8a8_stream(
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
    """Weights are too large to copy at this size, so those without aligned rows go to the portable kernel."""
    from tokenspeed_kernel.ops.gemm.gluon_sm90.skinny_kernel import w8a8_skinny_kernel
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    if not has_aligned_rows(B) or _could_overflow(B):
        options: dict[str, Any] = {"alpha": alpha, "block_size": block_size, "bias": bias, "out": out}
        portable = partial(triton_w8a8, choose=split_k) if B.dtype == torch.int8 else split_k_gemm
        return portable(A, B, A_scales, B_scales, out_dtype, enable_pdl=enable_pdl, **options)
    require_gluon()
    (M, K), N, platform = A.shape, len(B), platform_for_device(A.device)
    t = configs.choose_skinny(M, N, K, platform, **config or {})
    if out is None:
        out = A.new_empty((M, N), dtype=out_dtype)
    blocks, last = scaling(out, A_scales, B_scales, block_size, alpha, bias)
    ahead = max(lines_ahead(N, K) if enable_pdl else 0, _LINES_AHEAD)
    with launching(A):
        w8a8_skinny_kernel[t.grid(M, N)](
            *(view(with_aligned_rows(A)), view(B), *blocks, *last, M, N, K, t, t.stages, ahead),
            num_warps=4,
            **Chain(platform, enable_pdl).next(),
        )
    return out


_FP8 = [form(torch.float8_e4m3fn) for form in (formats.per_tensor, formats.per_channel, formats.per_block)]
for _name, _formats in ("fp8", _FP8), ("int8", [W8A8]):
    _kernel = partial(sm90_kernel, "gemm.mm", features={"bias", "out", "pdl"}, formats=_formats)
    _kernel(
        name=f"gluon_mm_{_name}",
        priority=Priority.SPECIALIZED - 1,  # DeepGEMM is a little faster on large GEMMs.
        traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": {torch.bfloat16, torch.float16}},
        tags={"throughput", MAY_HANG},
        launch_configs=configs.launch_configs,
    )(gluon_mm_w8a8)
    _kernel(
        name=f"gluon_mm_{_name}_stream",
        traits={"m_class": {"tiny", "small"}, "k_align_16": {True}},
        tags={"latency", MAY_HANG},
        launch_configs=configs.skinny_configs,
    )(gluon_mm_w8a8_stream)
