"""The awkward cases of the rotary embeddings."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Inputs, Params, dtype_name
from tokenspeed_kernel.numerics.embedding.generator import LATENT_KEYS, PARTS, ROPE_KEYS
from tokenspeed_kernel.numerics.harness.check import is_main, main_dtype
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.harness.runners import KernelFault, batch_invariant, tensors
from tokenspeed_kernel.numerics.kvcache import exact as kvcache
from tokenspeed_kernel.numerics.kvcache.hazards import (
    CACHES,
    cache_dtypes,
    every_option,
    far_cases,
    label,
    store_cases,
    stream_cases,
    with_features,
)
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_LOOKUP = {"positions": 1, "cos_sin_cache": 2}
_SHARED = ("cos_sin_cache", *CACHES, "k_scale", "v_scale", "q_scale", "kv_scale")
_APART = {"q_out": True, "k_out": True}
_LATENT_OUTPUTS = tuple(f"{name}_out" for name in PARTS)


def _outside_the_table(shape: Params, plain: Params, platform: PlatformInfo, suffix: str) -> Iterator[Case]:
    """Such a token gets NaN in its rotary channels, and in their copy in a cache. Seven tokens hold every kind."""
    shape, options = {**shape, "tokens": max(shape["tokens"], 7)}, {**plain, "positions": "outside"}
    yield Case(shape, options, name=f"outside the table{suffix}")
    if not platform.is_cpu:
        options |= {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
        yield Case(shape, options, name=f"outside the table, every option{suffix}")


def _batch_invariant(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    rows = {name: 0 for name in tensors(inputs) if name not in _SHARED}
    return batch_invariant(rows, (1,), output_axis=0)(kernel, inputs)


def _stores_what_it_returns(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Next to a tie the bound lets a key round either way, but it must round the same way in both places."""
    result = kernel(**inputs)
    caches = {name: poison(torch.empty_like(inputs[name])) for name in CACHES}
    kvcache.evaluate(inputs | caches | {"k": result[1]})
    if not torch.equal(bits(caches["k_cache"]), bits(inputs["k_cache"])):
        raise KernelFault("stored other keys than those that it returned")
    return result


def _rotation_cases(
    spec: KernelSpec, platform: PlatformInfo, base: Params, plain: Params, apart: Params, suffix: str
) -> Iterator[Case]:
    """Each option of the rotation on its own. `apart` are the options that make outputs of their own."""
    varied: dict[str, Params] = {
        "interleaved pairs": {"is_neox": False},
        "bf16 table": {"table_dtype": "bf16"},
        "fp16 table": {"table_dtype": "fp16"},
        "int32 positions": {"index_dtype": "int32"},
        "pdl": {"enable_pdl": True},
    }
    if not platform.is_cpu:
        varied["long context"] = {"max_positions": 163840}
    yield from (Case(base, {**plain, **options}, name=name + suffix) for name, options in varied.items())
    if "determinism" in spec.tags:
        yield Case(base, {**plain, **apart}, name=f"batch invariance{suffix}", run=_batch_invariant)
    if not platform.is_cpu:
        yield from far_cases(base, {**plain, "index_dtype": "int32"}, _LOOKUP, suffix)


def _rope_shape(tokens: int, q_heads: int, k_heads: int, size: int, rotary_dim: int | None = None) -> Params:
    shape = dict(zip(ROPE_KEYS, (tokens, q_heads, k_heads, size), strict=True))
    return shape | {"rotary_dim": rotary_dim} if rotary_dim else shape


