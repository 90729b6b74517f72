"""Running a kernel and its reference on the same inputs, and comparing all that they did."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.comparison import ComparisonResult, compare_outputs
from tokenspeed_kernel.numerics.definition import Case, Inputs, OpDefinition
from tokenspeed_kernel.numerics.harness.calling import Config, cloned, copy_inputs, definition_of, launcher
from tokenspeed_kernel.numerics.harness.memory import PoisonedAllocations, Snapshot
from tokenspeed_kernel.numerics.harness.runners import KernelFault, SkipCase, outputs_of, tensors
from tokenspeed_kernel.registry import (
    KernelSpec,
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
