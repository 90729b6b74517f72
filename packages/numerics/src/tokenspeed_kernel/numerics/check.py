"""Check one kernel on one signature and one case: run it and its reference, and compare all that they did."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from subprocess import SubprocessError
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.comparison import ComparisonResult, compare_outputs
from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition
from tokenspeed_kernel.numerics.harness.calling import (
    Config,
    cloned,
    copy_inputs,
    definition_of,
    generate_inputs,
    launcher,
    main_dtype,
    make_inputs,
)
from tokenspeed_kernel.numerics.harness.classes import call_of
from tokenspeed_kernel.numerics.harness.memory import PoisonedAllocations, Snapshot
from tokenspeed_kernel.numerics.harness.results import CheckResult, Fault, Status
from tokenspeed_kernel.numerics.inputs import Device, default_device
from tokenspeed_kernel.numerics.runners import KernelFault, SkipCase, outputs_of, tensors
from tokenspeed_kernel.numerics.tolerance import Tolerance, ToleranceFn, ToleranceOverride
from tokenspeed_kernel.ops.core.build_errors import describe_build_error, is_build_error
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import (
    KernelRegistry,
    KernelSpec,
    misfits,
    ref_compatible_with_spec,
    spec_matches_shape_traits,
)
from tokenspeed_kernel.selection import shipped_launches
from tokenspeed_kernel.signature import FormatSignature

__all__ = [
    "CheckResult",
    "Status",
    "case_misfits",
    "check_kernel",
    "check_launches",
    "definition_of",
    "main_dtype",
    "make_inputs",
]


def as_tolerance_fn(override: ToleranceOverride | None) -> ToleranceFn | None:
    if isinstance(override, Tolerance):
        return lambda *_, **__: override
    if override is None or callable(override):
        return override
    raise TypeError(f"tolerance override must be a Tolerance or a function giving one, got {type(override).__name__}")


def find_reference(
    registry: KernelRegistry, spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo | None = None
) -> KernelSpec | None:
    """A registered reference, other than the kernel itself. One with the kernel's own layout comes first."""
    bridged = definition_of(spec).layout_traits

    def compatible(reference: KernelSpec) -> bool:
        traits = {name: values for name, values in reference.traits.items() if name not in bridged}
        return reference.name != spec.name and ref_compatible_with_spec(attrs.evolve(reference, traits=traits), spec)

    references = registry.get_for_operator(
        spec.family, spec.mode, platform=platform, format_signature=signature, solution="reference"
    )
    return min(
        filter(compatible, references),
        key=lambda reference: any(reference.traits.get(name) != spec.traits.get(name) for name in bridged),
        default=None,
    )


def case_misfits(
    spec: KernelSpec, signature: FormatSignature, case: Case, platform: PlatformInfo | None = None
) -> list[str]:
    """Why the op would never hand this call to this kernel. Empty if it might."""
    definition = definition_of(spec)
    traits, features = definition.traits(signature, case.params), definition.features(case.params)
    found = misfits(spec, platform=platform, format_signature=signature, features=features, traits=traits)
    if not found and not spec_matches_shape_traits(spec, case.params):
        return ["the shape does not have the alignment that the kernel declares"]
    return [misfit.message for misfit in found]


def is_main(spec: KernelSpec, signature: FormatSignature) -> bool:
    """The dtype changes only loads and the last rounding, so one signature meets most cases: bf16 if possible."""
    dtypes = {main_dtype(other) for other in spec.format_signatures}
    return main_dtype(signature) == torch.bfloat16 or torch.bfloat16 not in dtypes


def _bound(tolerance_fn: ToleranceFn, dtype: torch.dtype, case: Case, inputs: Inputs) -> Any:
    # An option called `dtype` would collide with the first argument. The function finds it in `inputs`.
    keywords = {key: value for key, value in case.shape.items() if key != "dtype"} | {"inputs": inputs}
    bound = tolerance_fn(dtype, **keywords)
    if not case.match_nonfinite:
        return bound
    if isinstance(bound, Tolerance):
        return attrs.evolve(bound, match_nonfinite=True)
    return tuple(attrs.evolve(entry, match_nonfinite=True) for entry in bound)


def _describe(comparison: ComparisonResult) -> str:
    if comparison.fault or comparison.passed:
        return comparison.fault
    actual, expected = comparison.worst_values[0]
    return (
        f"{comparison.num_mismatches} of {comparison.total_elements} values are outside their bound; "
        f"at {comparison.worst_indices[0]} it gave {actual:.9g} for {expected:.9g}"
    )


