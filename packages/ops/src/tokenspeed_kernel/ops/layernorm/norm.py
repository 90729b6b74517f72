"""`rmsnorm`."""

from __future__ import annotations

from typing import overload

import torch

from tokenspeed_kernel.ops.core.arguments import FLAG, FLOATS, PDL, Call, Input, Output, Problem, Sizes, Static
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import non_negative
from tokenspeed_kernel.ops.layernorm import formats

RMSNORM: Op[torch.Tensor | tuple[torch.Tensor, torch.Tensor]] = Op(
    "layernorm.rmsnorm",
    x=Input("*M K", FLOATS),
    weight=Input("K", FLOATS),
    eps=Static(float, non_negative),
    residual=Input(like="x", optional=True),
    out=Output(like="x", may_be=("x",)),
    residual_out=Output(like="x", may_be=("residual", "x"), given="residual"),
    gemma=FLAG,
    enable_pdl=PDL,
)


@RMSNORM.describe
def _(a: Call, size: Sizes) -> Problem:
    return Problem(
        formats.signature(a.x.dtype),
        shape={"M": size.M, "K": size.K},
        options={
            "same_weight_dtype": a.weight.dtype == a.x.dtype,
            "gemma": a.gemma,
            "has_residual": a.residual is not None,
        },
        limits={"k_align_8": size.K % 8 == 0, "k_max_8192": size.K <= 8192, "k_max_32768": size.K <= 32768},
    )


@overload
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: None = None,
    out: torch.Tensor | None = None,
    *,
    residual_out: None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor: ...
@overload
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    residual_out: torch.Tensor | None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    residual_out: torch.Tensor | None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Return `x * rsqrt(mean(x^2) + eps) * weight` along the last axis. `gemma` multiplies by `1 + weight`.

    With a `residual` it normalises the unrounded `x + residual`, and returns (the norm, that sum). Inputs stay as they
    are unless passed as outputs: `out=x, residual_out=residual` works in place.
    """
    return RMSNORM.call(x, weight, eps, residual, out, residual_out, gemma, enable_pdl, override, solution)
