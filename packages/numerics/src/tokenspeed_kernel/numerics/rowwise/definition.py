"""The parts of an `OpDefinition` that follow from an op's exact results and the names of its outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, OpDefinition, dtype_name
from tokenspeed_kernel.numerics.harness.options import pdl_features, without_hints
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.bound import Exact, rounded_once
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.signature import FormatSignature

Results = Mapping[str, Exact | torch.Tensor]
"""By output. A plain tensor is defined to the bit."""

# In the order in which kernels return them and generators list them.
_OUTPUTS = ("out", "scales", "residual_out", "q_out", "k_out")
_ROUNDED = ("out", "q_out", "k_out")


def _outputs(inputs: Inputs) -> list[str]:
    return [name for name in _OUTPUTS if inputs.get(name) is not None]


def _for_reference(inputs: Inputs) -> Inputs:
    """A reference with a float64 output works in float64. One with an FP8 output needs that dtype to know its range."""
    wide = {name: inputs[name].double() for name in _ROUNDED if name in inputs and "scales" not in inputs}
    return without_hints(inputs) | wide


def _evaluate(results: Results, inputs: Inputs) -> tuple[torch.Tensor, ...]:
    values = {name: result.value if isinstance(result, Exact) else result for name, result in results.items()}
    if "scales" in inputs:
        values |= fp8.evaluate(values["out"], inputs)
    return tuple(inputs[name].copy_(values[name]) for name in _outputs(inputs))


def _tolerances(results: Results, inputs: Inputs) -> tuple[Tolerance, ...]:
    bounds = {}
    for name, result in results.items():
        if not isinstance(result, Exact):
            bounds[name] = Tolerance(0.0, 0.0)
        elif "scales" in inputs:
            bounds |= fp8.tolerances(result, inputs)
        else:
            bounds[name] = rounded_once(result, inputs[name].dtype)
    # Each output is compared as it was returned, and as the argument that it is.
    return tuple(bounds[name] for name in _outputs(inputs)) * 2


def row_definition(
    family: str,
    mode: str,
    exact: Callable[[Inputs], Results],
    signature: Callable[[torch.dtype], FormatSignature] = formats.signature,
    **fields: Any,
) -> OpDefinition:
    return OpDefinition(
        family=family,
        mode=mode,
        tolerance=lambda dtype, *, inputs, **shape: _tolerances(exact(inputs), inputs),
        formats=lambda platform: {dtype_name(dtype): signature(dtype) for dtype in formats.FLOAT_DTYPES},
        headline=("bf16",),
        features=pdl_features,
        writes=frozenset(_OUTPUTS),
        for_reference=_for_reference,
        output_dtypes=lambda inputs: tuple(inputs[name].dtype for name in _outputs(inputs)),
        evaluate=lambda inputs: _evaluate(exact(inputs), inputs),
        **fields,
    )


def stored_dtype(signature: FormatSignature, role: str = "x") -> torch.dtype:
    dtype: torch.dtype | None = signature.storage_dtype_for(role)
    if dtype is None:
        raise ValueError(f"this op's signature has the role {role}, but this one is {signature}")
    return dtype


def row_shapes(variants: list[dict[str, Any]], *sizes: tuple[int, int]) -> list[dict[str, Any]]:
    return [{"M": M, "K": K, **variant} for variant in variants for M, K in sizes]
