"""Hold kernels to their ops' definitions."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import attrs
import torch

from tokenspeed_kernel.numerics.check import as_tolerance_fn as _as_tolerance_fn
from tokenspeed_kernel.numerics.check import blank_result, check_kernel, definition_of, launch_cases
from tokenspeed_kernel.numerics.check import find_reference as _compatible_reference_for_signature
from tokenspeed_kernel.numerics.comparison import ComparisonResult, format_comparison
from tokenspeed_kernel.numerics.definition import Case, Params
from tokenspeed_kernel.numerics.harness.options import shape_list
from tokenspeed_kernel.numerics.harness.remote import Job, check_in_children
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.inputs import Device, default_device, get_input_generator, get_standard_shapes
from tokenspeed_kernel.numerics.tolerance import ToleranceOverride, get_family_tolerance
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, KernelRegistry, KernelSpec, load_builtin_kernels, misfits
from tokenspeed_kernel.selection.verification_record import (
    Verification,
    is_installed_kernel,
    replace_verifications,
    verification,
)
from tokenspeed_kernel.signature import FormatSignature

__all__ = ["verdict", "verify_kernel", "verify_kernels"]

Role = str | Iterable[str]


def _cases(
    spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo, shapes: Sequence[Params]
) -> list[Case]:
    cases = definition_of(spec).cases(spec, signature, platform, shapes)
    return cases if shapes else [*cases, *launch_cases(spec, signature, platform)]


@attrs.frozen
class _NthCase:
    """Many cases hold closures, so a child process makes them again."""

    platform: PlatformInfo
    shapes: Sequence[Params]
    number: int

    def __call__(self, spec: KernelSpec, signature: FormatSignature) -> Case:
        if (key := (spec.name, signature, repr(self.shapes))) not in _made:
            _made[key] = _cases(spec, signature, self.platform, self.shapes)
        return _made[key][self.number]


_made: dict[Hashable, list[Case]] = {}


def _plan(
    spec: KernelSpec,
    signature: FormatSignature,
    platform: PlatformInfo,
    shapes: Sequence[Params],
    variants: Collection[str],
) -> Sequence[Job | CheckResult]:
    """The cases to run, or one record that says why there are none."""
    definition = definition_of(spec)
    unwanted = set(definition.variants) - set(variants) if set(definition.variants) & set(variants) else set()
    if unwanted and unwanted.issuperset(definition.variants_of(spec)):
        return []
    reason = "; ".join(misfit.message for misfit in misfits(spec, platform=platform))
    if not reason:
        if cases := _cases(spec, signature, platform, shapes):
            return [
                Job(spec, signature, case, _NthCase(platform, shapes, number))
                for number, case in enumerate(cases)
                if case.params.get(definition.variant_trait) not in unwanted
            ]
        reason = f"No standard shapes registered for {definition.name}"
    return [blank_result(spec, signature, Case({}), reason)]


def verify_kernels(
    specs: Iterable[KernelSpec],
    *,
    signatures: Callable[[KernelSpec, FormatSignature], bool] | None = None,
    shapes: Sequence[Params] | None = None,
    variants: Collection[str] = (),
    device: Device = None,
    seed: int = 42,
    tolerance: ToleranceOverride | None = None,
    progress: Callable[[int, int, CheckResult], object] | None = None,
    processes: int = 1,
    finished: Callable[[KernelSpec, list[CheckResult]], object] | None = None,
) -> list[CheckResult]:
    """Check registered kernels on each of their signatures, or on those that `signatures` accepts.

    The cases are `shapes`, or else all of the definition's. An op that has some of `variants`, such as the weight
    format "mxfp4", is checked in those alone. `progress(done, total, result)` follows each check, and `finished(spec,
    results)` each kernel's last. Installed kernels are checked in child processes if there are to be several, or if
    they may hang. Those go by the installed definitions, so with `tolerance` there are none.
    """
    if processes < 1:
        raise ValueError(f"the number of processes must be at least 1; got {processes}")
    target = torch.device(default_device(device))
    platform, shapes = platform_for_device(target), shape_list(shapes)
    plan = [
        (spec, step)
        for spec in specs
        for signature in sorted(spec.format_signatures, key=str)
        if signatures is None or signatures(spec, signature)
        for step in _plan(spec, signature, platform, shapes, variants)
    ]

    def goes_to_a_child(spec: KernelSpec) -> bool:
        is_risky = MAY_HANG in spec.tags and target.type == "cuda"
        return (processes > 1 or is_risky) and tolerance is None and is_installed_kernel(spec)

    results: dict[int, CheckResult] = {}  # by the identity of the step
    left = collections.Counter(spec.name for spec, _ in plan)

    def note(spec: KernelSpec, step: Job | CheckResult, result: CheckResult) -> None:
        results[id(step)] = result
        left[spec.name] -= 1
        if progress:
            progress(len(results), len(plan), result)
        if finished and not left[spec.name]:
            finished(spec, [results[id(each)] for owner, each in plan if owner is spec])

    remote = []
    for spec, step in plan:
        if not isinstance(step, Job):
            note(spec, step, step)
        elif goes_to_a_child(spec):
            remote.append(step)
        else:
            note(spec, step, check_kernel(*step[:3], device=device, seed=seed, tolerance=tolerance))
    with contextlib.closing(check_in_children(remote, processes, target, seed)) as answers:
        for job, result in answers:
            note(job.spec, job, result)
    return [results[id(step)] for _, step in plan]


def verdict(results: Iterable[CheckResult]) -> list[str]:
    """Why a run is not a pass: its failures and errors, or that it checked nothing. Empty for a pass."""
    results = list(results)
    if all(result.status is Status.SKIPPED for result in results):
        reasons = list(dict.fromkeys(result.reason for result in results))[:3]
        return ["nothing was checked: " + ("; ".join(reasons) or "no kernel matched")]
    return [
        f"{result.kernel} {result.format} {result.case.label}: {result.status}: {result.reason}"
        for result in results
        if result.status in (Status.FAILED, Status.ERROR)
    ]


def signatures_with_dtype(spec: KernelSpec, dtype: torch.dtype, role: Role | None) -> list[FormatSignature]:
    """The kernel's signatures that store `dtype` in one of the roles, or in any role."""
    roles = role or {name for signature in spec.format_signatures for name, _ in signature.roles}
    return list(spec.format_signatures_for_storage_dtype(dtype, roles)) if roles else []


