"""How far a result may be from the truth."""

import numbers
from collections.abc import Callable
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import amend_family_tolerance, family_tolerances

__all__ = [
    "Tolerance",
    "ToleranceFn",
    "ToleranceOverride",
    "ToleranceOverrides",
    "finite_part",
    "get_family_tolerance",
    "list_family_tolerances",
    "set_family_tolerance",
]


def _finite_and_not_negative(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.Tensor):
        raise TypeError(f"{field.name} must be a number or a tensor, got {type(value).__name__}")
    values = torch.as_tensor(value, dtype=torch.float64)
    if not bool((values.isfinite() & (values >= 0)).all()):
        raise ValueError(f"{field.name} must be finite and not negative, or anything would pass; got {value}")


@attrs.frozen
class Tolerance:
    """An element fails if its error exceeds both `atol` and `rtol` times the expected magnitude.

    `atol` may be a tensor that holds a bound for each element. NaN and infinity always fail, unless
    `match_nonfinite` is set and the same one is expected.
    """

    atol: float | torch.Tensor = attrs.field(validator=_finite_and_not_negative)
    rtol: float = attrs.field(validator=_finite_and_not_negative)
    match_nonfinite: bool = attrs.field(default=False, kw_only=True)


ToleranceFn = Callable[..., Tolerance | tuple[Tolerance, ...]]
"""Called as `(dtype, inputs=..., **shape)`. An op with several outputs may give one tolerance for each."""
ToleranceOverride = Tolerance | ToleranceFn
ToleranceOverrides = dict[str, ToleranceOverride]


def set_family_tolerance(family: str, tolerance_fn: ToleranceFn) -> None:
    """Make this the tolerance of every op of the family, and of later ones that bring none."""
    if not callable(tolerance_fn):
        raise TypeError("tolerance_fn must be a function that returns a Tolerance")
    amend_family_tolerance(family, tolerance_fn)


def get_family_tolerance(family: str) -> ToleranceFn:
    known = family_tolerances()
    if family not in known:
        raise KeyError(f"No tolerance function registered for family {family!r}; known: {', '.join(sorted(known))}")
    return known[family]


def list_family_tolerances() -> list[str]:
    return sorted(family_tolerances())


def finite_part(bound: torch.Tensor) -> torch.Tensor:
    """Where the right answer is NaN or infinite, only that answer passes."""
    return bound.nan_to_num(nan=0.0, posinf=0.0)
