"""What the built-in definitions share: their defaults, and checks of the shapes and options that a user gives.

The checks are there so that a slip is not reported as a kernel's failure.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition, Params, dtype_name, register_definition
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.signature import DType, FormatSignature


def shape_list(shapes: Iterable[Params] | None) -> list[Params]:
    """A caller's `shapes`, which may be read more than once. None gives an empty list."""
    listed = list(shapes or ())
    if not all(isinstance(shape, Mapping) for shape in listed):
        raise TypeError(f"shapes must be a list of dicts, such as [{{'M': 1, 'N': 256, 'K': 512}}]; got {shapes!r}")
    return listed


def choice(key: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    """The value of a shape's option, which must be one of `allowed`."""
    if value not in allowed:
        raise ValueError(f"shape entry {key!r} must be one of {allowed}, got {value!r}")
    return value


def number_option(params: Params, key: str) -> float | None:
    value = params.get(key)
    if value is not None and (not isinstance(value, int | float) or not math.isfinite(value)):
        raise ValueError(f"shape entry {key!r} must be a finite number, got {value!r}")
    return value


def positive_option(params: Params, key: str) -> float | None:
    value = number_option(params, key)
    if value is not None and value <= 0:
        raise ValueError(f"shape entry {key!r} must be positive, got {value}")
    return value


def integer_option(params: Params, key: str, *, least: int) -> int:
    """An integer of at least `least`, which is also the default."""
    value = params.get(key, least)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"shape entry {key!r} must be an integer of at least {least}, got {value!r}")
    return value


def flag_option(params: Params, key: str) -> bool:
    value = params.get(key) or False
    if value not in (True, False):
        raise ValueError(f"shape entry {key!r} must be true or false, in lower case on a command line; got {value!r}")
    return bool(value)


def pdl_features(params: Params) -> frozenset[str]:
    """The `features` of an op whose only hint is `enable_pdl`."""
    return frozenset({"pdl"} if params.get("enable_pdl") else ())


def with_features(cases: Callable[..., Iterable[Case]]) -> Callable[..., list[Case]]:
    """A definition's `hazards`: the cases whose options the kernel declares."""
    return lambda spec, *rest: [case for case in cases(spec, *rest) if pdl_features(case.params) <= spec.features]


def without_hints(inputs: Inputs, *others: str) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in ("enable_pdl", *others)}


def copied_keys(call: Params, *names: str) -> dict[str, Any]:
    """For `keys_for`: those of these options that a call has. A shape class holds a dtype as text."""
    keys = {name: call[name] for name in names if name in call}
    return {name: dtype_name(DType(x).resolve()) if str(x).startswith("torch.") else x for name, x in keys.items()}


def define(name: str, signature: Callable[[torch.dtype], FormatSignature] | None = None, **fields: Any) -> None:
    """Register the definition of `family.mode`. `signature` gives it a format for each float dtype."""
    family, mode = name.split(".")
    usual: dict[str, Any] = {"headline": ("bf16",), "features": pdl_features, "for_reference": without_hints}
    if signature is not None:
        usual["formats"] = lambda platform: {dtype_name(dtype): signature(dtype) for dtype in FLOAT_DTYPES}
    register_definition(OpDefinition(family=family, mode=mode, **usual | fields))