def check_kernel(
    spec: KernelSpec,
    signature: FormatSignature,
    case: Case,
    *,
    device: Device = None,
    seed: int = 42,
    tolerance: ToleranceOverride | None = None,
    dtype: torch.dtype | None = None,
) -> CheckResult:
    """Run a registered kernel on a case and judge it. Whatever the kernel does, this returns a record.

    The truth comes from the registered reference. A reference is itself judged by the definition's float64 evaluation.
    """
    configs = [case.config]
    return check_launches(spec, signature, case, configs, device=device, seed=seed, tolerance=tolerance, dtype=dtype)[0]


def blank_result(spec: KernelSpec, signature: FormatSignature, case: Case, reason: str = "") -> CheckResult:
    """That of a check which has not been made."""
    op = definition_of(spec)
    name = op.format_name(signature)
    return CheckResult(
        kernel=spec.name, op=op.name, signature=signature, format=name, case=case, status=Status.SKIPPED, reason=reason
    )


def device_works(device: torch.device) -> bool:
    """After an illegal access, every later CUDA call of the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def check_launches(
    spec: KernelSpec,
    signature: FormatSignature,
    case: Case,
    configs: Sequence[Config],
    *,
    device: Device = None,
    seed: int = 42,
    tolerance: ToleranceOverride | None = None,
    dtype: torch.dtype | None = None,
) -> list[CheckResult]:
    """`check_kernel` with each of these launch configurations."""
    definition = definition_of(spec)
    tolerance_fn = as_tolerance_fn(tolerance) or definition.tolerance
    target = torch.device(default_device(device))
    platform = platform_for_device(target)
    blank = blank_result(spec, signature, case)
    try:
        if reasons := case_misfits(spec, signature, case, platform):
            raise SkipCase("; ".join(reasons))
        if definition.generator is None:
            raise SkipCase(f"No input generator registered for {definition.name}")
        if tolerance_fn is None:
            raise SkipCase(f"No tolerance function registered for {definition.name}")
        reference = _judging_reference(spec, signature, platform)
    except Exception as error:
        return [_unfinished(blank, error, None)] * len(configs)

    blank = attrs.evolve(blank, judge=reference.name if reference else "float64")
    generate = functools.partial(generate_inputs, spec, signature, case, target, seed, dtype)
    bound = functools.partial(_bound, tolerance_fn, dtype or main_dtype(signature), case)
    judge = Judge(spec, reference, case, generate, bound, target)
    results = [_result(blank, judge, config) for config in configs]
    del judge
    # The cases with huge offsets leave gigabytes in the allocator's cache, which other processes may need.
    if target.type == "cuda" and (case.layouts or case.run):
        with contextlib.suppress(RuntimeError):  # A kernel that broke the device has been reported above.
            torch.cuda.empty_cache()
    return results


def _judging_reference(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> KernelSpec | None:
    """None stands for the definition's float64 evaluation."""
    definition = definition_of(spec)
    if spec.solution == "reference" and definition.evaluate is not None:
        return None
    reference = find_reference(KernelRegistry.get(), spec, signature, platform)
    if reference is None and spec.solution == "reference":
        raise SkipCase("it is the reference, and there is nothing independent to check it against")
    if reference is None:
        raise SkipCase(f"No compatible reference kernel found for {definition.name} on {signature}")
    return reference


def _result(blank: CheckResult, judge: Judge, config: Config) -> CheckResult:
    try:
        with torch.cuda.device(judge.device) if judge.device.type == "cuda" else contextlib.nullcontext():
            comparison = judge.compare(config)
    except KernelFault as fault:
        comparison = ComparisonResult(False, 0.0, 0.0, 0.0, 0, 0, 0.0, fault=str(fault))
    except SystemExit as error:
        return _unfinished(blank, RuntimeError(f"sys.exit({error.code!r}) was called"), judge)
    except Exception as error:
        return _unfinished(blank, error, judge)
    reason = _describe(comparison)
    if comparison.passed:
        return attrs.evolve(blank, status=Status.PASSED, reason=reason, comparison=comparison)
    return attrs.evolve(blank, status=Status.FAILED, reason=reason, comparison=comparison, fault=Fault("wrong", reason))


def _unfinished(blank: CheckResult, error: Exception, judge: Judge | None) -> CheckResult:
    if isinstance(error, SkipCase):
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else None
        return attrs.evolve(blank, reason=str(error), judge=None, exception=cause)
    # The frames hold the case's tensors, which may be gigabytes.
    traceback.clear_frames(error.__traceback__)
    reason, ran = f"{type(error).__name__}: {error}", judge is not None and judge.kernels_turn
    result = attrs.evolve(blank, status=Status.ERROR, reason=reason, exception=error, ran=ran)
    if judge is None or not ran or result.lacked_memory:
        return result
    if is_build_error(error):
        return attrs.evolve(result, fault=Fault("unbuildable", describe_build_error(error)))
    may_pass = isinstance(error, OSError | RuntimeError | SubprocessError) and device_works(judge.device)
    return attrs.evolve(
        result, fault=Fault("raised" if may_pass else "wrong", f"it raised {describe_build_error(error)}")
    )


