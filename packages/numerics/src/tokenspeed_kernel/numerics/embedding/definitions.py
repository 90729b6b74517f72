"""Registers `embedding.rope` and `embedding.rope_mla`."""

from typing import Any

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.definition import (
    Cost,
    OpDefinition,
    Params,
    Shapes,
    dtype_name,
    register_definition,
    sized,
)
from tokenspeed_kernel.numerics.embedding import exact
from tokenspeed_kernel.numerics.embedding.generator import (
    LATENT_KEYS,
    PARTS,
    ROPE_KEYS,
    LatentRopeInputGenerator,
    RopeInputGenerator,
    Rotation,
    latent_problem,
    prepare,
    rope_problem,
)
from tokenspeed_kernel.numerics.embedding.hazards import latent_hazards, rope_hazards
from tokenspeed_kernel.numerics.harness.check import main_dtype
from tokenspeed_kernel.numerics.harness.options import pdl_features, without_hints
from tokenspeed_kernel.numerics.kvcache.definitions import platform_fp8, store_bytes, with_caches
from tokenspeed_kernel.numerics.kvcache.hazards import CACHES
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.signature import FormatSignature


def _rope_traits(signature: FormatSignature, params: Params) -> dict[str, Any]:
    dtype = main_dtype(signature)
    problem = rope_problem(params, dtype)
    rotation, cache_dtype = problem.rotation, problem.store.cache_dtype if problem.store else None
    table = rotation.rotary_dim, rotation.table_dtype, rotation.is_neox
    return formats.traits(dtype, problem.head_size, *table, cache_dtype, problem.q_out, problem.k_out)


def _latent_traits(signature: FormatSignature, params: Params) -> dict[str, Any]:
    problem = latent_problem(params)
    rotation, tensors = problem.rotation, problem.rotation.common.tensor_scales
    sizes = rotation.rotary_dim, problem.nope_dim
    return formats.mla_traits(*sizes, rotation.table_dtype, rotation.is_neox, problem.quantize_dtype, tensors, tensors)


def _cost(rotation: Rotation, moved: dict[str, int]) -> Cost:
    """Two products and a sum for each rotated channel, which is never what limits these ops."""
    channels = rotation.tokens * rotation.rotary_dim
    table = {"cos_sin_cache": channels * rotation.table_dtype.itemsize}
    return Cost(3 * channels * (rotation.q_heads + rotation.k_heads), moved | table)


def _rope_cost(signature: FormatSignature, params: Params) -> Cost:
    """In place, the channels that do not turn are not written, and only a store reads them."""
    dtype = main_dtype(signature)
    problem = rope_problem(params, dtype)
    rotation, size, store = problem.rotation, problem.head_size, problem.store
    moved = store_bytes(rotation.tokens, rotation.k_heads, size, dtype, store) if store else {}
    for name, heads, apart in ("q", rotation.q_heads, problem.q_out), ("k", rotation.k_heads, problem.k_out):
        per_channel, written = rotation.tokens * heads * dtype.itemsize, size if apart else rotation.rotary_dim
        moved[name] = per_channel * (size if store and name == "k" else written)
        moved[f"{name}_out"] = per_channel * written
    return _cost(rotation, moved)


def _latent_cost(signature: FormatSignature, params: Params) -> Cost:
    problem = latent_problem(params)
    moved: dict[str, int] = {}
    rotation = problem.rotation
    for name, heads in ("q", rotation.q_heads), ("k", rotation.k_heads):
        elements = rotation.tokens * heads * (rotation.rotary_dim + problem.nope_dim)
        moved |= {name: elements * main_dtype(signature).itemsize, f"{name}_out": elements}
    return _cost(rotation, moved)


def _shapes(keys: tuple[str, ...], *rows_by_platform: list[tuple[int, ...]]) -> Shapes:
    return sized(*([dict(zip(keys, row, strict=True)) for row in rows] for rows in rows_by_platform))


def _into_platform_fp8(shapes: Shapes) -> Shapes:
    return lambda platform: [s | {"quantize_dtype": dtype_name(platform_fp8(platform))} for s in shapes(platform)]


_ROPE_STANDARD = _shapes(ROPE_KEYS, [(1, 32, 8, 128), (64, 32, 8, 128), (2051, 14, 2, 64)], [(2, 4, 2, 64)])
_ROPE_TIMING = _shapes(
    ROPE_KEYS,
    [(tokens, 32, 8, 128) for tokens in (1, 64, 8192)],
    [(tokens, 32, 8, 128) for tokens in (1, 128)],
    [(tokens, 4, 2, 64) for tokens in (1, 4)],
)
_LATENT_STANDARD = _shapes(
    LATENT_KEYS, [(1, 16, 1, 64, 512), (64, 128, 1, 64, 512), (515, 16, 16, 64, 128)], [(2, 4, 1, 64, 512)]
)
_LATENT_TIMING = _shapes(
    LATENT_KEYS,
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64, 4096)],
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64)],
    [(tokens, 2, 1, 64, 128) for tokens in (1, 4)],
)

register_definition(
    OpDefinition(
        family="embedding",
        mode="rope",
        generator=RopeInputGenerator,
        tolerance=exact.rope_tolerance,
        standard_shapes=with_caches(_ROPE_STANDARD, None, "same", "fp8"),
        timing_shapes=with_caches(_ROPE_TIMING, None, "same", "fp8"),
        hazards=rope_hazards,
        formats=lambda platform: {dtype_name(dtype): formats.signature(dtype) for dtype in FLOAT_DTYPES},
        headline=("bf16",),
        traits=_rope_traits,
        keys_for=class_keys.embedding,
        features=pdl_features,
        cost=_rope_cost,
        writes=frozenset({"q", "k", "q_out", "k_out", *CACHES}),
        prepare=prepare,
        for_reference=without_hints,
        evaluate=exact.evaluate_rope,
    )
)
register_definition(
    OpDefinition(
        family="embedding",
        mode="rope_mla",
        generator=LatentRopeInputGenerator,
        tolerance=exact.latent_tolerance,
        standard_shapes=_into_platform_fp8(_LATENT_STANDARD),
        timing_shapes=_into_platform_fp8(_LATENT_TIMING),
        hazards=latent_hazards,
        formats=lambda platform: {dtype_name(dtype): formats.mla_signature(dtype) for dtype in FLOAT_DTYPES},
        headline=("bf16",),
        traits=_latent_traits,
        keys_for=class_keys.embedding,
        features=pdl_features,
        cost=_latent_cost,
        writes=frozenset(f"{name}_out" for name in PARTS),
        for_reference=without_hints,
        evaluate=exact.evaluate_latent,
    )
)
