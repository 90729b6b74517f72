"""Registers the four gated activations and `activation.act_and_mul_quantize_fp8`."""

from functools import partial
from typing import Any

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.activation.exact import gated
from tokenspeed_kernel.numerics.activation.generator import FUSED, ActivationInputGenerator, dimensions, settings
from tokenspeed_kernel.numerics.activation.hazards import hazards
from tokenspeed_kernel.numerics.definition import Cost, Params, register_definition, sized
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.definition import row_definition, row_shapes, stored_dtype
from tokenspeed_kernel.ops.activation import formats
from tokenspeed_kernel.signature import FormatSignature


def _traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    traits, keywords = formats.traits(dimensions(mode, params)[1]), settings(mode, params)
    if mode == FUSED:
        traits |= fp8.quantization(params).traits() | {"activation": keywords["activation"]}
    return traits


def _cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """An exponential, a sum, a division and a product for each result."""
    (M, K), itemsize = dimensions(mode, params), stored_dtype(signature).itemsize
    stored = fp8.stored_bytes(params, M, K) if mode == FUSED else {"out": M * K * itemsize}
    return Cost(4 * M * K, {"x": 2 * M * K * itemsize, **stored})


def _register(mode: str, activation: str | None, variants: list[dict[str, Any]]) -> None:
    shapes = partial(row_shapes, variants)
    register_definition(
        row_definition(
            "activation",
            mode,
            partial(gated, activation),
            generator=ActivationInputGenerator,
            standard_shapes=sized(shapes((1, 1), (1, 14336), (259, 14336)), cpu=[{"M": 1, "K": 1}, *shapes((2, 1536))]),
            timing_shapes=sized(
                shapes((1, 14336), (64, 14336), (4096, 14336)),
                cpu=shapes((1, 1536), (128, 1536)),
                interpreter=shapes((1, 256), (16, 256)),
            ),
            hazards=hazards,
            traits=partial(_traits, mode),
            keys_for=class_keys.activation,
            cost=partial(_cost, mode),
        )
    )


for _activation, _mode in formats.MODES.items():
    _register(_mode, _activation, [{}])
_register(FUSED, None, fp8.GRANULARITIES)
