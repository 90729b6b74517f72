"""`quantize_int8`."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.core.arguments import FLOATS, PDL, Call, Input, Layout, Problem, Result, Scalar, Sizes
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.fp8 import Quantized, check_tensor_scale, fill_with_ones, positive_scale
from tokenspeed_kernel.ops.tensors import as_factor

QUANTIZE_INT8: Op[Quantized] = Op(
    "quantization.int8",
    name="quantize_int8",
    x=Input("*M K", FLOATS),
    scale=Scalar(float, positive_scale),
    enable_pdl=PDL,
    values=Result("*M K", torch.int8),
    scales=Result(layout=lambda a, size: Layout((size.M, 1), torch.float32)),
    positional=("x", "scale"),
)


@QUANTIZE_INT8.check
def _(a: Call, size: Sizes) -> None:
    check_tensor_scale("quantize_int8", "scale", a.scale, "; leave it out for a scale per token")


@QUANTIZE_INT8.describe
def _(a: Call, size: Sizes) -> Problem:
    views = {} if a.scale is None else {"scale": partial(as_factor, device=a.x.device)}
    return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, {"has_scale": bool(views)}, views=views)


@QUANTIZE_INT8.when_empty
def _(a: Call, values: torch.Tensor, scales: torch.Tensor) -> None:
    fill_with_ones(scales)


def quantize_int8(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `x / scale` as int8, rounded to nearest even and saturated, and each row's scale as float32 [M, 1].

    Without a `scale`, a row's is its largest magnitude over 127. A row that holds inf or NaN gets a NaN scale.
    """
    return QUANTIZE_INT8.call(x, scale, enable_pdl, override, solution)
