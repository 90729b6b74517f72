"""Registers `quantization.fp8` and `quantization.fp8_with_scale`."""

import math
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.definition import (
    Cost,
    Inputs,
    OpDefinition,
    Params,
    dtype_name,
    register_definition,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.quantization.exact import evaluate_dynamic, evaluate_static
from tokenspeed_kernel.numerics.quantization.generator import QuantizationInputGenerator, dynamic_options
from tokenspeed_kernel.numerics.quantization.hazards import features, hazards, traits
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, SCALE_ENCODINGS, scale_shape, signature
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature


def tolerance(dtype: torch.dtype, **shape: Any) -> Tolerance:
    """No FP8 step at all, and the same scales: these ops are defined down to the rounding of their division."""
    return Tolerance(0.0, 0.0, match_nonfinite=True)


def formats(platform: PlatformInfo) -> dict[str, FormatSignature]:
    return {dtype_name(dtype): signature(dtype) for dtype in FLOAT_DTYPES}


def cost(format_signature: FormatSignature, params: Params, scale_bytes: int) -> Cost:
    """One division for each element, which is never what limits a quantizer."""
    M, K = sizes(params, "M", "K")
    stored = format_signature.storage_dtype_for("x")
    if stored is None:
        raise ValueError(f"a quantizer's signature has the role x, but this one is {format_signature}")
    return Cost(M * K, {"x": M * K * stored.itemsize, "out": M * K, "scales": scale_bytes})


def _static_cost(format_signature: FormatSignature, params: Params) -> Cost:
    return cost(format_signature, params, 0 if params.get("scale") is None else 4)


def _dynamic_cost(format_signature: FormatSignature, params: Params) -> Cost:
    (M, K), options = sizes(params, "M", "K"), dynamic_options(params)
    count = math.prod(scale_shape(M, K, options["granularity"], options["group_size"]))
    return cost(format_signature, params, count * SCALE_ENCODINGS[options["scale_encoding"]].itemsize)


def _without_layout(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name != "column_major_scales"}


def _shapes(variants: list[dict[str, Any]], *rows: tuple[int, int]) -> list[dict[str, Any]]:
    return [{"M": M, "K": K, **variant} for variant in variants for M, K in rows]


def base_definition(mode: str, variants: list[dict[str, Any]]) -> OpDefinition:
    shapes = partial(_shapes, variants)
    return OpDefinition(
        family="quantization",
        mode=mode,
        generator=QuantizationInputGenerator,
        tolerance=tolerance,
        standard_shapes=sized(shapes((1, 1), (128, 7168), (515, 4099)), cpu=shapes((1, 1), (19, 1031))),
        timing_shapes=sized(
            shapes((1, 7168), (128, 7168), (4096, 7168)),
            cpu=shapes((1, 1024), (128, 1024)),
            interpreter=shapes((1, 256), (16, 256)),
        ),
        hazards=hazards,
        formats=formats,
        headline=("bf16",),
        traits=partial(traits, mode),
        keys_for=class_keys.quantization,
        features=features,
        for_reference=_without_layout,
    )


register_definition(
    attrs.evolve(
        base_definition("fp8", [{"scale": 7 / 32}]),
        cost=_static_cost,
        output_dtypes=lambda inputs: (torch.float8_e4m3fn,),
        evaluate=evaluate_static,
    )
)
register_definition(
    attrs.evolve(
        base_definition(
            "fp8_with_scale",
            [{"granularity": "tensor"}, {"granularity": "token"}, {"granularity": "token_group", "group_size": 128}],
        ),
        cost=_dynamic_cost,
        output_dtypes=lambda inputs: (inputs["dtype"], SCALE_ENCODINGS[inputs["scale_encoding"]]),
        evaluate=evaluate_dynamic,
    )
)
