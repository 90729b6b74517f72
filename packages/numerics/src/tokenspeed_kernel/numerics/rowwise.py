"""What the definitions of the norms, the gated activations and the Hadamard transform share.

Their kernels fill the outputs that they are given. Each op supplies its result in float64 and a bound on what fp32
arithmetic adds to it, and this module accounts for storing that result as a float or as FP8.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import case_misfits, is_main
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.harness.options import define, without_hints
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.quantization.exact import power_of_two_below, round_to_fp8, scaled
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    batch_invariant,
    in_cuda_graph,
    on_side_stream,
    require_memory,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.quantization.formats import SIGNATURES, signature
from tokenspeed_kernel.ops.tensors import fresh_copy
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

# Relative errors: of one fp32 operation, and of a GPU's approximate exp2, division, reciprocal or rsqrt.
ROUNDING, APPROXIMATION = 2.0**-24, 2.0**-22
# A GPU may flush anything smaller to zero.
FLUSHED = 2.0**-126
# Finding a scale, inverting it, and multiplying by that.
_SCALING = 2 * APPROXIMATION + 2 * ROUNDING

# In the order in which kernels return them and generators list them.
_OUTPUTS = ("out", "scales", "residual_out", "q_out", "k_out")
_ROUNDED = ("out", "q_out", "k_out")
# Right answers to these hold NaN or infinity.
_NONFINITE = ("nonfinite", "huge")

# Not tagged determinism: torch's sums and vectorised functions round by the shape of the whole tensor.
row_reference = partial(reference_kernel, formats=SIGNATURES)


class Exact(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor
    """What fp32 arithmetic may have added to each element before it is stored."""


Results = Mapping[str, Exact | torch.Tensor]
"""By output. A plain tensor is defined to the bit."""
Variant = tuple[str, dict[str, Any]]
"""A case's name, and the options that it changes."""


class RowInputGenerator(InputGenerator):
    def unlike_rows(self, M: int, K: int) -> torch.Tensor:
        """fp32 rows and columns of unlike sizes, so that one taken for another shows."""
        return self.normal(M, K) * torch.exp2(self.uniform(M, 1) * 4 - 3) * torch.exp2(self.uniform(K) * 3 - 2)

    def unwritten(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return poison(torch.empty(shape, dtype=dtype or self.dtype, device=self.device))


def upcast(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A reference works in fp32, or in float64 if that is its output's dtype."""
    return x.detach().to(torch.float64 if out.dtype == torch.float64 else torch.float32)


def copied(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    out.detach().copy_(result)
    return out


def rounded_once(exact: Exact, dtype: torch.dtype) -> Tolerance:
    """Half the distance between neighbouring numbers of `dtype`, which leaves no room for a second rounding."""
    limits = torch.finfo(dtype)
    octave = power_of_two_below(exact.value.abs() + exact.error).clamp_min(limits.smallest_normal)
    return Tolerance(finite_part(exact.error + FLUSHED + limits.eps / 2 * octave), 0.0)


def _scales(values: torch.Tensor, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales that go with these values: as the op stores them, and for each element."""
    if inputs["scales"] is None:
        return inputs["scale"].double(), inputs["scale"].double()
    size, exponents = inputs["group_size"] or values.shape[1], inputs["scales"].dtype == torch.uint8
    _, scales = scaled(values, "token_group", size, "ue8m0" if exponents else "float32", inputs["out"].dtype)
    each = scales[:, torch.arange(values.shape[1], device=values.device) // size]
    return scales.log2().round() + 127 if exponents else scales, each


def _as_fp8(value: torch.Tensor, inputs: Inputs) -> dict[str, torch.Tensor]:
    stored, each = _scales(value, inputs)
    return {"out": round_to_fp8(value / each, inputs["out"].dtype), "scales": stored}


def fp8_tolerances(exact: Exact, inputs: Inputs) -> dict[str, Tolerance]:
    """The span of the scales and of the codes that results within the bound can give.

    It is zero for a code or an exponent, unless the result is within its bound of a tie.
    """
    value, dtype = exact.value, inputs["out"].dtype
    error = finite_part(exact.error + _SCALING * value.abs()) + FLUSHED
    (least, small), (most, large) = (_scales((value.abs() + e).clamp_min(0), inputs) for e in (-error, error))
    low, high = (value - error, value + error)
    lowest = round_to_fp8(torch.minimum(low / small, low / large), dtype)
    highest = round_to_fp8(torch.maximum(high / small, high / large), dtype)
    # The scales' relative term is for groups of zeros, which have a constant scale.
    return {
        "out": Tolerance(finite_part(highest - lowest), 0.0),
        "scales": Tolerance(most - least, APPROXIMATION),
    }


def _outputs(inputs: Inputs) -> list[str]:
    return [name for name in _OUTPUTS if inputs.get(name) is not None]


def _for_reference(inputs: Inputs) -> Inputs:
    """A reference with a float64 output works in float64. One with an FP8 output needs that dtype to know its range."""
    wide = {name: inputs[name].double() for name in _ROUNDED if name in inputs and "scales" not in inputs}
    return without_hints(inputs) | wide


def _evaluate(results: Results, inputs: Inputs) -> tuple[torch.Tensor, ...]:
    values = {name: result.value if isinstance(result, Exact) else result for name, result in results.items()}
    if "scales" in inputs:
        values |= _as_fp8(values["out"], inputs)
    return tuple(inputs[name].copy_(values[name]) for name in _outputs(inputs))


def _tolerances(results: Results, inputs: Inputs) -> tuple[Tolerance, ...]:
    bounds = {}
    for name, result in results.items():
        if not isinstance(result, Exact):
            bounds[name] = Tolerance(0.0, 0.0)
        elif "scales" in inputs:
            bounds |= fp8_tolerances(result, inputs)
        else:
            bounds[name] = rounded_once(result, inputs[name].dtype)
    # Each output is compared as it was returned, and as the argument that it is.
    return tuple(bounds[name] for name in _outputs(inputs)) * 2


def define_rowwise(
    name: str,
    exact: Callable[[Inputs], Results],
    signature: Callable[[torch.dtype], FormatSignature] = signature,
    **fields: Any,
) -> None:
    define(
        name,
        signature,
        tolerance=lambda dtype, *, inputs, **shape: _tolerances(exact(inputs), inputs),
        writes=frozenset(_OUTPUTS),
        for_reference=_for_reference,
        output_dtypes=lambda inputs: tuple(inputs[name].dtype for name in _outputs(inputs)),
        evaluate=lambda inputs: _evaluate(exact(inputs), inputs),
        **fields,
    )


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
        run = batch_invariant(dict.fromkeys((*operands.inputs, *operands.outputs), 0), counts, output_axis=0)
        yield plan.case("batch invariance", shape={operands.rows: rows}, run=run)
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
