"""The settings of `sample`: their checks, and the form in which kernels take them."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch

from tokenspeed_kernel.ops.core.scalars import describe, is_number
from tokenspeed_kernel.ops.sampling.formats import ID_DTYPES, LOGIT_DTYPES
from tokenspeed_kernel.ops.tensors import check_tensors

NAMES = ("temperature", "top_k", "top_p", "min_p", "seed", "offset")
FILTERS = ("top_k", "top_p", "min_p")
INTEGERS = ("top_k", "seed", "offset")

_FLOAT_DTYPES = (*LOGIT_DTYPES, torch.float64)
_WORD = (int, -(2**63), 2**64 - 1, "an integer from -2^63 to 2^64 - 1")
# The type of each as a number, its least and largest value, and those in words.
_NUMBERS: dict[str, tuple[Any, float, float, str]] = {
    "temperature": (float, 0, torch.finfo(torch.float32).max, "a finite float32 number of 0 or more"),
    "top_k": (int, -(2**63), 2**63 - 1, "None, a 64-bit integer"),
    "top_p": (float, 0, math.inf, "None, a number of 0 or more"),
    "min_p": (float, -math.inf, 1, "None, a number of 1 or less"),
    "seed": _WORD,
    "offset": _WORD,
}


def checked(name: str, value: Any, logits: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor):
        return checked_number(name, value)
    if value.device != logits.device:
        check_tensors("sample", {"logits": logits, name: value}, {})
    dtypes, words = (ID_DTYPES, "an int32 or int64") if name in INTEGERS else (_FLOAT_DTYPES, "a float")
    if value.dtype not in dtypes or (value.shape != logits.shape[:-1] and value.numel() != 1):
        raise ValueError(
            f"sample: {name} must be {words} tensor of shape {list(logits.shape[:-1])} or of one element, "
            f"got {describe(value)}"
        )
    return value


def checked_number(name: str, value: Any) -> Any:
    """A Python number, or None for a filter. Integers wrap into signed 64 bits."""
    if value is None and name in FILTERS:
        return None
    kind, least, largest, words = _NUMBERS[name]
    if type(value) is not kind and is_number(value, Integral if kind is int else Real):
        value = kind(value)
    if type(value) is not kind or not least <= value <= largest:
        raise ValueError(f"sample: {name} must be {words} or a tensor, got {describe(value)}")
    return value - 2**64 if kind is int and value >= 2**63 else value


def for_kernel(logits: torch.Tensor, values: list[Any]) -> dict[str, Any]:
    """Checked settings by name. Tensors become [rows], and the numbers that turn a filter off become None."""
    size = logits.shape[-1]
    settings, rows = dict(zip(NAMES, values, strict=True)), logits.numel() // size
    for name, value in settings.items():
        if isinstance(value, torch.Tensor):
            if value.shape != (rows,):
                settings[name] = value.reshape(-1).expand(rows)
        elif value is not None and is_off(name, value, size):
            settings[name] = None
    return settings


def is_off(name: str, value: float, size: int) -> bool:
    """Whether this number makes a filter keep all `size` tokens."""
    if name == "top_k":
        return not 0 < value < size
    return value >= 1 if name == "top_p" else name == "min_p" and value <= 0
