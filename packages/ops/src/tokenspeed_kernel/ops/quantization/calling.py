"""What the public quantizers share: their checks, and the way to a kernel."""

from __future__ import annotations

import math
from typing import Any

import torch

from tokenspeed_kernel.ops.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.tensors import as_factor, check_tensors
from tokenspeed_kernel.selection import SelectedKernel

_dispatchers: PlanCache[Dispatcher] = PlanCache()


def check_input(op: str, x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{op}: x must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{op}: x must be bfloat16, float16 or float32, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have at least one axis; use x.reshape(1)")


def checked_scale(
    op: str, name: str, scale: torch.Tensor | float | None, x: torch.Tensor, hint: str = ""
) -> torch.Tensor | None:
    """A scale for the whole tensor, as kernels take it. A tensor's value is not read, as that would stall the GPU."""
    if scale is None:
        return None
    if isinstance(scale, int | float):
        if not 0 < scale < math.inf:
            raise ValueError(f"{op}: {name} must be positive and finite, got {scale}")
    else:
        check_tensors(op, {"x": x, name: scale}, {})
        if scale.numel() != 1:
            raise ValueError(f"{op}: {name} must have one element, got shape {list(scale.shape)}{hint}")
    return as_factor(scale, x.device).detach()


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


def invoke(kernel: SelectedKernel, call: tuple[tuple[object, ...], dict[str, Any], bool, bool]) -> Any:
    """Call the kernel, adding the hints that are set and that it declares."""
    args, options, pdl, column_major = call
    if pdl and "pdl" in kernel.spec.features:
        options = options | {"enable_pdl": True}
    if column_major and "column_major_scales" in kernel.spec.features:
        options = options | {"column_major_scales": True}
    return kernel.impl(*args, **options)
