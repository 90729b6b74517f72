"""`mm` on Hopper for 16-bit activations and INT4, MXFP4 or NVFP4 weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import LEAST_GROUP, TILES, loop_for, ranked
from tokenspeed_kernel.ops.gemm.scaled_formats import weight_only
from tokenspeed_kernel.ops.gemm.triton.configs import microscaled_split_k
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, epilogue, sum_splits
from tokenspeed_kernel.ops.gemm.triton.mixed import triton_mixed
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.gathering import for_gathering
from tokenspeed_kernel.ops.sm90.layouts import for_tma, suits_tma
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, has_pdl, launching, replayed, view
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG
from tokenspeed_kernel.signature import FormatSignature


def _launch_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    """The runners-up."""
    others = ranked(call["M"], call["N"], call["K"], platform.sm_count)[1:3]
    return [{"tokens": tokens, "splits": splits} for tokens, splits in others]


@replayed()
def gluon_mm_mixed(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: None,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    name: str,
    block_size: list[int],
    B_zeros: torch.Tensor | None = None,
    swizzled: tuple[bool, bool] = (False, False),
    alpha: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """Weights are too large to copy, so those that TMA cannot read go to the portable kernel, as do odd groups."""
    from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_kernel import mixed_gemm_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    (M, K), N, (block_n, group), platform = A.shape, len(B), block_size, platform_for_device(A.device)
    if not suits_tma(B) or (group % LEAST_GROUP and group < K):
        call: dict[str, Any] = {"name": name, "block_size": block_size, "B_zeros": B_zeros, "swizzled": swizzled}
        call |= {"alpha": alpha, "bias": bias, "out": out, "enable_pdl": enable_pdl}
        return triton_mixed(A, B, None, B_scales, out_dtype, choose=microscaled_split_k, **call)
    require_gluon()
    tokens, splits = (config["tokens"], config["splits"]) if config else ranked(M, N, K, platform.sm_count)[0]
    t = TILES[tokens]
    steps = ceil_div(K, t.step * splits)
    splits = ceil_div(K, t.step * steps)
    items = ceil_div(M, t.tokens) * ceil_div(N, 2 * t.rows) * splits
    result = out if out is not None and out.stride(1) == 1 else A.new_empty((M, N), dtype=out_dtype)
    last = epilogue(result, None, None, alpha, bias)
    parts = A.new_empty((splits, M, N), dtype=torch.float32) if splits > 1 else None
    first = last if parts is None else Epilogue(view(parts))
    scales, codes = B_scales if name == "int4" else B_scales.view(torch.uint8), t.codes(B)
    loop = loop_for(t, name, K, group, scales, platform, has_zeros=B_zeros is not None, swizzled=swizzled[1])
    with launching(A):
        mixed_gemm_kernel[(t.programs(items, platform),)](
            view(for_gathering(A)) if t.reorders else tiles_of(for_tma(A), t.tokens, t.step),
            tiles_of(codes, 2 * t.rows, t.step // 2 // codes.itemsize),
            *(scales, None if B_zeros is None else view(B_zeros), first.out, first.alpha, first.bias),
            *(M, N, steps, items, block_n, A.dtype == torch.bfloat16, loop),
            num_warps=4,
            maxnreg=t.registers,
            **Chain(platform, enable_pdl).next(),
        )
        if parts is not None:
            sum_splits(parts, last, has_pdl(platform))
    return result if out is None or out is result else out.copy_(result)


# In float16, a weight has the range of a float16 scale only.
_FORMATS = {
    "int4": [weight_only("int4", torch.bfloat16, scales) for scales in formats.FLOAT_DTYPES]
    + [weight_only("int4", torch.float16, torch.float16)],
    **{name: [formats.microscaled(name, torch.bfloat16)] for name in ("mxfp4", "nvfp4")},
}
for _name, _formats in _FORMATS.items():
    _layouts = {} if _name == "int4" else {"block_scale_layout": {"linear", "swizzled"}}
    sm90_kernel(
        "gemm.mm",
        name=f"gluon_mm_{_name}",
        formats=_formats,
        features={"bias", "out", "pdl"},
        traits={"k_align_32": {True}, **_layouts},
        tags={"latency", "throughput", MAY_HANG},
        launch_configs=_launch_configs,
    )(partial(gluon_mm_mixed, name=_name))
