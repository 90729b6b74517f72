"""FP8 quantization worked out in float64, without torch's FP8 casts.

A float64 quotient of two fp32 numbers, rounded to fp32, is exactly their fp32 quotient.
"""

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX

_EXPONENT_MASK = 0x7FF << 52


def fp8_max(dtype: torch.dtype) -> float:
    """Where a conversion saturates."""
    return FP8_MAX.get(dtype, torch.finfo(dtype).max)


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int64) & _EXPONENT_MASK).view(torch.float64)


def fp8_step(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The distance between the two FP8 numbers around each float64 value."""
    return power_of_two_below(values).clamp_min(torch.finfo(dtype).smallest_normal) * torch.finfo(dtype).eps


def round_to_fp8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Saturate, and round to the nearest step with ties to even."""
    values = values.clamp(-fp8_max(dtype), fp8_max(dtype))
    step = fp8_step(values, dtype)
    return (values / step).round() * step


def divide_in_fp32(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return (dividend.double() / divisor.double()).float().double()


def scaled(
    x: torch.Tensor, granularity: str, group_size: int | None, scale_encoding: str, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The quotients that a dynamic quantizer rounds, and its scales."""
    rows, width = x.shape
    sizes = torch.where(x.isfinite(), x.abs(), 0).float().clamp_min(1e-10)
    group = torch.arange(width, device=x.device) // (group_size or width)
    amax = sizes.new_zeros(rows, int(group[-1]) + 1).scatter_reduce_(1, group.expand(rows, width), sizes, "amax")
    if granularity == "tensor":
        amax = amax.max().reshape(1)
    scales = divide_in_fp32(amax, torch.full_like(amax, FP8_MAX[dtype]))
    if scale_encoding == "ue8m0":
        below = power_of_two_below(scales)
        scales = torch.where(below < scales, 2 * below, below)
    return divide_in_fp32(x, scales[..., group]), scales
