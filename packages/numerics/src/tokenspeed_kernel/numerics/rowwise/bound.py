"""A result in float64, and how far from it a right kernel's stored value can be."""

from typing import NamedTuple

import torch

from tokenspeed_kernel.numerics.quantization.exact import power_of_two_below
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part

# Relative errors: of one fp32 operation, and of a GPU's approximate exp2, division, reciprocal or rsqrt.
ROUNDING, APPROXIMATION = 2.0**-24, 2.0**-22
# A GPU may flush anything smaller to zero.
FLUSHED = 2.0**-126


class Exact(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor
    """What fp32 arithmetic may have added to each element before it is stored."""


def rounded_once(exact: Exact, dtype: torch.dtype) -> Tolerance:
    """Half the distance between neighbouring numbers of `dtype`, which leaves no room for a second rounding."""
    limits = torch.finfo(dtype)
    octave = power_of_two_below(exact.value.abs() + exact.error).clamp_min(limits.smallest_normal)
    return Tolerance(finite_part(exact.error + FLUSHED + limits.eps / 2 * octave), 0.0)
