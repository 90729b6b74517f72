"""`quantize_fp8` and `quantize_fp8_with_scale`, and the arguments that the other quantizers share with them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import (
    FLOATS,
    PDL,
    Call,
    Input,
    Layout,
    Problem,
    Result,
    Scalar,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.mutation import without_grad
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import check_range, describe, flag
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.tensors import as_factor, ceil_div
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.selection import SelectedKernel

Quantized = tuple[torch.Tensor, torch.Tensor]
"""Values and scales."""


def one_of(*choices: str) -> Callable[[str, str, Any], str]:
    def check(op: str, name: str, value: str) -> str:
        if value not in choices:
            raise ValueError(f"{op}: unknown {name} {describe(value)}; use one of {choices}")
        return value

    return check


def positive_scale(op: str, name: str, scale: Any) -> float:
    """For a number. A tensor's value is not read, as that would stall the GPU."""
    if not isinstance(scale, int | float):
        raise TypeError(f"{op}: {name} must be a torch.Tensor or a number, not {type(scale).__name__}")
    if not 0 < scale < math.inf:
        raise ValueError(f"{op}: {name} must be positive and finite, got {scale}")
    check_range(op, name, scale, divides=True)
    return float(scale)


def check_tensor_scale(op: str, name: str, scale: object, hint: str = "") -> None:
    if not isinstance(scale, torch.Tensor):
        return
    if scale.numel() != 1:
        raise ValueError(f"{op}: {name} must have one element, got shape {list(scale.shape)}{hint}")
    if scale.dtype.is_complex:
        raise ValueError(f"{op}: {name} must be real, got {scale.dtype}")


def fp8_dtype(op: str, name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in formats.FP8_MAX:
        raise ValueError(f"{op}: {name} must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, got {dtype}")
    return dtype


def scales_layout(a: Call, shape: tuple[int, ...]) -> Layout:
    """For a call's `scale_encoding` and `column_major_scales`. `shape` counts the scales before any packing."""
    dtype = formats.SCALE_ENCODINGS[a.scale_encoding]
    if a.scale_encoding == "packed_ue8m0":
        shape = (*shape[:-1], ceil_div(shape[-1], 4))
    if a.column_major_scales and len(shape) == 2:
        return Layout(
            shape, dtype, lambda x: formats.empty_column_major(math.prod(x.shape[:-1]), shape[1], dtype, x.device)
        )
    return Layout(shape, dtype)


def fill_with_ones(scales: torch.Tensor) -> None:
    """The scales of rows without elements."""
    scales.fill_(1.0 if scales.dtype == torch.float32 else 127)


def as_scale(scale: torch.Tensor | float | None, x: torch.Tensor) -> torch.Tensor | None:
    """A scale for the whole tensor, as kernels take it."""
    return None if scale is None else without_grad(as_factor(scale, x.device))


QUANTIZE_FP8: Op[torch.Tensor] = Op(
    "quantization.fp8",
    name="quantize_fp8",
    x=Input("*M K", FLOATS),
    scale=Scalar(float, positive_scale),
    enable_pdl=PDL,
    values=Result("*M K", torch.float8_e4m3fn),
    positional=("x", "scale"),
    kernel_allocates=True,
)


@QUANTIZE_FP8.check
def _(a: Call, size: Sizes) -> None:
    check_tensor_scale("quantize_fp8", "scale", a.scale, "; use quantize_fp8_with_scale for a scale per token or group")


@QUANTIZE_FP8.describe
def _(a: Call, size: Sizes) -> Problem:
    options = {"has_scale": a.scale is not None}
    return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, options)


@QUANTIZE_FP8.adapt
def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., Any]:
    return lambda x, scale: kernel.impl(without_grad(x), as_scale(scale, x), **constants).contiguous()


def quantize_fp8(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `x / scale` as float8_e4m3fn, rounded to nearest even. Overflow saturates and NaN stays NaN."""
    return QUANTIZE_FP8.call(x, scale, enable_pdl, override, solution)


def _group_size(op: str, name: str, size: Any) -> int | None:
    if size is not None and (not isinstance(size, int) or isinstance(size, bool) or size <= 0):
        raise ValueError(f"{op}: granularity='token_group' needs a positive integer {name}, got {describe(size)}")
    return size


QUANTIZE_FP8_WITH_SCALE: Op[Quantized] = Op(
    "quantization.fp8_with_scale",
    name="quantize_fp8_with_scale",
    x=Input("*M K", FLOATS),
    granularity=Static(str, one_of(*formats.GRANULARITIES)),
    group_size=Static(int, _group_size),
    scale_encoding=Static(str, one_of(*formats.SCALE_ENCODINGS), keyword=None),
    dtype=Static(torch.dtype, fp8_dtype),
    column_major_scales=Static(bool, flag, feature="column_major_scales"),
    enable_pdl=PDL,
    values=Result("*M K", lambda a: a.dtype),
    scales=Result(
        layout=lambda a, size: scales_layout(a, formats.scale_shape(size.M, size.K, a.granularity, a.group_size)),
        strided=True,
    ),
    positional=("x",),
    kernel_allocates=True,
)


@QUANTIZE_FP8_WITH_SCALE.check
def _(a: Call, size: Sizes) -> None:
    op = "quantize_fp8_with_scale"
    if a.granularity != "token_group" and a.group_size is not None:
        raise ValueError(f"{op}: group_size needs granularity='token_group', got {a.granularity!r}")
    if a.granularity == "token_group" and a.group_size is None:
        raise ValueError(f"{op}: granularity='token_group' needs a positive integer group_size, got None")
    a.dtype = a.dtype or platform_for_device(a.x.device).fp8e4m3fn.dtype


@QUANTIZE_FP8_WITH_SCALE.describe
def _(a: Call, size: Sizes) -> Problem:
    traits = formats.dynamic_traits(a.granularity, a.group_size, a.scale_encoding, a.dtype)
    keywords = {"scale_encoding": traits["scale_encoding"]}
    return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, traits, keywords=keywords)


@QUANTIZE_FP8_WITH_SCALE.adapt
def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., Any]:
    """No kernel packs its scales, and not every one stores them column-major."""
    is_packed, is_column_major = a.scale_encoding == "packed_ue8m0", a.column_major_scales and a.granularity != "tensor"

    def launch(x: torch.Tensor) -> Quantized:
        values, scales = kernel.impl(without_grad(x), **constants)
        if is_packed:
            scales = formats.pack_ue8m0(scales)
        return values.contiguous(), formats.to_column_major(scales) if is_column_major else scales.contiguous()

    return launch


@QUANTIZE_FP8_WITH_SCALE.when_empty
def _(a: Call, values: torch.Tensor, scales: torch.Tensor) -> None:
    fill_with_ones(scales)


def quantize_fp8_with_scale(
    x: torch.Tensor,
    granularity: str = "tensor",
    group_size: int | None = None,
    scale_encoding: str = "float32",
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `x` with scales taken from its largest finite magnitudes, and return (FP8 values, scales).

    With M the product of the leading axes and K the last, the scales are [1] for `granularity="tensor"`, [M, 1] for
    "token" and [M, ceil(K / group_size)] for "token_group". They multiply the stored values. `dtype` defaults to the
    platform's FP8 type. `column_major_scales` changes the scales' strides, not their shape.
    """
    return QUANTIZE_FP8_WITH_SCALE.call(
        x, granularity, group_size, scale_encoding, dtype, column_major_scales, enable_pdl, override, solution
    )
