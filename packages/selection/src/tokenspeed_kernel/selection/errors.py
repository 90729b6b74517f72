"""NoKernelFoundError and its messages. The first line states the failure; the details follow on later lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection.explanation import Rejection, format_traits
from tokenspeed_kernel.selection.files import printable
from tokenspeed_kernel.selection.policy import SelectionObjective
from tokenspeed_kernel.selection.request import Override, Request
from tokenspeed_kernel.selection.tuning_store import current_store
from tokenspeed_kernel.signature import did_you_mean


class NoKernelFoundError(RuntimeError):
    """No registered kernel fits a request, or an override names none that does."""


def nothing_fits(
    registry: KernelRegistry, request: Request, platform: PlatformInfo, rejected: Sequence[Rejection]
) -> str:
    first = f"No kernel found for {request.family}.{request.mode} ({request.format_signature})"
    if request.solution:
        first += f" with solution {request.solution!r}"
    if request.features:
        first += f" with features {', '.join(sorted(request.features))}"
    if request.traits and any(all(misfit.kind == "traits" for misfit in each.misfits) for each in rejected):
        first += f" with traits {format_traits(request.traits)}"
    lines = [f"{first} on {platform.device_name}."]
    solutions = sorted({rejection.spec.solution for rejection in rejected})
    if not rejected:
        lines.append(_no_kernels(registry, request))
    elif request.solution and request.solution not in solutions:
        lines.append(f"Its solutions are {', '.join(solutions)}.{did_you_mean(request.solution, solutions)}")
    return "\n".join(lines + _rejection_lines(rejected))


def all_wrong(request: Request, platform: PlatformInfo, wrong: Mapping[str, str]) -> str:
    fix = "Make the plan again, and prepare the weights for it" if request.kernel else "Allow or install another kernel"
    return "\n".join(
        [
            f"No kernel found for {request.family}.{request.mode} ({request.format_signature}) on "
            f"{platform.device_name} that was not wrong when tuned.",
            *(f"  - {name}: {printable(reason)}" for name, reason in wrong.items()),
            f"{fix}. The verdict is in {current_store().origin}, and stands until the kernel's code changes.",
        ]
    )


def override_unknown(
    registry: KernelRegistry, request: Request, override: Override, specs: Sequence[KernelSpec]
) -> str:
    lines = [f"Override {override.target!r} not found for {request.family}.{request.mode} (from {override.source})."]
    if elsewhere := registry.get_by_name(override.target):
        lines.append(f"It is a kernel of another operator, {elsewhere.family}.{elsewhere.mode}.")
    elif override.target.lower() in [objective.value for objective in SelectionObjective]:
        lines.append(f"It is an objective: use kernel_objective(), or 'objective: {override.target}' in the file.")
    if specs:
        names, solutions = [spec.name for spec in specs], sorted({spec.solution for spec in specs if spec.solution})
        lines.append(f"Use a kernel ({', '.join(names)}) or a solution ({', '.join(solutions)}).")
        lines[-1] += did_you_mean(override.target, names + solutions)
    else:
        lines.append(_no_kernels(registry, request))
    return "\n".join(lines)


def override_misfits(
    request: Request,
    platform: PlatformInfo,
    override: Override,
    rejected: Sequence[Rejection],
    fitting: Sequence[KernelSpec],
) -> str:
    fix = f"Remove the override, or name a kernel that fits: {', '.join(spec.name for spec in fitting)}."
    return "\n".join(
        [
            f"Override {override.target!r} (from {override.source}) does not fit "
            f"{request.family}.{request.mode} ({request.format_signature}) on {platform.device_name}.",
            *_rejection_lines(rejected),
            fix if fitting else "No other kernel fits either.",
        ]
    )


def _no_kernels(registry: KernelRegistry, request: Request) -> str:
    operators = [".".join(operator) for operator in registry.list_operators()]
    hint = did_you_mean(f"{request.family}.{request.mode}", operators)
    if not registry.builtins_loaded:
        hint += " The built-in kernels are not loaded: call load_builtin_kernels() first."
    return f"This operator has no registered kernel.{hint}"


def _rejection_lines(rejected: Sequence[Rejection]) -> list[str]:
    nearest_first = sorted(rejected, key=lambda rejection: len(rejection.misfits))
    return ["Rejected:", *(f"  - {rejection}" for rejection in nearest_first)] if rejected else []
