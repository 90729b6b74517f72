"""`kvcache.store_kv_cache`. Its options, inputs, bound and edge cases also serve the store that is fused into RoPE.

A store is defined to the bit. Where its input is only known to lie in an interval, so does what it stores, because
dividing by a positive scale, saturating and rounding all keep the order of values.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import is_main, main_dtype
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    Shapes,
    dtype_name,
    dtype_option,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    define,
    flag_option,
    integer_option,
    pdl_features,
    positive_option,
    with_features,
)
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32, round_to_fp8
from tokenspeed_kernel.numerics.quantization.fp8 import VALUES, QuantizationInputGenerator, to_fp8
from tokenspeed_kernel.numerics.runners import stream_cases
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.kvcache.formats import CACHE_MAX, Scale
from tokenspeed_kernel.ops.kvcache.store import STORE
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

KEYS = ("tokens", "num_kv_heads", "head_dim")
SLOTS = ("scattered", "skipped", "all skipped", "repeated")
COMMON_OPTIONS = ("values", "index_dtype", "tensor_scales", "enable_pdl")
STORE_OPTIONS = ("cache_dtype", "page_size", "v_head_dim", "slots", "k_scale", "v_scale")
_INDEX_DTYPES = {"int64": torch.int64, "int32": torch.int32}
_CACHE_DTYPES = ("same", "fp8", "fp8-fnuz", "e5m2")
CACHES = ("k_cache", "v_cache")
# Many 16-bit values over 7 / 32 are exact ties, which a multiplication by the reciprocal misses. 0.3 is no float32.
SCALES = {"k_scale": 7 / 32, "v_scale": 0.3}
_OPERANDS = ("k", "v", *CACHES, "slots")

Interval = tuple[torch.Tensor, torch.Tensor]


@attrs.frozen
class CommonOptions:
    values: str
    index_dtype: torch.dtype
    tensor_scales: bool
    enable_pdl: bool


@attrs.frozen
class StoreOptions:
    cache_dtype: torch.dtype
    page_size: int
    v_head_dim: int
    slots: str
    k_scale: float | None
    v_scale: float | None


def common_options(params: Params) -> CommonOptions:
    return CommonOptions(
        choice("values", params.get("values", "normal"), VALUES),
        _INDEX_DTYPES[choice("index_dtype", params.get("index_dtype", "int64"), tuple(_INDEX_DTYPES))],
        flag_option(params, "tensor_scales"),
        flag_option(params, "enable_pdl"),
    )


def store_options(params: Params, dtype: torch.dtype, head_dim: int) -> StoreOptions:
    """FP8 sources are always copied, whatever the `cache_dtype`."""
    name = choice("cache_dtype", params.get("cache_dtype", "same"), _CACHE_DTYPES)
    cache_dtype = dtype if name == "same" or dtype in FP8_MAX else dtype_option(name)
    scales = positive_option(params, "k_scale"), positive_option(params, "v_scale")
    if cache_dtype == dtype and scales != (None, None):
        raise ValueError("shape entries 'k_scale' and 'v_scale' need a conversion: give cache_dtype=fp8")
    return StoreOptions(
        cache_dtype,
        integer_option(params, "page_size", least=1),
        sizes(params, "v_head_dim")[0] if "v_head_dim" in params else head_dim,
        choice("slots", params.get("slots", "scattered"), SLOTS),
        *scales,
    )


def dimensions(params: Params) -> tuple[int, ...]:
    common_options(params)
    return sizes(params, *KEYS, options=(*COMMON_OPTIONS, *STORE_OPTIONS, "head_scales"))


def _scales_by_head(params: Params) -> list[str]:
    return [name for name in SCALES if flag_option(params, "head_scales") and params.get(name) is not None]


def _divisor(scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    """[heads or 1, 1], in float32."""
    if isinstance(scale, torch.Tensor):
        return scale.float().reshape(-1, 1)
    return torch.full((1, 1), scale, dtype=torch.float32, device=device)


class StoreInputGenerator(QuantizationInputGenerator):
    """Shape keys `tokens`, `num_kv_heads` and `head_dim`, and the options in `COMMON_OPTIONS` and `STORE_OPTIONS`.

    With `head_scales`, each scale that is given differs from head to head.
    """

    def generate(self, **shape: Any) -> Inputs:
        tokens, heads, head_dim = dimensions(shape)
        common, store = common_options(shape), store_options(shape, self.dtype, head_dim)
        k = self.heads(tokens, heads, head_dim, common, store.cache_dtype)
        inputs = {"k": k} | self.store(k, common, store) | self.hints(shape)
        for name in _scales_by_head(shape):
            inputs[name] = shape[name] * (torch.arange(heads, dtype=torch.float32, device=self.device) / 2 + 1)
        return inputs

    def heads(self, tokens: int, heads: int, size: int, common: CommonOptions, target: torch.dtype) -> torch.Tensor:
        """Values whose special ones are those of `target`, if that is an FP8 type."""
        fp8 = target if target in CACHE_MAX else torch.float8_e4m3fn
        return self.matrix(tokens, heads * size, common.values, fp8).view(tokens, heads, size)

    def store(self, k: torch.Tensor, common: CommonOptions, store: StoreOptions) -> Inputs:
        """Everything that storing `k` takes. The caches start out poisoned, and have slots to spare."""
        tokens, heads, head_dim = k.shape
        pages = max(ceil_div(tokens + 5, store.page_size), 3)
        k_cache, v_cache = (
            poison(k.new_empty((pages, store.page_size, heads, size), dtype=store.cache_dtype))
            for size in (head_dim, store.v_head_dim)
        )
        return {
            "v": self.heads(tokens, heads, store.v_head_dim, common, store.cache_dtype),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "slots": self._slots(tokens, pages * store.page_size, store.slots, common.index_dtype),
            "k_scale": self.scale(store.k_scale, common),
            "v_scale": self.scale(store.v_scale, common),
        }

    def scale(self, value: float | None, common: CommonOptions) -> Scale:
        if value is None:
            return None
        return (
            torch.full((1,), value, dtype=torch.float32, device=self.device) if common.tensor_scales else float(value)
        )

    def indices(self, count: int, limit: int) -> torch.Tensor:
        """Different numbers below `limit` in a random order, of which the first is the largest and the last is 0."""
        inner = 1 + self.uniform(limit - 2).argsort()[: max(count - 2, 0)]
        return torch.cat([inner.new_full((1,), limit - 1), inner, inner.new_zeros(1)])[:count]

    def _slots(self, tokens: int, limit: int, pattern: str, dtype: torch.dtype) -> torch.Tensor:
        slots, turn = self.indices(tokens, limit), torch.arange(tokens, device=self.device) % 6
        if pattern == "repeated":  # As the padding rows of a graph, which all point at one dummy slot.
            slots = slots.where(turn % 2 == 1, slots[0])
        elif pattern != "scattered":
            # Each would be a slot of the cache if it were clamped, counted from the end or cut to 32 bits.
            wide = slots + 2**32 if dtype == torch.int64 else slots + limit
            choices = torch.full_like(slots, -1), torch.full_like(slots, limit), slots - limit, wide
            outside = torch.stack(choices).gather(0, turn[None] % 4)[0]
            slots = outside if pattern == "all skipped" else slots.where(turn >= 4, outside)
        return slots.to(dtype)


@reference_kernel(
    "kvcache.store_kv_cache",
    name="torch_store_kv_cache",
    formats=[formats.signature(dtype) for dtype in (*FLOAT_DTYPES, *FP8_MAX)],
    features=formats.FEATURES,
    tags={"determinism", "portability"},
)
def torch_store_kv_cache(
    *,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """It reads no slot on the host, so it can be captured in a graph."""
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    valid = (slots >= 0) & (slots < pages * page_size)
    # Dropping a token would need the count on the host. It repeats a valid token's write instead, and if there is
    # none, every token writes back what slot 0 holds.
    tokens = torch.arange(len(slots), device=slots.device).where(valid, valid.int().argmax())
    any_valid = valid.any()
    slots = slots[tokens] * any_valid
    for x, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if x.dtype != cache.dtype:
            x = to_fp8(x.float() if scale is None else x.float() / _divisor(scale, x.device), cache.dtype)
        stored = bits(cache)
        stored[slots // page_size, slots % page_size] = bits(x)[tokens].where(any_valid, stored[0, 0])


def within(low: torch.Tensor, high: torch.Tensor) -> Tolerance:
    """For a result that may be anything from `low` to `high`, as the expected one is."""
    return Tolerance(finite_part(high.double() - low.double()), 0.0, match_nonfinite=True)


def _stored(inputs: Inputs, name: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots that are written, and their float64 values."""
    cache, scale, slots = inputs[f"{name}_cache"], inputs[f"{name}_scale"], inputs["slots"].long()
    values = x.double()
    if scale is not None:
        values = divide_in_fp32(values, _divisor(scale, x.device))
    if cache.dtype != x.dtype:
        values = round_to_fp8(values, cache.dtype)
    inside = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    return slots[inside], values[inside]


