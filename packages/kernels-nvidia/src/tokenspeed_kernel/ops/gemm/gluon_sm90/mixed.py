"""`mm` on Hopper for 16-bit activations and INT4, MXFP4 or NVFP4 weights, from 17 tokens on.

It has not run on a GPU, and its tiles come from a count of cycles and not from timing. So it ranks below the portable
kernels, and only an override or a measurement selects it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import Tile, for_gathering, loop_for
from tokenspeed_kernel.ops.gemm.scaled_formats import weight_only
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, epilogue, sum_splits
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, with_aligned_rows
from tokenspeed_kernel.ops.triton_support import Chain, has_pdl, launching, ptx_version, replayed, view
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority
from tokenspeed_kernel.signature import FormatSignature


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    return []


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
    from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_kernel import mixed_gemm_kernel
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    (M, K), N, platform = A.shape, len(B), platform_for_device(A.device)
    options = dict(config or {"tokens": 16, "rows": 64, "step": 256, "splits": 2})
    splits, ahead, gathers = options.pop("splits"), options.pop("ahead", 0), options.pop("gathers", options["tokens"] <= 32)
    t = Tile(**options)
    steps = ceil_div(K, t.step * splits)
    splits, height = ceil_div(K, t.step * steps), t.groups * t.rows
    items = ceil_div(M, t.tokens) * ceil_div(N, height) * splits
    result = out if out is not None and out.stride(1) == 1 else A.new_empty((M, N), dtype=out_dtype)
    last = epilogue(result, None, None, alpha, bias)
    parts = A.new_empty((splits, M, N), dtype=torch.float32) if splits > 1 else None
    first = last if parts is None else Epilogue(view(parts))
    scales, B = B_scales if name == "int4" else B_scales.view(torch.uint8), with_aligned_rows(B.view(torch.uint8))
    loop = loop_for(t, name, K, block_size[1], scales, B_zeros is not None, swizzled[1], platform)
    with launching(A):
        mixed_gemm_kernel[(t.programs(items, platform),)](
            view(for_gathering(A)) if gathers else tiles_of(with_aligned_rows(A), t.tokens, 64),
            tiles_of(B.view(torch.int32), height, t.step // 8) if t.words else tiles_of(B, height, t.step // 2),
            *(view(B), scales, None if B_zeros is None else view(B_zeros), first.out, first.alpha, first.bias),
            *(M, N, steps, items, block_size[0], loop, bool(gathers), ahead),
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
        priority=Priority.PORTABLE - 1,
        features={"bias", "out", "pdl"},
        traits={"k_align_32": {True}, **_layouts},
        tags={MAY_HANG},
        launch_configs=launch_configs,
    )(partial(gluon_mm_mixed, name=_name))
