"""What the public quantizers share: their checks, and the way to a kernel."""

from __future__ import annotations

import math
from typing import Any

import torch

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.scalars import check_range, flag
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.tensors import as_factor, ceil_div, check_tensors
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.selection import SelectedKernel

_dispatchers: PlanCache[Dispatcher] = PlanCache()


def check_input(op: str, x: torch.Tensor, name: str = "x") -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{op}: {name} must be bfloat16, float16 or float32, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"{op}: {name} must have at least one axis; use {name}.reshape(1)")


def checked_scale(
    op: str, name: str, scale: torch.Tensor | float | None, x: torch.Tensor, hint: str = ""
) -> torch.Tensor | None:
    """A scale for the whole tensor, as kernels take it. A tensor's value is not read, as that would stall the GPU."""
    if scale is None:
        return None
    if isinstance(scale, int | float):
        if not 0 < scale < math.inf:
            raise ValueError(f"{op}: {name} must be positive and finite, got {scale}")
        check_range(op, name, scale, divides=True)
    else:
        check_tensors(op, {"x": x, name: scale}, {})
        if scale.numel() != 1:
            raise ValueError(f"{op}: {name} must have one element, got shape {list(scale.shape)}{hint}")
    return as_factor(scale, x.device).detach()


def check_encoding(op: str, scale_encoding: str, dtype: torch.dtype | None) -> None:
    if scale_encoding not in (known := tuple(formats.SCALE_ENCODINGS)):
        raise ValueError(f"{op}: unknown scale_encoding {scale_encoding!r}; use one of {known}")
    if dtype is not None and dtype not in formats.FP8_MAX:
        raise ValueError(f"{op}: dtype must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, got {dtype}")


def platform_fp8(x: torch.Tensor) -> torch.dtype:
    dtype: torch.dtype = platform_for_device(x.device).fp8e4m3fn.dtype
    return dtype


def empty_quantized(
    x: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scale_shape: tuple[int, ...],
    scale_encoding: str,
    column_major: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unwritten FP8 values and scales on x's device. `scale_shape` counts the scales before any packing."""
    if scale_encoding == "packed_ue8m0":
        scale_shape = (*scale_shape[:-1], ceil_div(scale_shape[-1], 4))
    scale_dtype = formats.SCALE_ENCODINGS[scale_encoding]
    if column_major and len(scale_shape) == 2:
        scales = formats.empty_column_major(scale_shape[0], scale_shape[1], scale_dtype, x.device)
    else:
        scales = x.new_empty(scale_shape, dtype=scale_dtype)
    return x.new_empty(shape, dtype=dtype), scales


def unit_scales(scales: torch.Tensor) -> torch.Tensor:
    """Fill in the scales of rows without elements."""
    return scales.fill_(1.0 if scales.dtype == torch.float32 else 127)


def dispatcher(
    mode: str, rows: torch.Tensor, traits: dict[str, object], override: str | None, solution: str | None
) -> Dispatcher:
    key = (mode, rows.shape, rows.dtype, rows.device, *traits.values(), override, solution)
    return _dispatchers.get(key) or _dispatchers.keep(
        key,
        Dispatcher(
            "quantization",
            mode,
            formats.signature(rows.dtype),
            device=rows.device,
            dtype=rows.dtype,
            shape={"M": rows.shape[0], "K": rows.shape[1]},
            traits=traits,
            solution=solution,
            override=override,
        ),
    )


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def takes_pdl(kernel: SelectedKernel, enable_pdl: object) -> bool:
    """Whether a kernel gets the hint, for a call that sets it."""
    return (enable_pdl is True or flag(kernel.spec.mode, "enable_pdl", enable_pdl)) and "pdl" in kernel.spec.features


def invoke(kernel: SelectedKernel, call: tuple[tuple[object, ...], dict[str, Any], bool, bool]) -> Any:
    """Call the kernel, adding the hints that are set and that it declares."""
    args, options, pdl, column_major = call
    if pdl and takes_pdl(kernel, pdl):
        options = options | {"enable_pdl": True}
    if column_major and "column_major_scales" in kernel.spec.features:
        options = options | {"column_major_scales": True}
    return kernel.impl(*args, **options)
