"""`embedding.rope`, with or without its fused KV store, and `embedding.rope_mla`.

`a * cos - b * sin` in fp32 rounds two products and a sum, each by at most 2^-24 of itself. So it is within 2^-23 of
`|a * cos| + |b * sin|` from the truth. Rounding keeps the order of values, so the output lies between the roundings of
that interval's ends. For a 16-bit or FP8 output they are the same number except next to a tie.

A token whose position is outside the table gets NaN in its rotary channels.
"""

import functools
import math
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
    copied_keys,
    define,
    flag_option,
    integer_option,
    positive_option,
    with_features,
)
from tokenspeed_kernel.numerics.kvcache.store_kv_cache import (
    CACHES,
    COMMON_OPTIONS,
    STORE_OPTIONS,
    CommonOptions,
    Interval,
    StoreInputGenerator,
    StoreOptions,
    cache_dtypes,
    cache_keys,
    cache_tolerance,
    common_options,
    evaluate_store,
    every_option,
    far_cases,
    label,
    meta_store,
    platform_fp8,
    store_bytes,
    store_cases,
    store_options,
    torch_store_kv_cache,
    with_caches,
    within,
)
from tokenspeed_kernel.numerics.quantization.exact import round_to_fp8
from tokenspeed_kernel.numerics.quantization.fp8 import to_fp8
from tokenspeed_kernel.numerics.rotation import angles_at, narrow, rotate, rotate_exactly
from tokenspeed_kernel.numerics.runners import KernelFault, batch_invariant, stream_cases
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.rope import ROPE
from tokenspeed_kernel.ops.embedding.rope_mla import ROPE_MLA
from tokenspeed_kernel.ops.kvcache.formats import Scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_HEAD_KEYS = ("tokens", "num_q_heads", "num_kv_heads")
_ROTATION_OPTIONS = (*COMMON_OPTIONS, "is_neox", "table_dtype", "max_positions", "positions")
_LOOKUP = {"positions": 1, "cos_sin_cache": 2}
_PARTS = ("q_rope", "k_rope", "q_nope", "k_nope")
_MLA_OUTPUTS = tuple(f"{name}_out" for name in _PARTS)
_BY_TOKEN = dict.fromkeys(("positions", "q", "k", "q_out", "k_out", "v", "slots", *_PARTS, *_MLA_OUTPUTS), 0)


@attrs.frozen
class Rotation:
    """What both ops have."""

    tokens: int
    q_heads: int
    k_heads: int
    rotary_dim: int
    is_neox: bool
    table_dtype: torch.dtype
    max_positions: int
    positions: str
    common: CommonOptions


def _rotation_options(params: Params, rotary_dim: int) -> Rotation:
    tokens, q_heads, k_heads = sizes(params, *_HEAD_KEYS)
    if rotary_dim % 2:
        raise ValueError(f"the number of rotary channels must be even, got {rotary_dim}")
    return Rotation(
        tokens,
        q_heads,
        k_heads,
        rotary_dim,
        flag_option(params, "is_neox") or "is_neox" not in params,
        choice("table_dtype", dtype_option(params.get("table_dtype", "fp32")), FLOAT_DTYPES),
        integer_option(params, "max_positions", least=tokens + 3),
        choice("positions", params.get("positions", "inside"), ("inside", "outside")),
        common_options(params),
    )


