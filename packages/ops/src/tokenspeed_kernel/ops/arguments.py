"""Checks of the numbers that ops take."""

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
    if not (type(value) is float or is_number(value, Real)) or not math.isfinite(value):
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
