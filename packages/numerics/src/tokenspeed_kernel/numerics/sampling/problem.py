"""The sizes and options of a sampling case, and its cost."""

from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Cost, Params, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.check import main_dtype
from tokenspeed_kernel.numerics.harness.options import choice, flag_option
from tokenspeed_kernel.ops.sampling import settings
from tokenspeed_kernel.signature import FormatSignature

LOGITS = (
    "normal",
    "peaked",
    "ties",
    "equal",
    "zeros",
    "ascending",
    "descending",
    "bunched",
    "spread",
    "ends",
    "negative",
    "close",
    "extreme",
    "masked",
    "nonfinite",
)
_COMMON = ("logits", "int32", "enable_pdl")
_DRAW = (*settings.NAMES, "settings_dtype", "aim")


@attrs.frozen
class Problem:
    rows: int
    size: int
    logits: str
    """One of `LOGITS`."""
    int32: bool
    """For `out` and the integer tensors."""
    enable_pdl: bool
    settings: dict[str, Any]
    """Each is None, a number, or a list that repeats down the rows. Without a seed, each row gets a random one."""
    settings_dtype: torch.dtype
    aim: bool
    """Choose the offsets so that the tokens on either side of the filters' edge get lucky."""


def sampling_problem(mode: str, params: Params) -> Problem:
    rows, size = sizes(params, "M", "V", options=_COMMON + _DRAW if mode == "sample" else _COMMON)
    given = {name: _setting(name, params[name]) for name in settings.NAMES if name in params}
    return Problem(
        rows,
        size,
        choice("logits", params.get("logits", "normal"), LOGITS),
        flag_option(params, "int32"),
        flag_option(params, "enable_pdl"),
        {"temperature": 1.0, "offset": 0} | dict.fromkeys(settings.FILTERS) | given,
        dtype_option(params.get("settings_dtype", "fp32")),
        flag_option(params, "aim"),
    )


def _setting(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return settings.checked_number(name, value)
    kind = int if name in settings.INTEGERS else int | float
    if not value or not all(isinstance(entry, kind) for entry in value):
        raise ValueError(f"shape entry {name!r} must list a value for one row or more, got {value!r}")
    return value


def traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    sampling_problem(mode, params)
    return {}


def cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """One reading of the logits, with a comparison for each."""
    problem = sampling_problem(mode, params)
    count, ids = problem.rows * problem.size, problem.rows * (4 if problem.int32 else 8)
    return Cost(count, {"logits": count * main_dtype(signature).itemsize, "out": ids})
