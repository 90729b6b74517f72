"""Registers `layernorm.rmsnorm`, `layernorm.qk_rmsnorm` and `layernorm.rmsnorm_quantize_fp8`."""

from functools import partial
from typing import Any

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.definition import Cost, Params, register_definition, sized
from tokenspeed_kernel.numerics.harness.options import flag_option
from tokenspeed_kernel.numerics.layernorm import exact
from tokenspeed_kernel.numerics.layernorm.generator import FUSED, PER_HEAD, NormInputGenerator, dimensions, weight_dtype
from tokenspeed_kernel.numerics.layernorm.hazards import hazards, head_shape
from tokenspeed_kernel.numerics.rowwise import fp8
from tokenspeed_kernel.numerics.rowwise.definition import row_definition, row_shapes, stored_dtype
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.signature import FormatSignature

# A square, its addition, and two products.
_FLOPS = 4


def _traits(mode: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    size, dtype = dimensions(mode, params)[-1], stored_dtype(signature, "q" if mode == PER_HEAD else "x")
    same = weight_dtype(params, dtype) == dtype
    traits = formats.traits(size, same, flag_option(params, "gemma"), flag_option(params, "residual"))
    return traits | fp8.quantization(params).traits() if mode == FUSED else traits


def _row_cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    (M, K), dtype, summed = dimensions(mode, params), stored_dtype(signature), flag_option(params, "residual")
    matrices = ("x", "out", "residual", "residual_out") if summed else ("x", "out")
    moved = dict.fromkeys(matrices, M * K * dtype.itemsize) | {"weight": K * weight_dtype(params, dtype).itemsize}
    return Cost((_FLOPS + summed) * M * K, moved | fp8.stored_bytes(params, M, K) if mode == FUSED else moved)


def _head_cost(signature: FormatSignature, params: Params) -> Cost:
    (tokens, q_heads, k_heads, D), dtype = dimensions(PER_HEAD, params), stored_dtype(signature, "q")
    q, k = (tokens * heads * D * dtype.itemsize for heads in (q_heads, k_heads))
    moved = {"q": q, "k": k, "q_out": q, "k_out": k, "weights": 2 * D * weight_dtype(params, dtype).itemsize}
    return Cost(_FLOPS * tokens * (q_heads + k_heads) * D, moved)


def _register_rows(mode: str, variants: list[dict[str, Any]]) -> None:
    shapes = partial(row_shapes, variants)
    register_definition(
        row_definition(
            "layernorm",
            mode,
            exact.rows,
            generator=NormInputGenerator,
            standard_shapes=sized(shapes((1, 1), (1, 4096), (515, 4096)), cpu=[{"M": 1, "K": 1}, *shapes((3, 576))]),
            timing_shapes=sized(
                shapes((1, 4096), (64, 4096), (1024, 4096), (8192, 7168)),
                cpu=shapes((1, 1024), (128, 1024)),
                interpreter=shapes((1, 256), (16, 256)),
            ),
            hazards=hazards,
            traits=partial(_traits, mode),
            keys_for=class_keys.layernorm,
            cost=partial(_row_cost, mode),
        )
    )


_register_rows("rmsnorm", [{}, {"residual": True}])
_register_rows(FUSED, [{}, *({"residual": True, **granularity} for granularity in fp8.GRANULARITIES)])
register_definition(
    row_definition(
        "layernorm",
        PER_HEAD,
        exact.heads,
        formats.qk_signature,
        generator=NormInputGenerator,
        standard_shapes=sized(
            [head_shape(tokens, 32, 8, 128) for tokens in (1, 515)],
            cpu=[head_shape(1, 1, 1, 8), head_shape(5, 4, 2, 128)],
        ),
        timing_shapes=sized(
            [head_shape(tokens, 32, 8, 128) for tokens in (1, 64, 8192)],
            cpu=[head_shape(tokens, 16, 8, 128) for tokens in (1, 128)],
            interpreter=[head_shape(tokens, 4, 2, 64) for tokens in (1, 16)],
        ),
        hazards=hazards,
        traits=partial(_traits, PER_HEAD),
        keys_for=class_keys.layernorm,
        cost=_head_cost,
    )
)
