"""Checks of the numbers and flags that ops take. Kernels take their numbers as float32."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch


def count(op: str, name: str, value: Any, least: int = 0) -> int:
    if not (type(value) is int or is_number(value, Integral)) or value < least:
        raise ValueError(f"{op}: {name} must be an integer of {least} or more, got {describe(value)}")
    return int(value)


def finite(op: str, name: str, value: Any) -> float:
    if not (type(value) is float or is_number(value, Real)) or not -math.inf < value < math.inf:
        raise ValueError(f"{op}: {name} must be a finite number, got {describe(value)}")
    return float(value)


def describe(value: object) -> str:
    """Printing a tensor would read it on the host."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return repr(value)


def is_number(value: object, kind: type) -> bool:
    """A bool in a number's place is an argument in the wrong position."""
    return isinstance(value, kind) and not isinstance(value, bool)


LARGEST, SMALLEST_NORMAL = torch.finfo(torch.float32).max, torch.finfo(torch.float32).smallest_normal


def flag(op: str, name: str, value: Any) -> bool:
    """Also takes 0, 1 and NumPy's bools. `bool` would read "false" as True, and a tensor on the host."""
    if value is True or value is False:
        return value
    if isinstance(value, torch.Tensor) or getattr(value, "ndim", 0) > 0 or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got {describe(value)}")
    return bool(value)


def float32(op: str, name: str, value: Any) -> float:
    """A number that is still finite as a float32."""
    if type(value) is float and -LARGEST <= value <= LARGEST:
        return value
    check_range(op, name, value)
    return finite(op, name, value)


def check_range(op: str, name: str, value: Any, *, divides: bool = False) -> None:
    """Refuse a number that float32 would make infinite or, if a kernel `divides` by it, could flush to zero.

    Anything else is left to the argument's own check, including zero, inf and NaN.
    """
    if type(value) is float or type(value) is int:
        size = abs(value)
    elif is_number(value, Real):
        size = abs(float(value))
    else:
        return
    if LARGEST < size < math.inf:
        raise ValueError(f"{op}: {name} overflows float32; pass a magnitude of at most 3.4e38, got {value}")
    if divides and 0 < size < SMALLEST_NORMAL:
        raise ValueError(f"{op}: {name} underflows float32; pass a magnitude of at least 1.2e-38, got {value}")


def non_negative(op: str, name: str, value: Any) -> float:
    if (number := float32(op, name, value)) < 0:
        raise ValueError(f"{op}: {name} must not be negative, got {value}")
    return number
