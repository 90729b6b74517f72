"""The awkward cases of a KV store. Those of the cache and its slots also serve the store that is fused into RoPE."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.definition import Case, Params, dtype_option
from tokenspeed_kernel.numerics.harness.check import is_main, main_dtype
from tokenspeed_kernel.numerics.harness.options import pdl_features
from tokenspeed_kernel.numerics.harness.runners import in_cuda_graph, on_side_stream
from tokenspeed_kernel.numerics.kvcache.generator import KEYS
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

CACHES = ("k_cache", "v_cache")
# Many 16-bit values over 7 / 32 are exact ties, which a multiplication by the reciprocal misses. 0.3 is no float32.
SCALES = {"k_scale": 7 / 32, "v_scale": 0.3}
_OPERANDS = ("k", "v", *CACHES, "slots")


def cache_dtypes(spec: KernelSpec, dtype: torch.dtype) -> list[str]:
    """The values of the option `cache_dtype` that lead to this kernel."""
    names = ["same"] if dtype in FP8_MAX else ["same", "fp8", "fp8-fnuz"]
    accepted = spec.traits.get("conversion", formats.CONVERSIONS)
    caches = {name: dtype if name == "same" else dtype_option(name) for name in names}
    return [name for name, cache in caches.items() if formats.traits(dtype, cache)["conversion"] in accepted]


def label(layout: layouts.Layout) -> str:
    return layout.__name__.replace("_", " ")


def every_option(cache_dtype: str) -> dict[str, Any]:
    scales = {} if cache_dtype == "same" else SCALES | {"tensor_scales": True}
    return {"cache_dtype": cache_dtype, "page_size": 3, "slots": "skipped", **scales}


def stream_cases(base: Params, options: Params, suffix: str = "") -> Iterator[Case]:
    yield Case(base, options, name=f"side stream{suffix}", run=on_side_stream)
    yield Case(base, options, name=f"CUDA graph{suffix}", run=in_cuda_graph)


def far_cases(base: Params, options: Params, ranks: dict[str, int], suffix: str = "") -> Iterator[Case]:
    """Offsets past 2^31 in each axis of each named tensor."""
    for name, rank in ranks.items():
        for axis in range(rank):
            yield Case(
                base, options, name=f"past 2^31 in {name} axis {axis}{suffix}", layouts={name: layouts.far(axis)}
            )


def store_cases(base: Params, cache_dtype: str, main: bool, platform: PlatformInfo) -> Iterator[Case]:
    """`base` may have as few as two tokens. Special values and the kinds of slot take six."""

    def case(name: str, placed: dict[str, layouts.Layout] | None = None, **options: Any) -> Case:
        needs_six = "slots" in options or options.get("values") == "special"
        shape = {**base, "tokens": max(base["tokens"], 6)} if needs_six else base
        return Case(shape, {"cache_dtype": cache_dtype} | options, name=name + suffix, layouts=placed or {})

    suffix, every = f", {cache_dtype} cache", every_option(cache_dtype)
    guarded: dict[str, layouts.Layout] = dict.fromkeys(_OPERANDS, layouts.padded)
    yield case("every store option", guarded, **every, v_head_dim=40)
    if cache_dtype != "same":
        yield case("overflow", None, values="huge", **SCALES)
    if main or not platform.is_cpu:
        yield case("special values", values="special")
    if not main:
        return
    yield case("pages of 7", page_size=7)
    yield case("wider values", v_head_dim=160)
    yield case("skipped int32 slots", guarded, slots="skipped", index_dtype="int32")
    yield case("no valid slot", guarded, slots="all skipped")
    yield case("repeated slots", slots="repeated")
    yield case("unlike caches", {"k_cache": layouts.heads_first, "v_cache": layouts.strided}, page_size=4)
    if cache_dtype != "same":
        for name, scale in SCALES.items():
            yield case(f"{name} alone", None, **{name: scale})
            yield case(f"{name} alone, as a tensor", None, **{name: scale}, tensor_scales=True)
    for layout in (layouts.strided,) if platform.is_cpu else layouts.AWKWARD:
        placed: dict[str, layouts.Layout] = dict.fromkeys(SCALES, layouts.misaligned)
        placed |= dict.fromkeys(_OPERANDS, layout)
        yield case(label(layout), placed, **every)
    if platform.is_cpu:
        return
    for page_size in 2, 5, 16, 64, 100, 256:
        yield case(f"pages of {page_size}", guarded, page_size=page_size)
    # The first token goes to the last slot, where an int32 slot times a stride overflows.
    reaching = every | {"slots": "scattered", "index_dtype": "int32"}
    ranks = {"v": 3, "k_cache": 4, "v_cache": 4, "slots": 1}
    yield from far_cases(base, reaching, ranks, suffix)
    yield from far_cases(base, reaching | {"page_size": 1}, {"k_cache": 1}, f", slot-major{suffix}")
    yield from stream_cases(base, every, suffix)


def _cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    def shape(*size: int) -> Params:
        return dict(zip(KEYS, size, strict=True))

    base, main = shape(2, 3, 64) if platform.is_cpu else shape(67, 3, 128), is_main(spec, signature)
    for cache_dtype in cache_dtypes(spec, main_dtype(signature)):
        yield from store_cases(base, cache_dtype, main, platform)
        if not main:
            continue
        plain, suffix = {"cache_dtype": cache_dtype}, f", {cache_dtype} cache"
        yield Case(base, plain | {"enable_pdl": True}, name=f"pdl{suffix}")
        yield Case(base, plain, name=f"broadcast{suffix}", layouts=dict.fromkeys("kv", layouts.broadcast))
        # One long head is what the op makes of operands without an axis of heads.
        sizes = [(2, 1, 1), (2, 5, 80), (2, 1, 576), (1, 1, 5120)]
        if not platform.is_cpu:
            sizes += [(33, 2, 96), (33, 10, 100), (33, 40, 128), (33, 71, 64), (33, 4, 256), (70001, 1, 8)]
            yield from far_cases(base, plain, {"k": 3}, suffix)
        yield from (Case(shape(*size), plain, name=f"sizes{suffix}") for size in sizes)


def with_features(
    cases: Callable[[KernelSpec, FormatSignature, PlatformInfo], Iterator[Case]],
) -> Callable[..., list[Case]]:
    """A definition's `hazards`: the cases whose options the kernel declares."""
    return lambda spec, *rest: [case for case in cases(spec, *rest) if pdl_features(case.params) <= spec.features]


hazards = with_features(_cases)
