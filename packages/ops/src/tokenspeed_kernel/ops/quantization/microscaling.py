"""The microscaled formats in plain torch: narrow elements, with a one-byte scale for each short block of a row."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.tensors import ceil_div

__all__ = [
    "E2M1_VALUES",
    "FORMATS",
    "Microscaling",
    "dequantize",
    "pack_e2m1",
    "swizzle",
    "swizzled_shape",
    "tile",
    "tiled_shape",
    "ue8m0_to_float",
    "unpack_e2m1",
    "unswizzle",
    "untile",
]


class Microscaling(NamedTuple):
    """How one format is stored."""

    dtype: torch.dtype
    per_byte: int  # elements in each stored byte
    scale_dtype: torch.dtype
    block: int  # elements that share a scale


FORMATS = {
    "mxfp8": Microscaling(torch.float8_e4m3fn, 1, torch.uint8, 32),
    "mxfp4": Microscaling(torch.uint8, 2, torch.uint8, 32),
    "nvfp4": Microscaling(torch.uint8, 2, torch.float8_e4m3fn, 16),
}
# The magnitudes of the codes 0 to 7. Bit 3 is the sign.
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Bytes [..., K / 2] as float32 [..., K]. The even-numbered element is the low nibble."""
    packed = packed.view(torch.uint8)
    codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2).to(torch.int16)
    # With these bits in its place a float16 is the value over 2^14, subnormal codes too. A lookup table would need a
    # copy from the host, which a CUDA graph cannot hold.
    return ((codes & 7) << 9 | (codes >> 3) << 15).view(torch.float16).float() * 2.0**14


def pack_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Floats [..., K] as uint8 [..., K / 2], rounded to nearest even. Overflow saturates, and NaN becomes a zero."""
    if values.ndim == 0 or values.shape[-1] % 2:
        raise ValueError(f"pack_e2m1: the last axis must have an even length, got shape {list(values.shape)}")
    size, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise(E2M1_VALUES), start=1):
        tie = (below + above) / 2
        codes += size > tie if code % 2 else size >= tie
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def ue8m0_to_float(scales: torch.Tensor) -> torch.Tensor:
    """Each byte b as the float32 2^(b - 127), and 255 as NaN."""
    exponents = scales.view(torch.uint8).to(torch.int32)
    # The top mantissa bit turns both the 0 that byte 0 would give into 2^-127, and infinity into NaN.
    return (exponents << 23 | (exponents % 255 == 0).to(torch.int32) << 22).view(torch.float32)


def swizzled_shape(rows: int, groups: int) -> tuple[int, int]:
    return ceil_div(rows, 128) * 128, ceil_div(groups, 4) * 4


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """One-byte scales [..., rows, groups] in the order that Blackwell's tensor cores read, padded with zeros.

    Tiles of 128 rows and 4 groups follow each other row-major. Within one, the axes are [row % 32, row // 32, group].
    """
    *batch, rows, groups = scales.shape
    height, width = swizzled_shape(rows, groups)
    padded = scales.new_zeros((*batch, height, width), dtype=torch.uint8)
    padded[..., :rows, :groups] = scales.view(torch.uint8)
    tiles = padded.view(*batch, height // 128, 4, 32, width // 4, 4).transpose(-4, -2)
    return tiles.reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: torch.Tensor, rows: int, groups: int) -> torch.Tensor:
    """The [..., rows, groups] scales that `swizzle` was given, as a view of a padded copy."""
    height, width = swizzled_shape(rows, groups)
    if scales.shape[-2:] != (height, width):
        raise ValueError(
            f"unswizzle: {rows} rows of {groups} scales swizzle to [..., {height}, {width}], got {list(scales.shape)}"
        )
    tiles = scales.view(torch.uint8).reshape(*scales.shape[:-2], height // 128, width // 4, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(scales.shape)[..., :rows, :groups].view(scales.dtype)


def tiled_shape(rows: int, groups: int, tiling: str) -> tuple[int, ...]:
    """The shape of MXFP4 scales in "128x4" (the swizzled order) or "8x4": the grid of tiles, then one tile's axes."""
    height, axes = {"128x4": (128, (32, 4, 4)), "8x4": (8, (8, 4))}[tiling]
    return ceil_div(rows, height), ceil_div(groups, 4), *axes


def tile(scales: torch.Tensor, tiling: str) -> torch.Tensor:
    """Linear scales [rows, groups] in `tiled_shape`, padded with zeros."""
    rows, groups = scales.shape
    shape = tiled_shape(rows, groups, tiling)
    if tiling == "128x4":
        return swizzle(scales).view(shape)
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -groups % 4, 0, -rows % 8))
    return padded.reshape(shape[0], 8, shape[1], 4).transpose(1, 2).contiguous().view(scales.dtype)


def untile(scales: torch.Tensor, rows: int, groups: int) -> torch.Tensor:
    """The [rows, groups] scales that `tile` was given. The shape tells which tiling it was."""
    if scales.shape == tiled_shape(rows, groups, "128x4"):
        return unswizzle(scales.reshape(swizzled_shape(rows, groups)), rows, groups)
    if scales.shape != tiled_shape(rows, groups, "8x4"):
        raise ValueError(f"untile: {list(scales.shape)} is no tiling of {rows} rows of {groups} scales")
    return scales.transpose(1, 2).flatten(2).flatten(0, 1)[:rows, :groups]


def dequantize(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """FP8 [..., K] or packed FP4 [..., K / 2], times its linear scales [..., groups]. A global scale is left out."""
    elements = unpack_e2m1(values) if values.dtype in (torch.uint8, torch.float4_e2m1fn_x2) else values
    factors = ue8m0_to_float(scales) if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) else scales
    *rows, K = elements.shape
    groups = scales.shape[-1]
    block = K // max(groups, 1)
    if block * groups != K or scales.shape[:-1].numel() != elements.shape[:-1].numel():
        raise ValueError(f"dequantize: {list(scales.shape)} is no shape of linear scales for {[*rows, K]} elements")
    return (elements.to(dtype).reshape(*rows, groups, block) * factors.to(dtype).reshape(*rows, groups, 1)).flatten(-2)
