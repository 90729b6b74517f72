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
from tokenspeed_kernel.ops.gemm.scaled_formats import weight_only
from tokenspeed_kernel.ops.gemm.triton.epilogue import Epilogue, epilogue, sum_splits
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, with_aligned_rows
from tokenspeed_kernel.ops.triton_support import Chain, has_pdl, launching, ptx_version, replayed, view
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority
from tokenspeed_kernel.signature import FormatSignature

_STEP = 64  # columns
_MOST_STAGES = 12
_KEPT_BYTES = 66 << 10  # for barriers, and for transposing each group's result
_DEQUANTIZE_CYCLES = 200  # of a step of 64 rows


class Tiling(NamedTuple):
    """Each of two warp groups multiplies `tokens` by `rows` of the weights."""

    tokens: int
    rows: int
    splits: int

    def items(self, M: int, N: int) -> int:
        return ceil_div(M, self.tokens) * ceil_div(N, 2 * self.rows) * self.splits

    def stages(self, platform: PlatformInfo) -> int:
        step_bytes = _STEP * (2 * self.tokens + self.rows)
        return min((platform.max_shared_memory_per_block - _KEPT_BYTES) // step_bytes, _MOST_STAGES)

    def cycles(self, M: int, N: int, K: int, platform: PlatformInfo) -> float:
        """Of the busiest SM. Splits go through L2 and back as float32, at about 16 bytes a cycle for each SM."""
        step = 2 * self.rows // 64 * max(2 * self.tokens, _DEQUANTIZE_CYCLES)
        waves = ceil_div(self.items(M, N), platform.sm_count)
        summing = 0 if self.splits == 1 else 3000 + self.splits * M * N / 2 / platform.sm_count
        return waves * (ceil_div(K, _STEP * self.splits) * step + 2000) + summing


TILES = (256, 64), (128, 128), (128, 64), (64, 64), (32, 64)


def ranked(M: int, N: int, K: int, platform: PlatformInfo) -> list[Tiling]:
    """The best split of each tile, best first."""

    def cycles(t: Tiling) -> float:
        return t.cycles(M, N, K, platform)

    return sorted((min((Tiling(*tile, splits) for splits in range(1, 9)), key=cycles) for tile in TILES), key=cycles)


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    return [t._asdict() for t in ranked(call["M"], call["N"], call["K"], platform)[1:4]]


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
    from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_mainloop import Form
    from tokenspeed_kernel.ops.sm90.language import tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    (M, K), N, platform = A.shape, len(B), platform_for_device(A.device)
    t = Tiling(**config) if config else ranked(M, N, K, platform)[0]
    k_per_split = ceil_div(K, _STEP * t.splits) * _STEP
    t = t._replace(splits=ceil_div(K, k_per_split))
    result = out if out is not None and out.stride(1) == 1 else A.new_empty((M, N), dtype=out_dtype)
    last = epilogue(result, None, None, alpha, bias)
    parts = A.new_empty((t.splits, M, N), dtype=torch.float32) if t.splits > 1 else None
    first = last if parts is None else Epilogue(view(parts))
    group = block_size[1] if block_size[1] < K else ceil_div(K, _STEP) * _STEP
    with launching(A):
        mixed_gemm_kernel[(min(t.items(M, N), platform.sm_count),)](
            tiles_of(with_aligned_rows(A), t.tokens, _STEP),
            tiles_of(with_aligned_rows(B.view(torch.uint8)), t.rows, _STEP // 2),
            view(B_scales if name == "int4" else B_scales.view(torch.uint8)),
            *(None if B_zeros is None else view(B_zeros), first.out, first.alpha, first.bias),
            *(M, N, K, k_per_split, t.items(M, N), block_size[0]),
            *(Form(name, group, ptx_version(platform)), swizzled[1], t.stages(platform)),
            num_warps=4,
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
        traits={"m_class": {"small", "medium", "large"}, "k_align_32": {True}, **_layouts},
        tags={MAY_HANG},
        launch_configs=launch_configs,
    )(partial(gluon_mm_mixed, name=_name))
