"""The FP8 half of an op that quantizes its own result of [M, K]: its arguments, their checks, and its results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import (
    Call,
    Input,
    Result,
    Static,
)
from tokenspeed_kernel.ops.core.plain import are_plain, made_plain
from tokenspeed_kernel.ops.core.scalars import describe, flag
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.fp8 import (
    check_tensor_scale,
    fill_with_ones,
    fp8_dtype,
    one_of,
    positive_scale,
    scales_layout,
)
from tokenspeed_kernel.ops.tensors import as_factor, ceil_div, check_tensors
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.selection import SelectedKernel

GROUP_SIZES = tuple(2**power for power in range(4, 11))


def checked_group_size(op: str, name: str, size: Any) -> int | None:
    if size is not None and not (isinstance(size, int) and size in GROUP_SIZES):
        raise ValueError(f"{op}: {name} must be a power of two from 16 to 1024, got {describe(size)}")
    return size


ARGUMENTS: dict[str, Any] = {
    "group_size": Static(int, checked_group_size),
    "scale": Input("1", (torch.float32,), optional=True),
    "scale_encoding": Static(str, one_of(*formats.SCALE_ENCODINGS), keyword=None),
    "dtype": Static(torch.dtype, fp8_dtype, keyword=None),
    "column_major_scales": Static(
        bool, lambda op, name, value: None if value is None else flag(op, name, value), keyword=None
    ),
    "out": Result("*M K", lambda a: a.dtype),
    "scales": Result(layout=lambda a, size: scales_layout(a, (size.M, a.groups)), unless="scale"),
}


def given_scale(op: str, scale: torch.Tensor | float, x: torch.Tensor) -> torch.Tensor:
    """As float32 [1]. It is made before the call, because it is also returned, and an op may not return its input."""
    if not isinstance(scale, torch.Tensor):
        check_tensors(op, {"x": x}, {})
        return as_factor(positive_scale(op, "scale", scale), x.device)
    if not are_plain(scale):
        return given_scale(op, made_plain(op, {"scale": scale})["scale"], x)
    check_tensor_scale(op, "scale", scale)
    return as_factor(scale, scale.device).detach()


def check_options(op: str, a: Call, K: int) -> None:
    """Also fills in the defaults, and counts a row's `groups`."""
    if a.scale is not None and a.group_size is not None:
        raise ValueError(f"{op}: scale is one scale for the whole tensor; drop it, or drop group_size")
    if a.scale is not None and a.scale_encoding != "float32":
        raise ValueError(f"{op}: a given scale is not encoded; drop it, or drop scale_encoding={a.scale_encoding!r}")
    if a.column_major_scales is None:
        a.column_major_scales = a.group_size is not None and a.scale_encoding != "ue8m0"
    a.dtype = a.dtype or platform_for_device(a.x.device).fp8e4m3fn.dtype
    a.groups = 1 if a.group_size is None else ceil_div(K, a.group_size)


def traits(a: Call) -> dict[str, object]:
    granularity = "static" if a.scale is not None else "token" if a.group_size is None else "token_group"
    return formats.dynamic_traits(granularity, a.group_size, a.scale_encoding, a.dtype)


def adapt(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., Any]:
    """A kernel writes packed scales as the bytes of row-major words, of which the spare ones are zero."""
    impl = functools.partial(kernel.impl, **constants)

    def packing(*, scales: torch.Tensor, **operands: Any) -> None:
        words = scales.new_empty(*scales.shape) if a.column_major_scales else scales
        exponents = words.view(torch.uint8)
        impl(scales=exponents.zero_()[:, : a.groups] if a.groups % 4 else exponents, **operands)
        if words is not scales:
            scales.copy_(words)

    return packing if a.scale_encoding == "packed_ue8m0" else impl


def when_empty(a: Call, *results: torch.Tensor) -> None:
    if a.scale is None:
        fill_with_ones(results[1])
