"""The signatures, traits and scale layouts of the quantization ops."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.microscaling import swizzled_shape, tiled_shape
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# e4m3fnuz reaches 240. Its working limit is half of e4m3fn's, so that one set of bytes serves both.
FP8_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
GRANULARITIES = ("tensor", "token", "token_group")
SCALE_ENCODINGS = {"float32": torch.float32, "ue8m0": torch.uint8, "packed_ue8m0": torch.int32}
# The first of each is the default.
SCALE_LAYOUTS = {"mxfp8": ("linear",), "mxfp4": ("128x4", "8x4", "linear"), "nvfp4": ("swizzled", "linear")}
SCALE_SIZES = (32, 16)  # of MXFP4


def signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(x=dense_tensor_format(dtype))


SIGNATURES = tuple(map(signature, FLOAT_DTYPES))


def dynamic_traits(
    granularity: str, group_size: int | None, scale_encoding: str, dtype: torch.dtype
) -> dict[str, object]:
    """What `quantize_fp8_with_scale` asks of a kernel. Fused quantizers add the granularity "static": a given scale."""
    if granularity == "token_group":
        granularity = f"token_group_{group_size}"
    return {"granularity": granularity, "scale_encoding": scale_encoding.removeprefix("packed_"), "dtype": dtype}


def block_scale_shape(rows: int, groups: int, layout: str) -> tuple[int, ...]:
    """The shape of a microscaled quantizer's scales."""
    if layout == "linear":
        return rows, groups
    return swizzled_shape(rows, groups) if layout == "swizzled" else tiled_shape(rows, groups, layout)


def scale_shape(rows: int, columns: int, granularity: str, group_size: int | None) -> tuple[int, ...]:
    if granularity == "tensor":
        return (1,)
    return (rows, 1 if group_size is None else ceil_div(columns, group_size))


def empty_column_major(rows: int, groups: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[rows, groups] scales stored group by group. Rows are padded to 4, so a float32 group starts on 16 bytes."""
    return torch.empty((groups, ceil_div(rows, 4) * 4), dtype=dtype, device=device).T[:rows]


def to_column_major(scales: torch.Tensor) -> torch.Tensor:
    """The same [rows, groups] scales in the layout of `empty_column_major`, copied only if they are not in it."""
    rows, groups = scales.shape
    if scales.stride() == (1, ceil_div(rows, 4) * 4) and scales.data_ptr() % 16 == 0:
        return scales
    return empty_column_major(rows, groups, scales.dtype, scales.device).copy_(scales)


def pack_ue8m0(scales: torch.Tensor) -> torch.Tensor:
    """Four exponent bytes to an int32 along the last axis, first group lowest, padded with zeros."""
    *rows, groups = scales.shape
    packed = scales.new_zeros((*rows, ceil_div(groups, 4)), dtype=torch.int32)
    if scales.numel():
        packed.view(torch.uint8)[..., :groups] = scales
    return packed