def evaluate_store(inputs: Inputs) -> None:
    for name in "kv":
        cache = inputs[f"{name}_cache"]
        slots, values = _stored(inputs, name, inputs[name])
        bits(cache)[slots // cache.shape[1], slots % cache.shape[1]] = bits(values.float().to(cache.dtype))


def cache_tolerance(inputs: Inputs, name: str, source: Interval) -> Tolerance:
    """Of the cache for `name`, "k" or "v". A slot that several tokens name may hold any of them."""
    cache, ends = inputs[f"{name}_cache"], []
    for x, reduction in zip(source, ("amin", "amax"), strict=True):
        slots, values = _stored(inputs, name, x)
        end = values.new_zeros(cache.shape).flatten(0, 1)
        end.scatter_reduce_(0, slots[:, None, None].expand_as(values), values, reduction, include_self=False)
        ends.append(end.view(cache.shape))
    return within(*ends)


def _tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    return tuple(cache_tolerance(inputs, name, (inputs[name], inputs[name])) for name in "kv")


def cache_dtypes(spec: KernelSpec, dtype: torch.dtype) -> list[str]:
    """The values of the option `cache_dtype` that lead to this kernel, but for e5m2, which takes a feature."""
    names = ["same"] if dtype in FP8_MAX else [name for name in _CACHE_DTYPES if name != "e5m2"]
    accepted = spec.traits.get("conversion", formats.CONVERSIONS)
    caches = {name: dtype if name == "same" else dtype_option(name) for name in names}
    return [name for name, cache in caches.items() if formats.conversion(dtype, cache) in accepted]


def label(layout: layouts.Layout) -> str:
    return layout.__name__.replace("_", " ")


def every_option(cache_dtype: str) -> dict[str, Any]:
    scales = {} if cache_dtype == "same" else SCALES | {"tensor_scales": True}
    return {"cache_dtype": cache_dtype, "page_size": 3, "slots": "skipped", **scales}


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


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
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
    yield from _feature_cases(spec, signature, platform)


def _feature_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    """An e5m2 cache, and scales for each head. Eleven heads of 128 make two tiles, of which one is partial."""
    dtype, base = main_dtype(signature), dict(zip(KEYS, (6, 11, 128), strict=True))
    converted = [name for name in cache_dtypes(spec, dtype) if name != "same"]
    if "e5m2_cache" in spec.features and dtype in FLOAT_DTYPES and "e5m2" in spec.traits.get("conversion", ["e5m2"]):
        converted.append("e5m2")
        yield Case(base, {"cache_dtype": "e5m2", "values": "special"}, name="special values, e5m2 cache")
        yield Case(base, {"cache_dtype": "e5m2", "values": "huge", **SCALES}, name="overflow, e5m2 cache")
    for name in converted if "head_scales" in spec.features and is_main(spec, signature) else ():
        guarded: dict[str, layouts.Layout] = dict.fromkeys((*_OPERANDS, *SCALES), layouts.padded)
        yield Case(base, every_option(name) | {"head_scales": True}, name=f"head scales, {name} cache", layouts=guarded)


def cache_keys(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """A definition's `keys_for`. A class from an older shape capture has no options."""
    conversion = str(call.get("conversion", "none"))
    return {"cache_dtype": "same" if conversion == "none" else conversion.replace("_", "-")}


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


def _problem(signature: FormatSignature, params: Params) -> Problem:
    (tokens, heads, head_dim), dtype = dimensions(params), main_dtype(signature)
    store = store_options(params, dtype, head_dim)
    k = meta((tokens, heads, head_dim), dtype)
    v, k_cache, v_cache, slots = meta_store(k, store)
    scales = dict.fromkeys(_scales_by_head(params), meta((heads,), torch.float32))
    return STORE.problem(k_src=k, v_src=v, k_dst=k_cache, v_dst=v_cache, loc=slots, **scales)


def meta_store(k: torch.Tensor, store: StoreOptions) -> tuple[torch.Tensor, ...]:
    """For `Op.problem`: the values, both caches and the slots that go with these keys."""
    tokens, heads, head_dim = k.shape
    caches = [meta((1, store.page_size, heads, size), store.cache_dtype) for size in (head_dim, store.v_head_dim)]
    return meta((tokens, heads, store.v_head_dim), k.dtype), *caches, meta((tokens,), torch.int64)


def named_formats(platform: PlatformInfo) -> dict[str, FormatSignature]:
    named = {dtype_name(dtype): formats.signature(dtype) for dtype in FLOAT_DTYPES}
    return named | {"fp8": formats.signature(platform_fp8(platform))}


_PAGED_KEYS = (*KEYS, "page_size")
_STANDARD = sized(
    [(1, 8, 128, 1), (64, 8, 128, 64), (2051, 4, 64, 16)], [(1, 8, 128, 1), (3, 2, 64, 16)], keys=_PAGED_KEYS
)
_TIMING = sized(
    [(1, 8, 128, 64), (64, 8, 128, 64), (8192, 8, 128, 64)],
    cpu=[(1, 8, 128, 64), (128, 8, 128, 64)],
    interpreter=[(1, 2, 64, 16), (4, 2, 64, 16)],
    keys=_PAGED_KEYS,
)

define(
    STORE.id,
    generator=StoreInputGenerator,
    tolerance=_tolerance,
    standard_shapes=with_caches(_STANDARD, None, "fp8"),
    timing_shapes=with_caches(_TIMING, "same", "fp8"),
    hazards=with_features(_edge_cases),
    formats=named_formats,
    problem=_problem,
    keys_for=cache_keys,
    features=lambda params: pdl_features(params) | _problem(formats.signature(torch.bfloat16), params).features,
    cost=_cost,
    writes=frozenset(CACHES),
    evaluate=evaluate_store,
)
