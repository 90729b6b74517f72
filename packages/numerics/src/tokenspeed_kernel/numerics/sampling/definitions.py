"""Registers `sampling.argmax` and `sampling.sample`."""

from functools import partial
from typing import Any

import attrs

from tokenspeed_kernel.numerics.definition import OpDefinition, Shapes, dtype_name, register_definition, sized
from tokenspeed_kernel.numerics.harness.options import pdl_features
from tokenspeed_kernel.numerics.sampling import exact, problem
from tokenspeed_kernel.numerics.sampling.generator import SamplingInputGenerator
from tokenspeed_kernel.numerics.sampling.hazards import hazards
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.sampling.formats import LOGIT_DTYPES, signature


def _shapes(sizes: list[tuple[int, int]], *settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"M": rows, "V": size, **options} for options in settings or ({},) for rows, size in sizes]


def _timing_shapes(*settings: dict[str, Any]) -> Shapes:
    """Llama 3's vocabulary."""
    return sized(
        _shapes([(1, 128256), (64, 128256)], *settings),
        cpu=_shapes([(1, 128256)], *settings),
        interpreter=_shapes([(1, 256)], *settings),
    )


def _standard_shapes(*settings: dict[str, Any]) -> Shapes:
    return sized(
        _shapes([(1, 1), (3, 100), (1, 128256), (64, 151936), (257, 32000)], *settings),
        cpu=_shapes([(1, 1), (3, 100), (2, 50257)], *settings),
        interpreter=_shapes([(1, 1)]) + _shapes([(1, 100)], *settings[:2]),
    )


def _definition(mode: str, *settings: dict[str, Any]) -> OpDefinition:
    return OpDefinition(
        family="sampling",
        mode=mode,
        generator=SamplingInputGenerator,
        tolerance=lambda dtype, **_: Tolerance(0.0, 0.0),
        standard_shapes=_standard_shapes(*settings),
        timing_shapes=_timing_shapes(*settings),
        hazards=hazards,
        formats=lambda platform: {dtype_name(dtype): signature(dtype) for dtype in LOGIT_DTYPES},
        headline=("bf16", "fp32"),
        traits=partial(problem.traits, mode),
        features=pdl_features,
        cost=partial(problem.cost, mode),
        writes=frozenset({"out"}),
        for_reference=lambda inputs: {name: inputs[name] for name in inputs.keys() - {"out", "enable_pdl"}},
        output_dtypes=lambda inputs: (inputs["out"].dtype,),
        evaluate=exact.evaluate,
    )


register_definition(_definition("argmax"))
register_definition(
    attrs.evolve(_definition("sample", {}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}), canonical=exact.canonical)
)
