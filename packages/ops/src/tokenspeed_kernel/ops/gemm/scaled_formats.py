"""The signatures of `mm` with integer operands, and with 16-bit activations beside weights that have float scales."""

from __future__ import annotations

import functools

import torch

from tokenspeed_kernel.ops.gemm.integers import unpack_nibbles
from tokenspeed_kernel.ops.quantization.microscaling import ue8m0_to_float
from tokenspeed_kernel.signature import (
    FormatSignature,
    ScaleFormat,
    dense_tensor_format,
    format_signature,
    tensor_format,
)

ACTIVATIONS = torch.bfloat16, torch.float16
SMALL_BLOCK = 64, 64
# How a weight's values are stored, and the dtypes that its scales may have.
WEIGHT_ONLY = {
    "int4": (torch.uint8, (torch.bfloat16, torch.float16, torch.float32)),
    "int8": (torch.int8, (torch.float32,)),
    "fp8": (torch.float8_e4m3fn, (torch.float32,)),
}


@functools.cache
def weight_only(name: str, activations: torch.dtype, scales: torch.dtype = torch.float32) -> FormatSignature:
    """B is `(value - zero) * scale`, with a scale for each block of any size. The zeros are an option of the call."""
    scale = ScaleFormat(scales, "block", dynamic_block_shape=True)
    b = tensor_format("scaled-fp8" if name == "fp8" else name, WEIGHT_ONLY[name][0], scale=scale)
    return format_signature(a=dense_tensor_format(activations), b=b)


def weight_only_signatures(name: str) -> list[FormatSignature]:
    return [weight_only(name, dtype, scales) for dtype in ACTIVATIONS for scales in WEIGHT_ONLY[name][1]]


_INT8 = tensor_format("int8", torch.int8, scale=ScaleFormat(torch.float32, "channel"))
W8A8 = format_signature(a=_INT8, b=_INT8)


def as_float32(scales: torch.Tensor) -> torch.Tensor:
    """One-byte scales are UE8M0."""
    return ue8m0_to_float(scales) if scales.itemsize == 1 else scales.float()


def spread(scales: torch.Tensor, block: tuple[int, int], rows: int, columns: int) -> torch.Tensor:
    """The scale of each element of [..., rows, columns]."""
    by_row, by_column = (torch.arange(size, device=scales.device) for size in (rows, columns))
    return scales.index_select(-2, by_row // block[0]).index_select(-1, by_column // block[1])


def dequantize_scaled(
    values: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    block: tuple[int, int],
    K: int,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """A `weight_only` B as [..., N, K]."""
    is_int4, N = values.dtype == torch.uint8, values.shape[-2]
    codes = (unpack_nibbles(values)[..., :K] if is_int4 else values).to(dtype)
    codes = codes - (8 * is_int4 if zeros is None else spread(zeros, block, N, K))
    return codes * spread(scales, block, N, K).to(dtype)
