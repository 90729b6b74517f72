"""The signatures and traits of `mm` and `bmm`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.signature import (
    FormatSignature,
    ScaleFormat,
    dense_tensor_format,
    format_signature,
    tensor_format,
)

__all__ = [
    "BLOCK",
    "FLOAT_DTYPES",
    "FP8_DTYPES",
    "MICROSCALED",
    "M_CLASSES",
    "bmm_traits",
    "dense",
    "m_class",
    "microscaled",
    "mm_traits",
    "per_block",
    "per_channel",
    "per_tensor",
    "scale_layouts",
    "swapped_operands",
]

FP8_DTYPES = tuple(FP8_MAX)
BLOCK = (128, 128)
MICROSCALED = tuple(FORMATS)
# The largest M of each size class. The best kernel changes as M grows from one matrix instruction to a full chip.
M_CLASSES = {"tiny": 16, "small": 64, "medium": 256, "large": math.inf}


@functools.cache
def dense(dtype: torch.dtype) -> FormatSignature:
    return format_signature(a=dense_tensor_format(dtype), b=dense_tensor_format(dtype))


def _scaled(name: str, scale: ScaleFormat, dtype: torch.dtype, a_dtype: torch.dtype | None) -> FormatSignature:
    a, b = (tensor_format(name, stored, scale=scale) for stored in (a_dtype or dtype, dtype))
    return format_signature(a=a, b=b)


@functools.cache
def per_tensor(dtype: torch.dtype, *, a_dtype: torch.dtype | None = None) -> FormatSignature:
    """Here and below, `a_dtype` is A's FP8 type if it differs from B's."""
    return _scaled("scaled-fp8", ScaleFormat(torch.float32, "tensor"), dtype, a_dtype)


@functools.cache
def per_channel(dtype: torch.dtype, *, a_dtype: torch.dtype | None = None) -> FormatSignature:
    return _scaled("scaled-fp8", ScaleFormat(torch.float32, "channel"), dtype, a_dtype)


@functools.cache
def per_block(
    dtype: torch.dtype, block: tuple[int, int] = BLOCK, *, a_dtype: torch.dtype | None = None
) -> FormatSignature:
    """B has a scale per block. A has one per row and per `block[1]` columns."""
    return _scaled("mxfp8", ScaleFormat(torch.float32, "block", block), dtype, a_dtype)


@functools.cache
def microscaled(name: str, activations: torch.dtype | None = None) -> FormatSignature:
    """B is in one of the `MICROSCALED` formats. So is A, unless `activations` gives its dtype."""
    stored = FORMATS[name]
    b = tensor_format(name, stored.dtype, scale=ScaleFormat(stored.scale_dtype, "block", (stored.block,)))
    return format_signature(a=b if activations is None else dense_tensor_format(activations), b=b)


def m_class(M: int) -> str:
    return next(name for name, largest in M_CLASSES.items() if largest >= M)


def mm_traits(M: int, N: int, K: int, out_dtype: torch.dtype, *, has_alpha: bool = False) -> dict[str, object]:
    """What `mm` asks of a kernel."""
    return {
        **{f"n_align_{step}": N % step == 0 for step in (16, 64, 128)},
        **{f"k_align_{step}": K % step == 0 for step in (16, 32, 64, 128)},
        "n_min_128": N >= 128,
        "k_min_128": K >= 128,
        "m_class": m_class(M),
        "out_dtype": out_dtype,
        "has_alpha": has_alpha,
    }


def bmm_traits(B: int, M: int, N: int, K: int, out_dtype: torch.dtype, *, has_alpha: bool = False) -> dict[str, object]:
    """What `bmm` asks of a kernel, apart from the traits that describe strides."""
    return mm_traits(M, N, K, out_dtype, has_alpha=has_alpha) | {"batch": B, "m": M, "n": N, "k": K}


def scale_layouts(traits: Mapping[str, Any]) -> frozenset[str]:
    """The layouts of one-byte scales that a kernel with these traits reads: "linear", "swizzled" or both."""
    return frozenset(traits.get("block_scale_layout", ("linear",)))


def swapped_operands(traits: Mapping[str, Any]) -> set[str]:
    """The operands that a kernel with these traits takes with K first."""
    layouts = {"A": ("a_layout", "KM"), "B": ("b_layout", "KN")}
    return {name for name, (trait, k_first) in layouts.items() if set(traits.get(trait, ())) == {k_first}}
