"""Argument checks of the gated activations. They read no values, so they also run under `torch.compile`."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch

from tokenspeed_kernel.ops.activation import formats
from tokenspeed_kernel.ops.core.scalars import check_range, describe, float32, is_number
from tokenspeed_kernel.ops.quantization.calling import check_input
from tokenspeed_kernel.ops.rows import check_like
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable


def result_shape(x: torch.Tensor) -> tuple[int, ...]:
    *leading, width = x.shape
    return (*leading, width // 2)


def check_halves(op: str, x: torch.Tensor, out: torch.Tensor | None) -> None:
    name = "gate_up" if op == "swiglu_oai" else "x"
    check_tensors(op, {name: x}, {"out": out})
    check_input(op, x, name)
    if x.shape[-1] % 2:
        raise ValueError(f"{op}: {name}'s last axis is the gate and then up, so it must be even, got {x.shape[-1]}")
    if out is not None:
        check_like(op, "out", out, x, result_shape(x))
        check_writable(op, "out", out)


def checked_limit(op: str, limit: float | None) -> float:
    """Kernels take infinity for no limit."""
    if limit is not None and not (is_number(limit, Real) and limit > 0):
        raise ValueError(f"{op}: limit must be a positive number, or math.inf for no clipping, got {describe(limit)}")
    check_range(op, "limit", limit)
    return math.inf if limit is None else float(limit)


def checked_settings(op: str, activation: str, alpha: float | None, limit: float | None) -> dict[str, Any]:
    """The keywords that name the activation to a kernel that has them all, with its defaults filled in."""
    if activation not in (known := tuple(formats.MODES)):
        raise ValueError(f"{op}: unknown activation {describe(activation)}; use one of {known}")
    if activation == "swiglu_oai":
        alpha, limit = formats.OAI_ALPHA if alpha is None else alpha, formats.OAI_LIMIT if limit is None else limit
    elif alpha is not None:
        raise ValueError(f"{op}: alpha is for activation='swiglu_oai', not {activation!r}; drop it")
    elif limit is not None and activation != "silu":
        raise ValueError(f"{op}: limit is for the activations 'silu' and 'swiglu_oai', not {activation!r}; drop it")
    slope = 1.0 if alpha is None else float32(op, "alpha", alpha)
    return {"activation": activation, "alpha": slope, "limit": checked_limit(op, limit)}