class _RotationInputGenerator(StoreInputGenerator):
    def lookup(self, rotation: Rotation) -> Inputs:
        """Every angle is random. A model's slow channels hardly turn, which would hide a wrong pair or sign."""
        rows = rotation.max_positions
        angles = self.uniform(rows, rotation.rotary_dim // 2) * 2 * math.pi
        positions = self.indices(rotation.tokens, rows)
        if rotation.positions == "outside":
            limits = torch.iinfo(rotation.common.index_dtype)
            # Each would be a row of the table if it were clamped, counted from the end or cut to 32 bits.
            positions[3::7] += 2**32 if limits.bits == 64 else rows
            positions[::7], positions[1::7], positions[4::7], positions[5::7] = -1, rows, limits.min, limits.max
        return {
            "positions": positions.to(rotation.common.index_dtype),
            "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], dim=1).to(rotation.table_dtype),
            "is_neox": rotation.is_neox,
        }


def _case(plain: Params, suffix: str, shape: Params, name: str, placed: Params | None = None, **options: Any) -> Case:
    return Case(shape, {**plain, **options}, name=name + suffix, layouts=placed or {})


def _outside_the_table(shape: Params, plain: Params, platform: PlatformInfo, suffix: str) -> Iterator[Case]:
    """Such a token gets NaN in its rotary channels, and in their copy in a cache. Seven tokens hold every kind."""
    shape, options = {**shape, "tokens": max(shape["tokens"], 7)}, {**plain, "positions": "outside"}
    yield Case(shape, options, name=f"outside the table{suffix}")
    if not platform.is_cpu:
        options |= {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
        yield Case(shape, options, name=f"outside the table, every option{suffix}")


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
        run = batch_invariant(_BY_TOKEN, (1,), output_axis=0)
        yield Case(base, {**plain, **apart}, name=f"batch invariance{suffix}", run=run)
    if not platform.is_cpu:
        yield from far_cases(base, {**plain, "index_dtype": "int32"}, _LOOKUP, suffix)


def _meta_lookup(rotation: Rotation) -> dict[str, Any]:
    """For `Op.problem`."""
    table = meta((1, rotation.rotary_dim), rotation.table_dtype)
    return {"positions": meta((rotation.tokens,), torch.int64), "cos_sin_cache": table, "is_neox": rotation.is_neox}


def _rotation_cost(rotation: Rotation, moved: dict[str, int]) -> Cost:
    """Two products and a sum for each rotated channel, which is never what limits these ops."""
    channels = rotation.tokens * rotation.rotary_dim
    table = {"cos_sin_cache": channels * rotation.table_dtype.itemsize}
    return Cost(3 * channels * (rotation.q_heads + rotation.k_heads), moved | table)


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """A class from an older shape capture has no options, so none is taken for granted."""
    keys = copied_keys(call, "rotary_dim", "table_dtype", "is_neox", "quantize_dtype")
    switches = {"has_q_out": "q_out", "has_k_out": "k_out", "has_scale_q_tensor": "tensor_scales"}
    keys |= {key: True for trait, key in switches.items() if call.get(trait)}
    return keys | cache_keys(call, platform) if call.get("has_fused_kv") else keys


# embedding.rope

_ROPE_KEYS = (*_HEAD_KEYS, "head_size")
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
    *_, head_size = sizes(params, *_ROPE_KEYS, options=(*_ROTATION_OPTIONS, *store, "rotary_dim", "q_out", "k_out"))
    rotary_dim = sizes(params, "rotary_dim")[0] if "rotary_dim" in params else head_size
    if rotary_dim > head_size:
        raise ValueError(f"shape entry 'rotary_dim' must be at most head_size={head_size}, got {rotary_dim}")
    return Rope(
        _rotation_options(params, rotary_dim),
        head_size,
        flag_option(params, "q_out"),
        flag_option(params, "k_out"),
        store_options(params, dtype, head_size) if "cache_dtype" in params else None,
    )


class RopeInputGenerator(_RotationInputGenerator):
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
    case, operands = functools.partial(_case, plain, suffix), ("q", "k", *_APART, *_LOOKUP)
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base, partial = _rope_shape(tokens, 6, 3, 128), _rope_shape(tokens, 6, 3, 96, 64)
    every = {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(partial, "columns of a projection", dict.fromkeys(operands, layouts.padded))
    yield case(partial, "every option", dict.fromkeys(operands, layouts.strided), **every, **_APART)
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
            yield from _outside_the_table(_rope_shape(tokens, 3, 3, 96, 64), stored, platform, suffix)
            yield Case(_rope_shape(70001, 1, 1, 32), stored, name=f"many tokens{suffix}")


def _rope_problem(signature: FormatSignature, params: Params) -> Problem:
    dtype = main_dtype(signature)
    rope = _parse_rope(params, dtype)
    rotation, size = rope.rotation, rope.head_size
    q, k = (meta((rotation.tokens, heads, size), dtype) for heads in (rotation.q_heads, rotation.k_heads))
    call = _meta_lookup(rotation) | {"q": q, "k": k, "head_size": size}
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
    return _rotation_cost(rotation, moved)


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
    keys_for=_keys_for,
    cost=_rope_cost,
    writes=frozenset({"q", "k", "q_out", "k_out", *CACHES}),
    prepare=_prepare,
    evaluate=_evaluate_rope,
)


# embedding.rope_mla

_MLA_KEYS = (*_HEAD_KEYS, "rotary_dim", "nope_dim")


@attrs.frozen
class MlaRope:
    rotation: Rotation
    nope_dim: int
    quantize_dtype: torch.dtype
    q_scale: float
    kv_scale: float

    def shape_of(self, part: str) -> tuple[int, int, int]:
        heads = self.rotation.q_heads if part.startswith("q") else self.rotation.k_heads
        return self.rotation.tokens, heads, self.rotation.rotary_dim if part.endswith("rope") else self.nope_dim


def _parse_mla(params: Params) -> MlaRope:
    options = (*_ROTATION_OPTIONS, "quantize_dtype", "q_scale", "kv_scale")
    *_, rotary_dim, nope_dim = sizes(params, *_MLA_KEYS, options=options)
    return MlaRope(
        _rotation_options(params, rotary_dim),
        nope_dim,
        choice("quantize_dtype", dtype_option(params.get("quantize_dtype", "fp8")), tuple(FP8_MAX)),
        positive_option(params, "q_scale") or 1.0,
        positive_option(params, "kv_scale") or 1.0,
    )


class MlaRopeInputGenerator(_RotationInputGenerator):
    """Shape keys `tokens`, `num_q_heads`, `num_kv_heads`, `rotary_dim` and `nope_dim`."""

    def generate(self, **shape: Any) -> Inputs:
        problem = _parse_mla(shape)
        rotation, dtype = problem.rotation, problem.quantize_dtype
        inputs = self.lookup(rotation) | self.hints(shape)
        for name in _PARTS:
            inputs[name] = self.heads(*problem.shape_of(name), rotation.common, dtype)
        outputs = {f"{name}_out": poison(torch.empty_like(inputs[name], dtype=dtype)) for name in _PARTS}
        scales = {"q_scale": problem.q_scale, "kv_scale": problem.kv_scale}
        return inputs | outputs | {name: self.scale(scale, rotation.common) for name, scale in scales.items()}


@reference_kernel(
    "embedding.rope_mla",
    name="torch_rope_mla",
    formats=[formats.mla_signature(dtype) for dtype in FLOAT_DTYPES],
    tags={"determinism", "portability"},
)
def torch_rope_mla(
    *,
    positions: torch.Tensor,
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_scale: torch.Tensor | float,
    kv_scale: torch.Tensor | float,
    q_rope_out: torch.Tensor,
    k_rope_out: torch.Tensor,
    q_nope_out: torch.Tensor,
    k_nope_out: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    cos, sin = angles_at(cos_sin_cache, positions)
    parts = rotate(q_rope, cos, sin, is_neox), rotate(k_rope, cos, sin, is_neox), q_nope.float(), k_nope.float()
    outputs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    for part, scale, out in zip(parts, (q_scale, kv_scale) * 2, outputs, strict=True):
        out.copy_(to_fp8(part * scale, out.dtype))
    return outputs


def _scaled(inputs: Inputs, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A part times its scale, and its error. The scale rounds a rotated term a third time, wherever it comes."""
    x = inputs[name]
    scale = as_factor(inputs["q_scale" if name.startswith("q") else "kv_scale"], x.device).double()
    truth, error = rotate_exactly(x, inputs, 3) if name.endswith("rope") else (x.double(), scale.new_zeros(1))
    return truth * scale, error * scale


def _quantize(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return round_to_fp8(values.float().double(), dtype)


def _evaluate_mla(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    outputs = tuple(inputs[f"{name}_out"] for name in _PARTS)
    for name, out in zip(_PARTS, outputs, strict=True):
        out.copy_(narrow(_quantize(_scaled(inputs, name)[0], out.dtype), out.dtype))
    return outputs


def _mla_tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    """For the four results, and again for the arguments that receive them."""
    bounds = []
    for name in _PARTS:
        (truth, error), fp8 = _scaled(inputs, name), inputs[f"{name}_out"].dtype
        bounds.append(within(_quantize(truth - error, fp8), _quantize(truth + error, fp8)))
    return tuple(bounds) * 2


def _mla_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    for dtype in FP8_MAX:
        if dtype in spec.traits.get("quantize_dtype", FP8_MAX):
            yield from _mla_cases_into(dtype_name(dtype), spec, is_main(spec, signature), platform)


def _mla_cases_into(dtype: str, spec: KernelSpec, main: bool, platform: PlatformInfo) -> Iterator[Case]:
    def shape(*size: int) -> Params:
        return dict(zip(_MLA_KEYS, size, strict=True))

    plain, suffix, scales = {"quantize_dtype": dtype}, f", into {dtype}", {"q_scale": 37.3, "kv_scale": 0.3}
    case, operands = functools.partial(_case, plain, suffix), (*_PARTS, *_MLA_OUTPUTS, *_LOOKUP)
    few, tokens = (1, 2) if platform.is_cpu else (33, 67)
    base = shape(tokens, 3, 1, 64, 128) if platform.is_cpu else shape(tokens, 6, 3, 64, 128)
    every = scales | {"is_neox": False, "table_dtype": "bf16", "index_dtype": "int32"}
    yield case(base, "every option", dict.fromkeys(operands, layouts.padded), **every)
    yield case(base, "overflow", values="huge", q_scale=1000.0, kv_scale=2.0)
    if not main:
        return
    yield case(shape(6, 2, 1, 64, 256), "special values", values="special")
    yield from _rotation_cases(spec, platform, base, plain, {}, suffix)
    for name, scale in scales.items():
        yield case(base, f"{name} alone", None, **{name: scale})
    yield case(base, "tensor scales", dict.fromkeys(scales, layouts.misaligned), **scales, tensor_scales=True)
    yield case(base, "broadcast", dict.fromkeys((*_PARTS, "positions"), layouts.broadcast))
    yield case(base, "unlike strides", {"q_nope": layouts.heads_first, "k_rope_out": layouts.strided})
    yield from _outside_the_table(base, plain, platform, suffix)
    for layout in (layouts.strided,) if platform.is_cpu else layouts.AWKWARD:
        yield case(base, label(layout), dict.fromkeys(operands, layout), **every)
    sizes = [(5, 5, 32, 96), (3, 2, 6, 7), (1, 1, 2, 1)]
    if not platform.is_cpu:
        sizes += [(128, 1, 64, 512), (128, 128, 64, 128), (40, 1, 32, 256), (20, 20, 64, 192), (7, 1, 96, 80)]
    yield from (case(shape(few, *size), "sizes", is_neox=index % 2 == 0) for index, size in enumerate(sizes))
    if platform.is_cpu:
        return
    yield case(shape(70001, 1, 1, 32, 16), "many tokens")
    yield from far_cases(base, plain, dict.fromkeys((*_PARTS, *_MLA_OUTPUTS), 3), suffix)
    yield from stream_cases(base, plain | every, suffix)
    yield from stream_cases(base, plain | scales | {"tensor_scales": True}, f", tensor scales{suffix}")


def _mla_problem(signature: FormatSignature, params: Params) -> Problem:
    rope = _parse_mla(params)
    call = _meta_lookup(rope.rotation) | {name: meta(rope.shape_of(name), main_dtype(signature)) for name in _PARTS}
    if rope.rotation.common.tensor_scales:
        call["quant_scale_q"] = call["quant_scale_kv"] = meta((1,), torch.float32)
    return ROPE_MLA.problem(**call, quantize_dtype=rope.quantize_dtype)


def _mla_cost(signature: FormatSignature, params: Params) -> Cost:
    problem = _parse_mla(params)
    moved: dict[str, int] = {}
    rotation = problem.rotation
    for name, heads in ("q", rotation.q_heads), ("k", rotation.k_heads):
        elements = rotation.tokens * heads * (rotation.rotary_dim + problem.nope_dim)
        moved |= {name: elements * main_dtype(signature).itemsize, f"{name}_out": elements}
    return _rotation_cost(rotation, moved)


def _into_platform_fp8(shapes: Shapes) -> Shapes:
    return lambda platform: [s | {"quantize_dtype": dtype_name(platform_fp8(platform))} for s in shapes(platform)]


_MLA_STANDARD = sized(
    [(1, 16, 1, 64, 512), (64, 128, 1, 64, 512), (515, 16, 16, 64, 128)], [(2, 4, 1, 64, 512)], keys=_MLA_KEYS
)
_MLA_TIMING = sized(
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64, 4096)],
    [(tokens, 16, 1, 64, 512) for tokens in (1, 64)],
    [(tokens, 2, 1, 64, 128) for tokens in (1, 4)],
    keys=_MLA_KEYS,
)

define(
    ROPE_MLA.id,
    formats.mla_signature,
    generator=MlaRopeInputGenerator,
    tolerance=_mla_tolerance,
    standard_shapes=_into_platform_fp8(_MLA_STANDARD),
    timing_shapes=_into_platform_fp8(_MLA_TIMING),
    hazards=with_features(_mla_cases),
    problem=_mla_problem,
    keys_for=_keys_for,
    cost=_mla_cost,
    writes=frozenset(f"{name}_out" for name in _PARTS),
    evaluate=_evaluate_mla,
)
