"""Argument checks of the norms. They read no values, so they also run on the fake tensors of `torch.compile`."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.ops.quantization.calling import check_input
from tokenspeed_kernel.ops.rows import check_like
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable


def checked_eps(op: str, eps: float) -> float:
    if float32(op, "eps", eps) < 0:
        raise ValueError(f"{op}: eps must not be negative, got {eps}")
    return float(eps)


def check_norm(
    op: str,
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    residual_out: torch.Tensor | None,
) -> None:
    check_tensors(op, {"x": x, "weight": weight}, {"residual": residual, "out": out, "residual_out": residual_out})
    check_input(op, x)
    check_input(op, weight, "weight")
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"{op}: weight must have shape [{x.shape[-1]}], x's last axis, got {list(weight.shape)}")
    if residual is None and residual_out is not None:
        raise ValueError(f"{op}: residual_out receives x + residual, so it needs a residual")
    check_like(op, "residual", residual, x, x.shape)
    for name, output in ("out", out), ("residual_out", residual_out):
        check_like(op, name, output, x, x.shape)
        if output is not None:
            check_writable(op, name, output)


def norm_key(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, residual_out: torch.Tensor | None
) -> tuple[object, ...]:
    """What `check_norm` reads of these tensors, less the number of rows."""
    shape = x.shape
    return (
        *(shape[-1], x.dtype, x.device, weight.shape, weight.dtype, weight.device),
        residual is None or (residual.shape == shape, residual.dtype, residual.device),
        residual_out is None
        or residual_out is residual
        or (residual_out.shape == shape, residual_out.dtype, residual_out.device),
    )