def _run(impl: Callable[..., Any], case: Case, inputs: Inputs, device: torch.device) -> Any:
    def kernel(**arguments: Any) -> Any:
        with PoisonedAllocations():
            return impl(**arguments)

    result = case.run(kernel, inputs) if case.run else kernel(**inputs)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result


def _truth(
    definition: OpDefinition, spec: KernelSpec, reference: KernelSpec | None, inputs: Inputs
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """The right outputs, and the right contents of the arguments that the op updates in place."""
    arguments = cloned(definition.for_reference(definition.adapt(inputs, spec, reference)))
    arguments = definition.prepare(arguments, reference or spec)
    given = tensors(arguments)
    before = {name: Snapshot(tensor) for name, tensor in given.items()}
    if reference is None:
        assert definition.evaluate is not None
        result = definition.evaluate(arguments)
    else:
        result = launcher(reference)(**arguments)
    updated = {name: given[name] for name in before if name in definition.writes or before[name].changed()}
    try:
        return outputs_of(definition.canonical(result, arguments)), updated
    except TypeError as error:
        raise SkipCase(str(error)) from error


def _fault(
    inputs: Inputs,
    before: dict[str, Snapshot],
    writable: frozenset[str],
    outputs: list[torch.Tensor],
    dtypes: tuple[torch.dtype, ...],
) -> str:
    """What a call did wrong, apart from its values."""
    for name, snapshot in before.items():
        if name not in writable and snapshot.changed():
            return f"overwrote its input {name}"
        if snapshot.changed_around():
            return f"wrote outside the bounds of {name}"
    if tuple(output.dtype for output in outputs) != dtypes:
        got, wanted = (", ".join(map(str, side)) for side in ([output.dtype for output in outputs], dtypes))
        return f"returned {got} instead of {wanted}"
    if "out" in before and outputs and not outputs[0].is_set_to(inputs["out"]):
        return "did not return the `out` tensor that it was given"
    return ""


@attrs.define
class Judge:
    """One case of one kernel. Its inputs, truth and bound are worked out once, however many launches are judged."""

    spec: KernelSpec
    reference: KernelSpec | None
    case: Case
    generate: Callable[[], Inputs]
    bound: Callable[[Inputs], Any]
    device: torch.device
    kernels_turn: bool = False
    """Whether an exception that is raised now is the kernel's doing."""
    _original: Inputs | None = None
    _answer: tuple[list[torch.Tensor], dict[str, torch.Tensor], Any] | None = None

    def compare(self, config: Config) -> ComparisonResult:
        spec, definition, self.kernels_turn = self.spec, definition_of(self.spec), False
        if self._original is None or self.case.layouts:
            inputs = self.generate()
            self._original = cloned(inputs)
        else:
            inputs = copy_inputs(spec, self._original)
        original, self.kernels_turn = self._original, True
        inputs = definition.prepare(inputs, spec)
        given = tensors(inputs)
        before = {name: Snapshot(tensor) for name, tensor in given.items()}
        # The kernel goes first, so that no freed memory holds the right answer yet.
        result = _run(launcher(spec, config), self.case, inputs, self.device)
        if self._answer is None:
            self.kernels_turn = False
            truth = _truth(definition, spec, self.reference, original)
            self._answer, self.kernels_turn = (*truth, self.bound(definition.adapt(original, spec, None))), True
        expected, updated, tolerance = self._answer
        outputs = outputs_of(definition.canonical(result, original))

        got, wanted = ([tuple(output.shape) for output in side] for side in (outputs, expected))
        if got != wanted:
            raise KernelFault(f"returned outputs of shapes {got} instead of {wanted}")
        comparison = compare_outputs(
            [*outputs, *(given[name] for name in updated)], [*expected, *updated.values()], tolerance=tolerance
        )
        dtypes = definition.output_dtypes(original) if definition.output_dtypes else tuple(e.dtype for e in expected)
        fault = _fault(inputs, before, definition.writes | updated.keys(), outputs, dtypes)
        if not fault and not comparison.total_elements:
            raise SkipCase("the op gave no values to compare")
        return attrs.evolve(comparison, passed=False, fault=fault) if fault else comparison


def launch_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    """One for each shipped launch configuration. It is valid only in its shape class, so the sizes are a model's."""
    cases = []
    for shape, config in shipped_launches(spec, signature, platform):
        with contextlib.suppress(ValueError):
            params = call_of(definition_of(spec), signature, shape.largest, shape.options, platform)
            name = " ".join(["launched with", *(f"{key}={value}" for key, value in config.items())])
            cases.append(Case(params, name=name, config=config))
    return cases