def _plain_rope_cases(spec: KernelSpec, main: bool, platform: PlatformInfo, plain: Params) -> Iterator[Case]:
    """The rotation's own cases, with the store that `plain` asks for, if any."""

    def case(shape: Params, name: str, placed: dict[str, layouts.Layout] | None = None, **options: Any) -> Case:
        return Case(shape, {**plain, **options}, name=name + suffix, layouts=placed or {})

    def everywhere(layout: layouts.Layout) -> dict[str, layouts.Layout]:
        return dict.fromkeys(("q", "k", *_APART, *_LOOKUP), layout)

    suffix = f", {plain['cache_dtype']} cache" if plain else ""
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base, partial = _rope_shape(tokens, 6, 3, 128), _rope_shape(tokens, 6, 3, 96, 64)
    every = {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(partial, "columns of a projection", everywhere(layouts.padded))
    yield case(partial, "every option", everywhere(layouts.strided), **every, **_APART)
    yield case(base, "huge values", values="huge")
    if not main:
        return
    yield case(_rope_shape(6, 2, 1, 64), "special values", values="special")
    yield from _rotation_cases(spec, platform, base, plain, _APART, suffix)
    for name in _APART:
        yield case(partial, f"{name} alone", None, **{name: True})
    yield case(partial, "broadcast", dict.fromkeys(("q", "k", "positions"), layouts.broadcast), **_APART)
    yield case(base, "unlike strides", {"q": layouts.heads_first, "k": layouts.transposed}, k_out=True)
    yield from _outside_the_table(partial, plain, platform, suffix)

    # Falcon-7B, Phi-2, GPT-J, an odd head with three pairs, and the least that there is.
    sizes = [(71, 1, 64, 64), (5, 5, 80, 32), (3, 3, 256, 64), (3, 2, 7, 6), (1, 1, 2, 2)]
    if not platform.is_cpu:
        sizes += [(28, 4, 128, 128), (9, 3, 64, 64), (40, 10, 96, 96), (32, 32, 100, 100), (64, 64, 96, 24)]
        sizes += [(16, 2, 256, 256), (8, 1, 512, 512), (96, 8, 128, 64), (2, 5, 192, 64)]
    for index, size in enumerate(sizes):
        for is_neox in (index % 2 == 0,) if platform.is_cpu else (True, False):
            yield case(_rope_shape(few, *size), "sizes" if is_neox else "sizes, interleaved", is_neox=is_neox)
    if platform.is_cpu:
        return
    yield case(_rope_shape(70001, 1, 1, 32), "many tokens")
    for layout in layouts.AWKWARD:
        yield case(base, label(layout), everywhere(layout))
        yield case(partial, f"{label(layout)}, every option", everywhere(layout), **every, **_APART)
    yield from far_cases(partial, plain, dict.fromkeys("qk", 3), suffix)
    yield from far_cases(partial, {**plain, **_APART}, dict.fromkeys(_APART, 3), suffix)
    yield from stream_cases(partial, plain, f", partial{suffix}")


def _rope_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    main, caches = is_main(spec, signature), cache_dtypes(spec, main_dtype(signature))
    fusing = spec.traits.get("has_fused_kv", (False, True))
    # A kernel that exists only with a store meets the rotation's cases with one, and on a CPU only the first few.
    plain = {} if False in fusing and "same" in caches else {"cache_dtype": caches[0]}
    yield from _plain_rope_cases(spec, main and not (plain and platform.is_cpu), platform, plain)
    tokens = 2 if platform.is_cpu else 67
    for cache_dtype in caches if True in fusing else ():
        yield from store_cases(_rope_shape(tokens, 3, 3, 128), cache_dtype, main, platform)
        every = every_option(cache_dtype) | {"is_neox": False, "slots": "scattered"}
        for name, options in [("in place", every), ("apart", every | _APART)] if main else ():
            title = f"partial and stored, {name}, {cache_dtype} cache"
            yield Case(_rope_shape(tokens, 3, 3, 96, 64), options, name=title, run=_stores_what_it_returns)
        # A kernel that exists only with a store has met these among the rotation's cases.
        if main and not plain and not platform.is_cpu:
            stored, suffix = {"cache_dtype": cache_dtype}, f", {cache_dtype} cache"
            yield from _outside_the_table(_rope_shape(tokens, 3, 3, 96, 64), stored, platform, suffix)
            yield Case(_rope_shape(70001, 1, 1, 32), stored, name=f"many tokens{suffix}")


def _latent_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    for dtype in FP8_MAX:
        if dtype in spec.traits.get("quantize_dtype", FP8_MAX):
            yield from _latent_cases_into(dtype_name(dtype), spec, is_main(spec, signature), platform)


def _latent_cases_into(dtype: str, spec: KernelSpec, main: bool, platform: PlatformInfo) -> Iterator[Case]:
    def shape(*size: int) -> Params:
        return dict(zip(LATENT_KEYS, size, strict=True))

    def case(shape: Params, name: str, placed: dict[str, layouts.Layout] | None = None, **options: Any) -> Case:
        return Case(shape, plain | options, name=name + suffix, layouts=placed or {})

    def everywhere(layout: layouts.Layout) -> dict[str, layouts.Layout]:
        return dict.fromkeys((*PARTS, *_LATENT_OUTPUTS, *_LOOKUP), layout)

    plain, suffix, scales = {"quantize_dtype": dtype}, f", into {dtype}", {"q_scale": 37.3, "kv_scale": 0.3}
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base = shape(tokens, 3, 1, 64, 128) if platform.is_cpu else shape(tokens, 6, 3, 64, 128)
    every = scales | {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(base, "every option", everywhere(layouts.padded), **every)
    yield case(base, "overflow", values="huge", q_scale=1000.0, kv_scale=2.0)
    if not main:
        return
    yield case(shape(6, 2, 1, 64, 256), "special values", values="special")
    yield from _rotation_cases(spec, platform, base, plain, {}, suffix)
    for name, scale in scales.items():
        yield case(base, f"{name} alone", None, **{name: scale})
    yield case(base, "tensor scales", dict.fromkeys(scales, layouts.misaligned), **scales, tensor_scales=True)
    yield case(base, "broadcast", dict.fromkeys((*PARTS, "positions"), layouts.broadcast))
    yield case(base, "unlike strides", {"q_nope": layouts.heads_first, "k_rope_out": layouts.strided})
    yield from _outside_the_table(base, plain, platform, suffix)
    for layout in (layouts.strided,) if platform.is_cpu else layouts.AWKWARD:
        yield case(base, label(layout), everywhere(layout), **every)
    sizes = [(5, 5, 32, 96), (3, 2, 6, 7), (1, 1, 2, 1)]
    if not platform.is_cpu:
        sizes += [(128, 1, 64, 512), (128, 128, 64, 128), (40, 1, 32, 256), (20, 20, 64, 192), (7, 1, 96, 80)]
    yield from (case(shape(few, *size), "sizes", is_neox=index % 2 == 0) for index, size in enumerate(sizes))
    if platform.is_cpu:
        return
    yield case(shape(70001, 1, 1, 32, 16), "many tokens")
    yield from far_cases(base, plain, dict.fromkeys((*PARTS, *_LATENT_OUTPUTS), 3), suffix)
    yield from stream_cases(base, plain | every, suffix)
    yield from stream_cases(base, plain | scales | {"tensor_scales": True}, f", tensor scales{suffix}")


rope_hazards = with_features(_rope_cases)
latent_hazards = with_features(_latent_cases)
