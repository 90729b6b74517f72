"""Compare a result with the truth, element by element."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

__all__ = ["ComparisonResult", "compare_outputs", "format_comparison"]

_WORST = 10
_LARGEST = torch.finfo(torch.float64).max

Outputs = torch.Tensor | Sequence[torch.Tensor]


def _finite_and_not_negative(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.Tensor):
        raise TypeError(f"{field.name} must be a number or a tensor, got {type(value).__name__}")
    # A number stays one: modules make tolerances as they load, under whichever default device.
    bound = value if isinstance(value, torch.Tensor) else float(value)
    is_valid = (bound >= 0) & (bound < math.inf)
    if not (is_valid.all() if isinstance(is_valid, torch.Tensor) else is_valid):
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


@attrs.frozen
class ComparisonResult:
    """The differences cover the elements that are finite on both sides, so they are finite themselves."""

    passed: bool
    max_abs_diff: float
    max_rel_diff: float
    mean_abs_diff: float
    num_mismatches: int
    total_elements: int
    mismatch_fraction: float
    worst_indices: list[tuple[int, ...]] = attrs.field(factory=list)
    """Furthest over their tolerance first. With several outputs, each index starts with the output's position."""
    worst_values: list[tuple[Any, Any]] = attrs.field(factory=list)
    error_share: float = 0.0
    """The largest error over its tolerance. At most 1 passes; a NaN or a broken exact match gives infinity."""
    fault: str = ""
    """What was wrong apart from the values, such as an overwritten input."""


def _widen(values: torch.Tensor) -> torch.Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return values.to(torch.float64 if values.is_floating_point() else torch.int64)


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if actual.dtype == expected.dtype == torch.int64:
        # float64 cannot tell large integers apart, and int64 overflows on distant ones.
        rough = (actual.double() - expected.double()).abs()
        return torch.where(rough < 2.0**62, (actual - expected).abs().double(), rough)
    return (actual - expected).abs().clamp_max(_LARGEST)


def _compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> ComparisonResult:
    if actual.shape != expected.shape:
        raise ValueError(f"Shape mismatch: got {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    shape, total = actual.shape, actual.numel()
    if total == 0:
        return ComparisonResult(True, 0.0, 0.0, 0.0, 0, 0, 0.0)
    actual, expected = _widen(actual.detach()), _widen(expected.detach().to(actual.device))

    finite = actual.isfinite() & expected.isfinite()
    broken = ~finite
    if tolerance.match_nonfinite:
        broken &= ~((actual == expected) | (actual.isnan() & expected.isnan()))
    error = torch.where(finite, _distance(actual, expected), 0.0)
    size = torch.where(finite, expected.abs().double(), 0.0)
    atol = torch.as_tensor(tolerance.atol, dtype=torch.float64, device=actual.device).expand(shape)
    bound = torch.maximum(atol, tolerance.rtol * size)
    mismatched = broken | (error > bound)
    mismatches = int(mismatched.sum())

    # Where the tolerance is zero, every mismatch is infinitely far over it; the floor ranks those by their size.
    rank = (error / bound.clamp_min(1e-200)).masked_fill(broken, math.inf).flatten()
    worst = rank.topk(min(_WORST, mismatches or int((error > 0).sum()))).indices
    share = torch.where(error > 0, error / bound, 0.0).masked_fill(broken, math.inf)
    return ComparisonResult(
        passed=mismatches == 0,
        max_abs_diff=float(error.max()),
        max_rel_diff=float(torch.where(size > 0, error / size, 0.0).max().clamp_max(_LARGEST)),
        mean_abs_diff=float((error / finite.sum().clamp_min(1)).sum()),
        num_mismatches=mismatches,
        total_elements=total,
        mismatch_fraction=mismatches / total,
        worst_indices=[_unravel(index, shape) for index in worst.tolist()],
        worst_values=list(zip(actual.flatten()[worst].tolist(), expected.flatten()[worst].tolist(), strict=True)),
        error_share=float(share.max()),
    )


def _unravel(index: int, shape: torch.Size) -> tuple[int, ...]:
    # torch.unravel_index imports sympy, which takes longer than most checks.
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _merge(parts: list[ComparisonResult]) -> ComparisonResult:
    total, mismatches = sum(part.total_elements for part in parts), sum(part.num_mismatches for part in parts)
    worst = [
        ((position, *index), values)
        for position, part in sorted(enumerate(parts), key=lambda entry: -entry[1].error_share)
        for index, values in zip(part.worst_indices, part.worst_values, strict=True)
        if part.num_mismatches or not mismatches
    ][:_WORST]
    return ComparisonResult(
        passed=mismatches == 0,
        max_abs_diff=max((part.max_abs_diff for part in parts), default=0.0),
        max_rel_diff=max((part.max_rel_diff for part in parts), default=0.0),
        mean_abs_diff=sum(part.mean_abs_diff * (part.total_elements / max(total, 1)) for part in parts),
        num_mismatches=mismatches,
        total_elements=total,
        mismatch_fraction=mismatches / max(total, 1),
        worst_indices=[index for index, _ in worst],
        worst_values=[values for _, values in worst],
        error_share=max((part.error_share for part in parts), default=0.0),
    )


def compare_outputs(
    actual: Outputs, expected: Outputs, *, tolerance: Tolerance | Sequence[Tolerance]
) -> ComparisonResult:
    """Compare tensors of any dtype, or tuples of them with one tolerance for all or for each.

    Floats are compared in float64, and integers exactly.
    """
    got, wanted = ([side] if isinstance(side, torch.Tensor) else side for side in (actual, expected))
    for side in (got, wanted):
        if not isinstance(side, tuple | list) or not all(isinstance(output, torch.Tensor) for output in side):
            raise TypeError("compare_outputs expects tensor outputs: a tensor, or a tuple of tensors")
    if len(got) != len(wanted):
        raise ValueError(f"Shape mismatch: got {len(got)} outputs, expected {len(wanted)}")
    tolerances = list(tolerance) if isinstance(tolerance, tuple | list) else [tolerance] * len(got)
    checked = [entry for entry in tolerances if isinstance(entry, Tolerance)]
    if not len(checked) == len(tolerances) == len(got):
        raise TypeError(f"tolerance must be a Tolerance, or one for each of the {len(got)} outputs")
    parts = [_compare(*entry) for entry in zip(got, wanted, checked, strict=True)]
    return parts[0] if len(parts) == 1 else _merge(parts)


def format_comparison(result: ComparisonResult, kernel_name: str = "") -> str:
    heading = " ".join(filter(None, ["[PASS]" if result.passed else "[FAIL]", kernel_name]))
    lines = [
        f"{heading} max_abs_diff={result.max_abs_diff:.3g} max_rel_diff={result.max_rel_diff:.3g} "
        f"mean_abs_diff={result.mean_abs_diff:.3g} mismatches={result.num_mismatches}/{result.total_elements} "
        f"error/bound={result.error_share:.3g}"
    ]
    if result.fault:
        lines.append(f"  {result.fault}")
    if result.num_mismatches and result.worst_indices:
        lines.append("  Worst mismatches:")
        for index, (got, wanted) in list(zip(result.worst_indices, result.worst_values, strict=False))[:5]:
            lines.append(f"    {index}: actual={got} expected={wanted}")
    return "\n".join(lines)
