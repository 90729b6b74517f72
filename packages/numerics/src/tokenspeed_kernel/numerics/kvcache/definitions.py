"""Registers `kvcache.store_kv_cache`."""

from typing import Any

import torch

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
from tokenspeed_kernel.numerics.harness.check import main_dtype
from tokenspeed_kernel.numerics.harness.options import pdl_features, without_hints
from tokenspeed_kernel.numerics.kvcache import exact
from tokenspeed_kernel.numerics.kvcache.generator import (
    KEYS,
    StoreInputGenerator,
    StoreOptions,
    dimensions,
    store_options,
)
from tokenspeed_kernel.numerics.kvcache.hazards import CACHES, hazards
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature


def platform_fp8(platform: PlatformInfo | None) -> torch.dtype:
    return platform.fp8e4m3fn.dtype if platform else torch.float8_e4m3fn


def with_caches(shapes: Shapes, *caches: str | None) -> Shapes:
    """The shapes with each `cache_dtype` in turn. "fp8" stands for the platform's type, and None for no such key."""

    def shapes_for(platform: PlatformInfo | None) -> list[dict[str, Any]]:
        names = [dtype_name(platform_fp8(platform)) if cache == "fp8" else cache for cache in caches]
        return [shape | ({"cache_dtype": name} if name else {}) for name in names for shape in shapes(platform)]

    return shapes_for


def store_bytes(tokens: int, heads: int, head_dim: int, dtype: torch.dtype, store: StoreOptions) -> dict[str, int]:
    """All that a store moves but the keys that it reads."""
    rows, itemsize = tokens * heads, store.cache_dtype.itemsize
    caches = {"k_cache": rows * head_dim * itemsize, "v_cache": rows * store.v_head_dim * itemsize}
    return {"v": rows * store.v_head_dim * dtype.itemsize, **caches}


def _cost(signature: FormatSignature, params: Params) -> Cost:
    (tokens, heads, head_dim), dtype = dimensions(params), main_dtype(signature)
    moved = store_bytes(tokens, heads, head_dim, dtype, store_options(params, dtype, head_dim))
    return Cost(0, {"k": tokens * heads * head_dim * dtype.itemsize, **moved})


def _traits(signature: FormatSignature, params: Params) -> dict[str, Any]:
    dtype = main_dtype(signature)
    return formats.traits(dtype, store_options(params, dtype, dimensions(params)[2]).cache_dtype)


def _formats(platform: PlatformInfo) -> dict[str, FormatSignature]:
    named = {dtype_name(dtype): formats.signature(dtype) for dtype in FLOAT_DTYPES}
    return named | {"fp8": formats.signature(platform_fp8(platform))}


def _shapes(*rows: tuple[int, int, int, int]) -> list[dict[str, Any]]:
    return [dict(zip((*KEYS, "page_size"), row, strict=True)) for row in rows]


_STANDARD = sized(
    _shapes((1, 8, 128, 1), (64, 8, 128, 64), (2051, 4, 64, 16)), cpu=_shapes((1, 8, 128, 1), (3, 2, 64, 16))
)
_TIMING = sized(
    _shapes((1, 8, 128, 64), (64, 8, 128, 64), (8192, 8, 128, 64)),
    cpu=_shapes((1, 8, 128, 64), (128, 8, 128, 64)),
    interpreter=_shapes((1, 2, 64, 16), (4, 2, 64, 16)),
)

register_definition(
    OpDefinition(
        family="kvcache",
        mode="store_kv_cache",
        generator=StoreInputGenerator,
        tolerance=exact.tolerance,
        standard_shapes=with_caches(_STANDARD, None, "fp8"),
        timing_shapes=with_caches(_TIMING, "same", "fp8"),
        hazards=hazards,
        formats=_formats,
        headline=("bf16",),
        traits=_traits,
        keys_for=class_keys.kvcache,
        features=pdl_features,
        cost=_cost,
        writes=frozenset(CACHES),
        for_reference=without_hints,
        evaluate=exact.evaluate,
    )
)
