"""How far a result may be from the truth."""

import torch

from tokenspeed_kernel.numerics.comparison import Tolerance, ToleranceFn
from tokenspeed_kernel.numerics.definition import family_tolerances, set_family_tolerance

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


ToleranceOverride = Tolerance | ToleranceFn
ToleranceOverrides = dict[str, ToleranceOverride]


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
