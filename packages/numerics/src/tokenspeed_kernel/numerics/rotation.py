"""A rotary embedding in float32 and in float64, for the definitions of the ops that apply one."""

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.tolerance import finite_part

# Each of the two products and the sum may be flushed to zero.
_FLUSHED = 3 * 2.0**-126


def angles_at(table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The cosines and the sines, as float32 [T, 1, pairs]."""
    inside = positions.clamp(0, len(table) - 1)
    return table[inside].float().where((inside == positions)[:, None], torch.nan)[:, None].chunk(2, dim=-1)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_neox: bool) -> torch.Tensor:
    """All of x's channels, in float32."""
    axis = -2 if is_neox else -1
    a, b = x.float().unflatten(-1, (2, -1) if is_neox else (-1, 2)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)


def rotate_exactly(x: torch.Tensor, inputs: Inputs, roundings: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x with its leading channels rotated, and the error of fp32 arithmetic that rounds each term that often."""
    table, positions = inputs["cos_sin_cache"], inputs["positions"].long()
    pairs = table.shape[1] // 2
    rows = table[positions % len(table)].double()
    rows[(positions < 0) | (positions >= len(table))] = torch.nan
    cos, sin = rows[:, None, :pairs], rows[:, None, pairs:]
    first = torch.arange(pairs, device=x.device) * (1 if inputs["is_neox"] else 2)
    second = first + (pairs if inputs["is_neox"] else 1)

    truth, error = x.to(torch.float64, copy=True), torch.zeros_like(x, dtype=torch.float64)
    a, b = truth[..., first], truth[..., second]
    for channels, one, other in (first, a * cos, -b * sin), (second, b * cos, a * sin):
        truth[..., channels] = one + other
        error[..., channels] = ((1 + FP32_STEP / 2) ** roundings - 1) * (one.abs() + other.abs()) + _FLUSHED
    return truth, finite_part(error)


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.float().to(dtype)
