"""Shorthands for preparing the FP8 operands of `mm`. Each returns (FP8 values, scales)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.gemm.formats import BLOCK, FP8_DTYPES
from tokenspeed_kernel.ops.quantization import quantize_fp8, quantize_fp8_with_scale
from tokenspeed_kernel.ops.tensors import ceil_div, check_tensors
from tokenspeed_kernel.platform import platform_for_device

__all__ = [
    "per_block_quant_fp8",
    "per_token_group_quant_fp8",
    "per_token_quant_fp8",
    "static_quant_fp8",
    "to_platform_fp8",
]


def per_token_quant_fp8(x: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale for each row, as [M, 1]. `dtype` defaults to the platform's FP8 type."""
    return quantize_fp8_with_scale(x, "token", dtype=dtype)


def static_quant_fp8(
    x: torch.Tensor, x_s: torch.Tensor, repeat_scale: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize with the one-element scale `x_s`, which `repeat_scale` returns as [M, 1]."""
    if not are_plain(x, x_s):
        return call_plain(static_quant_fp8, locals())
    repeat_scale = flag("static_quant_fp8", "repeat_scale", repeat_scale)
    values = quantize_fp8(x, x_s)
    return values, x_s.reshape(1, 1).repeat(math.prod(x.shape[:-1]), 1) if repeat_scale else x_s


def per_token_group_quant_fp8(
    x: torch.Tensor,
    group_size: int,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale for each `group_size` columns of a row. `scale_ue8m0` packs four exponents into each int32."""
    op = "per_token_group_quant_fp8"
    column_major_scales = flag(op, "column_major_scales", column_major_scales)
    if flag(op, "scale_tma_aligned", scale_tma_aligned) and not column_major_scales:
        raise ValueError(f"{op}: scale_tma_aligned needs column_major_scales=True")
    encoding = "packed_ue8m0" if flag(op, "scale_ue8m0", scale_ue8m0) else "float32"
    values, scales = quantize_fp8_with_scale(
        x, "token_group", group_size, encoding, column_major_scales=column_major_scales
    )
    if column_major_scales and not scale_tma_aligned:
        # Asking whether there is padding to drop would tie a graph to the number of rows modulo 4.
        scales = scales.new_empty(scales.shape[::-1]).T.copy_(scales) if is_compiling() else scales.T.contiguous().T
    return values, scales


def per_block_quant_fp8(
    weight: torch.Tensor, block_size: Sequence[int] = BLOCK, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize a weight of [..., N, K] with one scale for each block, as `quant="mxfp8"` takes it."""
    if not are_plain(weight):
        return call_plain(per_block_quant_fp8, locals())
    if weight.ndim < 2:
        raise ValueError(f"per_block_quant_fp8: weight must be [..., N, K], got {list(weight.shape)}")
    if len(block_size) != 2 or min(block_size) <= 0:
        raise ValueError(f"per_block_quant_fp8: block_size must be two positive integers, got {block_size!r}")
    (*batch, N, K), (height, width) = weight.shape, block_size
    rows, columns = ceil_div(N, height), ceil_div(K, width)
    padded = torch.nn.functional.pad(weight, (0, columns * width - K, 0, rows * height - N))
    blocks = padded.reshape(*batch, rows, height, columns, width).transpose(-3, -2)
    values, scales = quantize_fp8_with_scale(blocks.flatten(-2), "token", dtype=dtype)
    values = values.view(blocks.shape).transpose(-3, -2).reshape(padded.shape)
    values = values[..., :N, :K]
    # Asking whether there is padding to drop would tie a graph to the answer.
    values = values.clone(memory_format=torch.contiguous_format) if is_compiling() else values.contiguous()
    return values, scales.view(*batch, rows, columns)


def to_platform_fp8(weight: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An e4m3fn weight with float32 scales, exactly, in the FP8 type that its device multiplies in.

    On gfx942 the result is a copy in e4m3fnuz, which spares `mm` converting at every call. Elsewhere, and for a weight
    that is e4m3fnuz already, it is the arguments themselves.
    """
    if not are_plain(weight, scales):
        return call_plain(to_platform_fp8, locals())
    check_tensors("to_platform_fp8", {"weight": weight, "scales": scales}, {})
    if weight.dtype not in FP8_DTYPES or scales.dtype != torch.float32:
        raise ValueError(
            f"to_platform_fp8: needs an e4m3 weight and float32 scales, got {weight.dtype} and {scales.dtype}"
        )
    if weight.dtype == torch.float8_e4m3fnuz or not platform_for_device(weight.device).is_fp8e4m3fnuz:
        return weight, scales
    codes = weight.detach().view(torch.uint8)
    # The same byte is half the value, but e4m3fnuz has its only NaN where e4m3fn has -0.
    halves = codes.where(codes != 0x80, 0).masked_fill_(codes & 0x7F == 0x7F, 0x80)
    return halves.view(torch.float8_e4m3fnuz), scales * 2