def _verification_signature_and_reference(
    registry: KernelRegistry, spec: KernelSpec, dtype: torch.dtype, dtype_role: Role | None
) -> tuple[FormatSignature | None, KernelSpec | None]:
    signatures = signatures_with_dtype(spec, dtype, dtype_role)
    for signature in signatures:
        if reference := _compatible_reference_for_signature(registry, spec, signature):
            return signature, reference
    return (signatures[0] if signatures else None), None


def _verifiable_signatures(
    spec: KernelSpec, dtype: torch.dtype, role: Role | None, platform: PlatformInfo
) -> list[FormatSignature]:
    signatures = signatures_with_dtype(spec, dtype, role)
    if not signatures:
        supported = "; ".join(sorted(map(str, spec.format_signatures)))
        where = f" for role {role!r}" if role else ""
        raise ValueError(f"Kernel {spec.name!r} does not support storage dtype {dtype}{where}; it has {supported}")
    if unmet := misfits(spec, platform=platform):
        reasons = "; ".join(misfit.message for misfit in unmet)
        raise ValueError(f"Kernel {spec.name!r} is not compatible with platform {platform.device_name}: {reasons}")
    if spec.solution == "reference" and definition_of(spec).evaluate:
        return signatures
    registry = KernelRegistry.get()
    judged = [entry for entry in signatures if _compatible_reference_for_signature(registry, spec, entry, platform)]
    if len(judged) < len(signatures):
        others = "; ".join(str(signature) for signature in signatures if signature not in judged)
        message = f"No compatible reference kernel found for {spec.name!r} on {others}"
        if not judged:
            raise ValueError(f"{message}; register one with solution='reference'")
        warnings.warn(f"{message}, which is left unverified", stacklevel=3)
    return judged


def verify_kernel(
    kernel_name: str,
    *,
    shapes: Sequence[Params] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    dtype_role: Role | None = None,
    tolerance: ToleranceOverride | None = None,
    verbose: bool = False,
    device: Device = None,
    seed: int = 42,
) -> list[ComparisonResult]:
    """One comparison for each signature with that dtype and each case that fits. What the kernel raises is raised.

    If no case fits, this warns and the list is empty: `verify_kernels` and `verdict` count that as a failure.
    """
    shapes = shape_list(shapes)
    load_builtin_kernels()
    registry = KernelRegistry.get()
    spec = registry.get_by_name(kernel_name)
    if spec is None:
        raise ValueError(f"Kernel {kernel_name!r} is not registered; `tskernel list` shows those that are")
    if registry.get_impl(kernel_name) is None:
        raise ValueError(f"The implementation of kernel {kernel_name!r} is missing from the registry")
    platform = platform_for_device(default_device(device))
    signatures = _verifiable_signatures(spec, dtype, dtype_role, platform)
    # Each of these raises a KeyError that names the part of the definition that is absent.
    definition = definition_of(spec)
    tolerance = _as_tolerance_fn(tolerance) or definition.tolerance or get_family_tolerance(spec.family)
    get_input_generator(spec.family, spec.mode, dtype, spec.traits, format_signature=signatures[0], device=device)
    if not shapes:
        get_standard_shapes(spec.family, spec.mode)

    comparisons = []
    for signature in signatures:
        for case in definition.cases(spec, signature, platform, shapes):
            result = check_kernel(spec, signature, case, device=device, seed=seed, tolerance=tolerance, dtype=dtype)
            if result.exception:
                raise result.exception
            label = f"{kernel_name} {result.format} {case.label}"
            if result.comparison:
                comparisons.append(result.comparison)
            if verbose and result.comparison:
                print(format_comparison(result.comparison, label))
            elif verbose:
                print(f"[SKIP] {label}: {result.reason}")
    if not comparisons:
        warnings.warn(f"Nothing was checked: no shape fits kernel {kernel_name!r}", stacklevel=2)
    return comparisons


def record_kernel(spec: KernelSpec, platform: PlatformInfo, results: Sequence[CheckResult]) -> list[Verification]:
    """Puts the `results` of all its cases into the user's record, and returns what was written.

    A signature has failed if the kernel was wrong, and passed if nothing went amiss. A full disk leaves it open.
    """
    if spec.solution == "reference" or not is_installed_kernel(spec):
        return []
    entries = []
    for signature in sorted(spec.format_signatures, key=str):
        own = [each for each in results if each.signature == signature and each.status is not Status.SKIPPED]
        if wrong := next((each for each in own if each.fault and each.fault.kind in ("wrong", "hung")), None):
            entries.append(verification(spec, platform, signature, "failed", reason=wrong.finding, cases=len(own)))
        elif own and all(each.status is Status.PASSED for each in own):
            entries.append(verification(spec, platform, signature, "passed", cases=len(own)))
    if [entry.outcome for entry in entries] == ["passed"] * len(spec.format_signatures):
        entries = [verification(spec, platform, None, "passed", cases=sum(entry.cases for entry in entries))]
    if not entries or not all(entries[0].versions.values()):
        return []
    replace_verifications(spec, platform, entries)
    return entries
