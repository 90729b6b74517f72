"""Building a row-wise op's cases around options that the kernel takes, and the hazards of memory that all share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params
from tokenspeed_kernel.numerics.harness.check import case_misfits, is_main
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.harness.runners import (
    KernelFault,
    batch_invariant,
    in_cuda_graph,
    on_side_stream,
    require_memory,
)
from tokenspeed_kernel.ops.tensors import fresh_copy
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

Variant = tuple[str, dict[str, Any]]
"""A case's name, and the options that it changes."""

# Right answers to these hold NaN or infinity.
_NONFINITE = ("nonfinite", "huge")


@attrs.frozen
class Plan:
    """A shape and options that a kernel takes. Its cases are changes to them."""

    spec: KernelSpec
    signature: FormatSignature
    platform: PlatformInfo
    shape: Params
    options: Params = attrs.field(factory=dict)
    name: str = ""

    @property
    def is_main(self) -> bool:
        return is_main(self.spec, self.signature)

    def case(self, name: str, options: Params | None = None, shape: Params | None = None, **how: Any) -> Case:
        merged = {**self.options, **(options or {})}
        label = f"{self.name} {name}".strip()
        nonfinite = merged.get("values") in _NONFINITE
        return Case({**self.shape, **(shape or {})}, merged, name=label, match_nonfinite=nonfinite, **how)

    def varied(self, variants: Iterable[Variant]) -> Iterator[Case]:
        return (self.case(name, options) for name, options in variants)

    def values(self, *kinds: str) -> Iterator[Case]:
        return self.varied((f"{kind} values", {"values": kind}) for kind in kinds)

    def takes(self, case: Case) -> bool:
        return not case_misfits(self.spec, self.signature, case)

    def narrowed(self, name: str, choices: Iterable[Params]) -> Plan | None:
        """The plan with the first of these options that the kernel takes."""
        for options in choices:
            case = self.case(name, options)
            if self.takes(case):
                return attrs.evolve(self, options=case.options, name=case.name)
        return None


@attrs.frozen
class Operands:
    """The names of an op's tensors, some of which a call may lack. Inputs and outputs have a row for each token."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    shared: Sequence[str] = ()
    rows: str = "M"
    """The shape key that counts tokens."""
    rank: int = 2


def _with_many_rows(operands: Operands, kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Repeat the one row until a contiguous output passes 2^31 elements, and give the results of the last row."""
    present = [name for name in (*operands.inputs, *operands.outputs) if inputs.get(name) is not None]
    first = inputs[operands.outputs[0]]
    rows = 2**31 // first.numel() + 2
    require_memory(rows * sum(inputs[name].nbytes for name in present), first.device)
    large = {name: fresh_copy(inputs[name].expand(rows, *inputs[name].shape[1:])) for name in present}
    kernel(**inputs | large)
    outputs = [name for name in operands.outputs if name in large]
    if not all(torch.equal(bits(large[name][0]), bits(large[name][-1])) for name in outputs):
        raise KernelFault("gave equal rows different results before and past 2^31 output elements")
    return tuple(inputs[name].copy_(large[name][-1:]) for name in outputs)


def _batch_invariant(operands: Operands, counts: Sequence[int], kernel: Callable[..., Any], inputs: Inputs) -> Any:
    rows = {name: 0 for name in (*operands.inputs, *operands.outputs) if inputs.get(name) is not None}
    return batch_invariant(rows, counts, output_axis=0)(kernel, inputs)


def in_a_projection(plan: Plan, operands: Operands) -> Case:
    names = (*operands.inputs, *operands.outputs, *operands.shared)
    return plan.case("padded", layouts=dict.fromkeys(names, layouts.padded))


def memory_cases(plan: Plan, operands: Operands) -> Iterator[Case]:
    names, on_cpu = (*operands.inputs, *operands.outputs, *operands.shared), plan.platform.is_cpu
    yield in_a_projection(plan, operands)
    # Each tensor takes each layout in turn and differs from its neighbours, so that borrowed strides show.
    for turn, first in enumerate(layouts.AWKWARD):
        placed = {name: layouts.AWKWARD[(turn + index) % len(layouts.AWKWARD)] for index, name in enumerate(names)}
        yield plan.case(f"{first.__name__.replace('_', ' ')} {names[0]} among other layouts", layouts=placed)
    yield plan.case("broadcast", layouts=dict.fromkeys((operands.inputs[0], *operands.shared), layouts.broadcast))
    yield plan.case("pdl", {"enable_pdl": True})
    if "determinism" in plan.spec.tags:
        rows, counts = (19, (1, 4)) if on_cpu else (3000, (1, 64))
        yield plan.case(
            "batch invariance", shape={operands.rows: rows}, run=partial(_batch_invariant, operands, counts)
        )
    # A reference indexes and launches nothing itself.
    if on_cpu or plan.spec.solution == "reference":
        return
    # A kernel with a fast path for contiguous tensors has to look at every one of them.
    for name in names:
        yield plan.case(f"misaligned {name} alone", layouts={name: layouts.misaligned})
    for name in (*operands.inputs, *operands.outputs):
        every_axis = name in (operands.inputs[0], operands.outputs[0])
        for axis in range(operands.rank if every_axis else 1):
            yield plan.case(f"past 2^31 in {name} axis {axis}", layouts={name: layouts.far(axis)})
    yield plan.case("past 2^31 contiguous elements", shape={operands.rows: 1}, run=partial(_with_many_rows, operands))
    yield plan.case("side stream", run=on_side_stream)
    yield plan.case("CUDA graph", run=in_cuda_graph)
    yield plan.case("CUDA graph with pdl", {"enable_pdl": True}, run=in_cuda_graph)
