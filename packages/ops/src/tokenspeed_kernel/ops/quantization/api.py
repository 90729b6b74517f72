"""`quantize_fp8` and `quantize_fp8_with_scale`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.calling import (
    as_rows,
    check_encoding,
    check_input,
    checked_scale,
    dispatcher,
    empty_quantized,
    invoke,
    platform_fp8,
    unit_scales,
)


def quantize_fp8(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `x / scale` as float8_e4m3fn, rounded to nearest even. Overflow saturates and NaN stays NaN."""
    if not are_plain(x, scale):
        return call_plain(quantize_fp8, locals())
    check_input("quantize_fp8", x)
    factor = checked_scale(
        "quantize_fp8", "scale", scale, x, "; use quantize_fp8_with_scale for a scale per token or group"
    )
    run = _traced_static if is_compiling() else _static
    return run(x.detach(), factor, enable_pdl, override, solution)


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
    if not are_plain(x):
        return call_plain(quantize_fp8_with_scale, locals())
    check_input("quantize_fp8_with_scale", x)
    _check_dynamic_options(granularity, group_size, scale_encoding, dtype)
    if column_major_scales is not False:
        column_major_scales = flag("quantize_fp8_with_scale", "column_major_scales", column_major_scales)
    run = _traced_dynamic if is_compiling() else _dynamic
    return run(
        x.detach(), granularity, group_size, scale_encoding, dtype, column_major_scales, enable_pdl, override, solution
    )


def _check_dynamic_options(
    granularity: str, group_size: int | None, scale_encoding: str, dtype: torch.dtype | None
) -> None:
    op = "quantize_fp8_with_scale"
    if granularity not in formats.GRANULARITIES:
        raise ValueError(f"{op}: unknown granularity {granularity!r}; use one of {formats.GRANULARITIES}")
    check_encoding(op, scale_encoding, dtype)
    if granularity != "token_group":
        if group_size is not None:
            raise ValueError(f"{op}: group_size needs granularity='token_group', got {granularity!r}")
    elif not isinstance(group_size, int) or isinstance(group_size, bool) or group_size <= 0:
        raise ValueError(f"{op}: granularity='token_group' needs a positive integer group_size, got {group_size!r}")


def _static(
    x: torch.Tensor, scale: torch.Tensor | None, enable_pdl: bool, override: str | None, solution: str | None
) -> torch.Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    rows = as_rows(x)
    selected = dispatcher("fp8", rows, formats.static_traits(scale is not None), override, solution)
    values: torch.Tensor = selected.run(invoke, ((rows, scale), {}, enable_pdl, False))
    return _shaped(values, x)


def _dynamic(
    x: torch.Tensor,
    granularity: str,
    group_size: int | None,
    scale_encoding: str,
    dtype: torch.dtype | None,
    column_major_scales: bool,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if x.numel() == 0:
        values, scales = _fake_dynamic(x, granularity, group_size, scale_encoding, dtype, column_major_scales)
        return values, unit_scales(scales)
    rows, dtype = as_rows(x), dtype or platform_fp8(x)
    encoding = scale_encoding.removeprefix("packed_")
    options: dict[str, Any] = {
        "granularity": granularity,
        "group_size": group_size,
        "scale_encoding": encoding,
        "dtype": dtype,
    }
    traits = formats.dynamic_traits(granularity, group_size, encoding, dtype)
    selected = dispatcher("fp8_with_scale", rows, traits, override, solution)
    values, scales = selected.run(invoke, ((rows,), options, enable_pdl, column_major_scales))
    return _shaped(values, x), _lay_out(scales, scale_encoding, column_major_scales)


def _shaped(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (values if x.ndim == 2 else values.reshape(*x.shape)).contiguous()


def _lay_out(scales: torch.Tensor, scale_encoding: str, column_major: bool) -> torch.Tensor:
    if scale_encoding == "packed_ue8m0":
        scales = formats.pack_ue8m0(scales)
    return formats.to_column_major(scales) if column_major and scales.ndim == 2 else scales.contiguous()


# torch.compile sees each op as one opaque call, whose results the `_fake` functions describe.
_traced_static = torch.library.custom_op("tskernel::quantize_fp8", _static, mutates_args=())
_traced_dynamic = torch.library.custom_op("tskernel::quantize_fp8_with_scale", _dynamic, mutates_args=())


@_traced_static.register_fake
def _fake_static(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn)


@_traced_dynamic.register_fake
def _fake_dynamic(
    x: torch.Tensor,
    granularity: str,
    group_size: int | None,
    scale_encoding: str,
    dtype: torch.dtype | None,
    column_major_scales: bool,
    *_: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = formats.scale_shape(math.prod(x.shape[:-1]), x.shape[-1], granularity, group_size)
    return empty_quantized(x, x.shape, dtype or platform_fp8(x), shape, scale_encoding, column_major_scales)
