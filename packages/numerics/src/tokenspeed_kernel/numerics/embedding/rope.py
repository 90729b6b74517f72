"""`embedding.rope`, with or without its fused KV store. `common` explains the bound."""

import functools
from collections.abc import Callable, Iterator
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
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.embedding.common import (
    HEAD_KEYS,
    LOOKUP,
    ROTATION_OPTIONS,
    Rotation,
    RotationInputGenerator,
    keys_for,
    meta_lookup,
    named_case,
    outside_the_table,
    rotation_cases,
    rotation_cost,
    rotation_options,
)
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.numerics.harness.options import (
    define,
    flag_option,
    with_features,
)
from tokenspeed_kernel.numerics.kvcache.store_kv_cache import (
    CACHES,
    STORE_OPTIONS,
    Interval,
    StoreOptions,
    cache_dtypes,
    cache_tolerance,
    evaluate_store,
    every_option,
    far_cases,
    label,
    meta_store,
    store_bytes,
    store_cases,
    store_options,
    torch_store_kv_cache,
    with_caches,
    within,
)
from tokenspeed_kernel.numerics.rotation import angles_at, narrow, rotate, rotate_exactly
from tokenspeed_kernel.numerics.runners import KernelFault, stream_cases
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.rope import ROPE
from tokenspeed_kernel.ops.kvcache.formats import Scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_ROPE_KEYS = (*HEAD_KEYS, "head_size")
_APART = {"q_out": True, "k_out": True}
_UNCHANGED = Tolerance(0.0, 0.0, match_nonfinite=True)


@attrs.frozen
class Rope:
    rotation: Rotation
    head_size: int
    q_out: bool
    k_out: bool
    store: StoreOptions | None


def _parse_rope(params: Params, dtype: torch.dtype) -> Rope:
    """In place unless `q_out` or `k_out` is set, and with the fused store if `cache_dtype` is given."""
    store = STORE_OPTIONS if "cache_dtype" in params else ("cache_dtype",)
    *_, head_size = sizes(params, *_ROPE_KEYS, options=(*ROTATION_OPTIONS, *store, "rotary_dim", "q_out", "k_out"))
    rotary_dim = sizes(params, "rotary_dim")[0] if "rotary_dim" in params else head_size
    if rotary_dim > head_size:
        raise ValueError(f"shape entry 'rotary_dim' must be at most head_size={head_size}, got {rotary_dim}")
    return Rope(
        rotation_options(params, rotary_dim),
        head_size,
        flag_option(params, "q_out"),
        flag_option(params, "k_out"),
        store_options(params, dtype, head_size) if "cache_dtype" in params else None,
    )


class RopeInputGenerator(RotationInputGenerator):
    """Shape keys `tokens`, `num_q_heads`, `num_kv_heads` and `head_size`, and the options of `_parse_rope`."""

    def generate(self, **shape: Any) -> Inputs:
        problem = _parse_rope(shape, self.dtype)
        rotation, store = problem.rotation, problem.store
        q, k = (
            self.heads(rotation.tokens, heads, problem.head_size, rotation.common, self.dtype)
            for heads in (rotation.q_heads, rotation.k_heads)
        )
        inputs = self.lookup(rotation) | self.hints(shape) | {"q": q, "k": k}
        inputs["q_out"] = poison(torch.empty_like(q)) if problem.q_out else None
        inputs["k_out"] = poison(torch.empty_like(k)) if problem.k_out else None
        if store is None:
            return inputs | dict.fromkeys(("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale"))
        return inputs | self.store(k, rotation.common, store)


def _prepare(inputs: Inputs, spec: object) -> Inputs:
    """A generator leaves an output None for in place, as copying and laying out inputs would part it from its input."""
    return inputs | {f"{name}_out": inputs[name] for name in "qk" if inputs[f"{name}_out"] is None}


