"""NoKernelFoundError and its messages: what was asked, what the nearest kernels need, and where to read the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, spec_matches_traits
from tokenspeed_kernel.selection.explanation import SEE_EXPLAIN, Rejection, format_traits
from tokenspeed_kernel.selection.files import printable
from tokenspeed_kernel.selection.policy import SelectionObjective
from tokenspeed_kernel.selection.request import Override, Request
from tokenspeed_kernel.selection.tuning_store import current_store
from tokenspeed_kernel.signature import did_you_mean, nearest_signature

_MOST_SHOWN = 3


class NoKernelFoundError(RuntimeError):
    """No registered kernel fits a request, or an override names none that does."""


def nothing_fits(
    registry: KernelRegistry, request: Request, platform: PlatformInfo, rejected: Sequence[Rejection]
) -> str:
    asked_for = [each for each in rejected if request.solution in (None, each.spec.solution)]
    nearest = _nearest(asked_for, request, platform)
    first = f"No kernel found for {request.op} ({request.format_signature})"
    if request.solution:
        first += f" with solution {request.solution!r}"
    if request.features:
        first += f" with features {', '.join(sorted(request.features))}"
    if any(_kinds(each) == {"traits"} for each in rejected) and (traits := _refused_traits(nearest, request)):
        first += f" with traits {format_traits(traits)}"
    lines = [f"{first} on {platform.device_name}."]
    if not rejected:
        return "\n".join([*lines, _no_kernels(registry, request)])
    if request.solution and not asked_for:
        solutions = sorted({each.spec.solution for each in rejected})
        lines.append(f"Its solutions are {', '.join(solutions)}.{did_you_mean(request.solution, solutions)}")
    lines += _reason_lines(nearest)
    if elsewhere := [each.spec for each in rejected if _kinds(each) == {"solution"}]:
        lines.append(f"Without the solution, these fit: {_names(elsewhere)}.")
    return "\n".join([*lines, _see_explain(request)])


def all_wrong(request: Request, platform: PlatformInfo, wrong: Mapping[str, str]) -> str:
    fix = "Make the plan again, and prepare the weights for it" if request.kernel else "Allow or install another kernel"
    return "\n".join(
        [
            f"No kernel found for {request.op} ({request.format_signature}) on "
            f"{platform.device_name} that was not wrong when tuned.",
            *(f"  - {name}: {printable(reason)}" for name, reason in list(wrong.items())[:_MOST_SHOWN]),
            f"{fix}. The verdict is in {current_store().origin}, and stands until the kernel's code changes.",
            _see_explain(request),
        ]
    )


def override_unknown(
    registry: KernelRegistry, request: Request, override: Override, fitting: Sequence[KernelSpec]
) -> str:
    specs = registry.list_kernels(request.family, request.mode)
    solutions = sorted({spec.solution for spec in specs if spec.solution})
    lines = [f"Override {override.target!r} not found for {request.op} (from {override.source})."]
    if elsewhere := registry.get_by_name(override.target):
        lines.append(f"It is a kernel of another operator, {elsewhere.family}.{elsewhere.mode}.")
    elif override.target.lower() in [objective.value for objective in SelectionObjective]:
        lines.append(f"It is an objective: use kernel_objective(), or 'objective: {override.target}' in the file.")
    if not specs:
        return "\n".join([*lines, _no_kernels(registry, request)])
    lines[-1] += did_you_mean(override.target, [spec.name for spec in specs] + solutions)
    kernel = f"a kernel that fits ({_names(fitting)})" if fitting else "a kernel"
    return "\n".join([*lines, f"Use {kernel} or a solution ({', '.join(solutions)}).", _see_explain(request)])


def override_misfits(
    request: Request,
    platform: PlatformInfo,
    override: Override,
    rejected: Sequence[Rejection],
    fitting: Sequence[KernelSpec],
) -> str:
    fix = f"Remove the override, or name a kernel that fits: {_names(fitting)}."
    return "\n".join(
        [
            f"Override {override.target!r} (from {override.source}) does not fit "
            f"{request.op} ({request.format_signature}) on {platform.device_name}.",
            *_reason_lines(_nearest(rejected, request, platform)),
            fix if fitting else "No other kernel fits either.",
            _see_explain(request),
        ]
    )


def _no_kernels(registry: KernelRegistry, request: Request) -> str:
    operators = [".".join(operator) for operator in registry.list_operators()]
    hint = did_you_mean(request.op, operators)
    if not registry.builtins_loaded:
        hint += " The built-in kernels are not loaded: call load_builtin_kernels() first."
    return f"This operator has no registered kernel.{hint}"


def _kinds(rejection: Rejection) -> set[str]:
    return {misfit.kind for misfit in rejection.misfits}


def _nearest(rejected: Sequence[Rejection], request: Request, platform: PlatformInfo) -> list[Rejection]:
    """Those that could serve this platform and are closest in format, the one with the fewest misfits first."""

    def format_distance(rejection: Rejection) -> float:
        nearest = nearest_signature(request.format_signature, rejection.spec.format_signatures)
        return nearest.distance if nearest else math.inf

    runs_here = [each for each in rejected if "platform" not in _kinds(each)]
    ours = [each for each in rejected if platform.vendor in (each.spec.capability.vendors or [platform.vendor])]
    # One that lacks only a library or a later chip of this vendor is worth knowing of.
    needs_platform = [each for each in ours if _kinds(each) == {"platform"}]
    pool = runs_here or ours or rejected
    distances = [format_distance(each) for each in pool]
    closest = [each for each, distance in zip(pool, distances, strict=True) if distance == min(distances)]
    nearest = {each.name: each for each in (*needs_platform, *closest)}.values()
    return sorted(nearest, key=lambda each: ("signature" in _kinds(each), len(each.misfits), -each.spec.priority))


def _refused_traits(nearest: Sequence[Rejection], request: Request) -> dict[str, object]:
    return {
        name: value
        for name, value in (request.traits or {}).items()
        if not all(spec_matches_traits(each.spec, {name: value}) for each in nearest)
    }


def _reason_lines(nearest: Sequence[Rejection]) -> list[str]:
    """Kernels that need the same share a line."""
    by_reason: dict[str, list[KernelSpec]] = {}
    for each in nearest:
        # The differences say what is needed, without the whole of the nearest signature after them.
        reason = "; ".join(misfit.message.partition(" (nearest: ")[0] for misfit in each.misfits)
        by_reason.setdefault(reason, []).append(each.spec)
    lines = [f"  - {_names(specs)}: {printable(reason)}" for reason, specs in by_reason.items()]
    return ["The nearest kernels:", *lines[:_MOST_SHOWN]] if lines else []


def _names(specs: Sequence[KernelSpec]) -> str:
    names = [spec.name for spec in sorted(specs, key=lambda spec: -spec.priority)]
    more = len(names) - _MOST_SHOWN
    return ", ".join(names) if more <= 1 else f"{', '.join(names[:_MOST_SHOWN])} and {more} more"


def _see_explain(request: Request) -> str:
    return f"{SEE_EXPLAIN} `tskernel explain {request.op} --verbose`, or call explain_selection()."
