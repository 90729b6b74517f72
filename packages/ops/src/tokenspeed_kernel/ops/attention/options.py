"""The attention ops' numbers and scales, in the forms that kernels take.

They are checked on every call. That costs no more than hashing them would, and keeps them out of the plans' keys.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.checks import FLOAT_DTYPES
from tokenspeed_kernel.ops.core.scalars import count as count
from tokenspeed_kernel.ops.core.scalars import describe as describe
from tokenspeed_kernel.ops.core.scalars import finite as finite
from tokenspeed_kernel.ops.core.scalars import is_number
from tokenspeed_kernel.ops.tensors import as_factor, check_tensors

Scale = torch.Tensor | float | None

# Longer than any sequence, and a position minus this still fits the kernels' 32-bit arithmetic.
_WIDEST_WINDOW = 2**30


def window(op: str, value: Any) -> int:
    if type(value) is int and -1 <= value <= _WIDEST_WINDOW:
        return value
    if not is_number(value, Integral) or value < -1:
        raise ValueError(f"{op}: window_left must be an integer of 0 or more, or -1 for none, got {describe(value)}")
    return min(int(value), _WIDEST_WINDOW)


def cap(op: str, value: Any) -> float:
    if not (type(value) is float or is_number(value, Real)) or not 0 <= value < math.inf:
        raise ValueError(f"{op}: logit_cap must be a positive finite number, or 0 for none, got {describe(value)}")
    return float(value)


def scale(op: str, name: str, value: Any, q: torch.Tensor) -> torch.Tensor | float:
    """A factor for a whole tensor, as a float or as a float32 tensor of shape (1,)."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and value.dtype in FLOAT_DTYPES:
            if value.device != q.device:
                check_tensors(op, {"q": q, name: value}, {})
            return value if value.ndim == 1 and value.dtype is torch.float32 else as_factor(value, q.device)
    elif type(value) is float or is_number(value, Real):
        return finite(op, name, value)
    raise ValueError(
        f"{op}: {name} must be a number or a float tensor of one element, got {describe(value)}; "
        "scales per head, token or block are not supported"
    )