@reference_kernel(
    "embedding.rope",
    name="torch_rope",
    formats=[formats.signature(dtype) for dtype in FLOAT_DTYPES],
    tags={"determinism", "portability"},
)
def torch_rope(
    *,
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    v: torch.Tensor | None = None,
    k_cache: torch.Tensor | None = None,
    v_cache: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    (cos, sin), rotary_dim = angles_at(cos_sin_cache, positions), cos_sin_cache.shape[1]
    for x, out in (q, q_out), (k, k_out):
        out[..., :rotary_dim] = rotate(x[..., :rotary_dim], cos, sin, is_neox)
        if out is not x:
            out[..., rotary_dim:] = x[..., rotary_dim:]
    if v is not None and k_cache is not None and v_cache is not None and slots is not None:
        torch_store_kv_cache(
            k=k_out, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=k_scale, v_scale=v_scale
        )
    return q_out, k_out


def _evaluate_rope(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    for name in "qk":
        inputs[f"{name}_out"].copy_(narrow(rotate_exactly(inputs[name], inputs, 0)[0], inputs[name].dtype))
    if inputs["v"] is not None:
        evaluate_store(inputs | {"k": inputs["k_out"]})
    return inputs["q_out"], inputs["k_out"]


def _rope_tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    """For the two results, and then for q, k, q_out, k_out and any caches as the call leaves them."""
    intervals: dict[str, Interval] = {}
    for name in "qk":
        truth, error = rotate_exactly(inputs[name], inputs, 2)
        intervals[name] = narrow(truth - error, inputs[name].dtype), narrow(truth + error, inputs[name].dtype)
    results = [within(*interval) for interval in intervals.values()]
    in_place = [inputs[f"{name}_out"] is None or inputs[f"{name}_out"] is inputs[name] for name in "qk"]
    sources = [result if written else _UNCHANGED for result, written in zip(results, in_place, strict=True)]
    if inputs["v"] is None:
        return *results, *sources, *results
    k_cache = cache_tolerance(inputs, "k", intervals["k"])
    return *results, *sources, *results, k_cache, cache_tolerance(inputs, "v", (inputs["v"], inputs["v"]))


def _stores_what_it_returns(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Next to a tie the bound lets a key round either way, but it must round the same way in both places."""
    result = kernel(**inputs)
    caches = {name: poison(torch.empty_like(inputs[name])) for name in CACHES}
    evaluate_store(inputs | caches | {"k": result[1]})
    if not torch.equal(bits(caches["k_cache"]), bits(inputs["k_cache"])):
        raise KernelFault("stored other keys than those that it returned")
    return result


def _rope_shape(tokens: int, q_heads: int, k_heads: int, size: int, rotary_dim: int | None = None) -> Params:
    shape = dict(zip(_ROPE_KEYS, (tokens, q_heads, k_heads, size), strict=True))
    return shape | {"rotary_dim": rotary_dim} if rotary_dim else shape


def _plain_rope_cases(spec: KernelSpec, main: bool, platform: PlatformInfo, plain: Params) -> Iterator[Case]:
    """The rotation's own cases, with the store that `plain` asks for, if any."""

    suffix = f", {plain['cache_dtype']} cache" if plain else ""
    case, operands = functools.partial(named_case, plain, suffix), ("q", "k", *_APART, *LOOKUP)
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base, partial = _rope_shape(tokens, 6, 3, 128), _rope_shape(tokens, 6, 3, 96, 64)
    every = {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(partial, "columns of a projection", dict.fromkeys(operands, layouts.padded))
    yield case(partial, "every option", dict.fromkeys(operands, layouts.strided), **every, **_APART)
    yield case(base, "huge values", values="huge")
    if not main:
        return
    yield case(_rope_shape(6, 2, 1, 64), "special values", values="special")
    yield from rotation_cases(spec, platform, base, plain, _APART, suffix)
    for name in _APART:
        yield case(partial, f"{name} alone", None, **{name: True})
    yield case(partial, "broadcast", dict.fromkeys(("q", "k", "positions"), layouts.broadcast), **_APART)
    yield case(base, "unlike strides", {"q": layouts.heads_first, "k": layouts.transposed}, k_out=True)
    yield from outside_the_table(partial, plain, platform, suffix)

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
        yield case(base, label(layout), dict.fromkeys(operands, layout))
        yield case(partial, f"{label(layout)}, every option", dict.fromkeys(operands, layout), **every, **_APART)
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
            yield from outside_the_table(_rope_shape(tokens, 3, 3, 96, 64), stored, platform, suffix)
            yield Case(_rope_shape(70001, 1, 1, 32), stored, name=f"many tokens{suffix}")


def _rope_problem(signature: FormatSignature, params: Params) -> Problem:
    dtype = main_dtype(signature)
    rope = _parse_rope(params, dtype)
    rotation, size = rope.rotation, rope.head_size
    q, k = (meta((rotation.tokens, heads, size), dtype) for heads in (rotation.q_heads, rotation.k_heads))
    call = meta_lookup(rotation) | {"q": q, "k": k, "head_size": size}
    call["q_rope_out"] = meta(q.shape, dtype) if rope.q_out else None
    call["k_rope_out"] = meta(k.shape, dtype) if rope.k_out else None
    if rope.store is not None:
        call["value"], call["k_buffer"], call["v_buffer"], call["cache_loc"] = meta_store(k, rope.store)
    return ROPE.problem(**call)


def _rope_cost(signature: FormatSignature, params: Params) -> Cost:
    """In place, the channels that do not turn are not written, and only a store reads them."""
    dtype = main_dtype(signature)
    problem = _parse_rope(params, dtype)
    rotation, size, store = problem.rotation, problem.head_size, problem.store
    moved = store_bytes(rotation.tokens, rotation.k_heads, size, dtype, store) if store else {}
    for name, heads, apart in ("q", rotation.q_heads, problem.q_out), ("k", rotation.k_heads, problem.k_out):
        per_channel, written = rotation.tokens * heads * dtype.itemsize, size if apart else rotation.rotary_dim
        moved[name] = per_channel * (size if store and name == "k" else written)
        moved[f"{name}_out"] = per_channel * written
    return rotation_cost(rotation, moved)


_ROPE_STANDARD = sized([(1, 32, 8, 128), (64, 32, 8, 128), (2051, 14, 2, 64)], [(2, 4, 2, 64)], keys=_ROPE_KEYS)
_ROPE_TIMING = sized(
    [(tokens, 32, 8, 128) for tokens in (1, 64, 8192)],
    [(tokens, 32, 8, 128) for tokens in (1, 128)],
    [(tokens, 4, 2, 64) for tokens in (1, 4)],
    keys=_ROPE_KEYS,
)

define(
    ROPE.id,
    formats.signature,
    generator=RopeInputGenerator,
    tolerance=_rope_tolerance,
    standard_shapes=with_caches(_ROPE_STANDARD, None, "same", "fp8"),
    timing_shapes=with_caches(_ROPE_TIMING, None, "same", "fp8"),
    hazards=with_features(_rope_cases),
    problem=_rope_problem,
    keys_for=keys_for,
    cost=_rope_cost,
    writes=frozenset({"q", "k", "q_out", "k_out", *CACHES}),
    prepare=_prepare,
    evaluate=_evaluate_rope,
)
