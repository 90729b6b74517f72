"""`kvcache.append_kv_cache`. Once positions and slots are known, its bounds are those of the rotation and the store."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from tokenspeed_kernel.numerics import layouts, rotation
from tokenspeed_kernel.numerics.check import is_main, main_dtype
from tokenspeed_kernel.numerics.definition import Case, Cost, Inputs, Params, sized, sizes
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import define, flag_option, integer_option, with_features
from tokenspeed_kernel.numerics.kvcache import store_kv_cache as store
from tokenspeed_kernel.numerics.runners import stream_cases
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.kvcache.append import APPEND
from tokenspeed_kernel.ops.kvcache.formats import signature
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_SIZES = ("batch", "page_size", "v_head_dim", "num_q_heads", "q_tokens", "rotary_dim")
_FLAGS = ("ragged", "ragged_q", "interleaved", "fixed_queries", "rotary_seqlens", "no_values", "wild")
_WRITTEN = frozenset({*store.CACHES, "seqlens_out", "out"})


class AppendInputGenerator(store.StoreInputGenerator):
    """Shape keys as for the store, and the options in `_SIZES` and `_FLAGS`.

    By default each token is a request, and the cache is dense. `num_q_heads` turns on rotary, except in FP8.
    """

    def generate(self, **shape: Any) -> Inputs:
        tokens, heads, size = sizes(shape, *store.KEYS, options=(*_SIZES, *_FLAGS, *store.COMMON_OPTIONS))
        common, on = store.common_options(shape), {name: flag_option(shape, name) for name in _FLAGS}
        batch, page, v_size, q_heads, q_tokens, turning = (integer_option(shape, name, least=0) for name in _SIZES)
        batch, v_size, index = batch or tokens, v_size or size, common.index_dtype
        longest, limits = tokens if on["ragged"] else tokens // batch, torch.iinfo(index)

        def rows(count: int, heads: int, size: int, ragged: bool) -> torch.Tensor:
            if not ragged and count % batch:
                raise ValueError(f"a batch of {batch} does not divide {count} tokens; make them ragged")
            x = self.heads(count, heads, size, common, self.dtype)
            return x if ragged else x.unflatten(0, (batch, -1))

        def offsets(count: int) -> torch.Tensor:
            """Some tokens at either end may be padding."""
            return (self.uniform(batch + 1) * count).sort().values.to(index)

        def spoilt(x: torch.Tensor, limit: int, first: int) -> torch.Tensor:
            """The wild ones lie next to an end, or would be in range if they were cut to 32 bits."""
            x, wild = x.to(index), [limit - 1, -1, limit, limits.max, limits.min, min(2**32, limits.max)]
            for place, value in enumerate(wild if on["wild"] else ()):
                x[first + 2 * place :: 17] = value
            return x

        width = ceil_div(longest + 9, page) if page else 1
        page_size, pages = page or longest + 9, batch * width + 2 if page else batch - on["wild"]
        inputs: Inputs = dict.fromkeys(APPEND.operands)
        for name, channels in [("k", size), ("v", v_size)][: 2 - on["no_values"]]:
            inputs[name] = rows(tokens, heads, channels, on["ragged"])
            inputs[f"{name}_cache"] = poison(inputs["k"].new_empty(pages, page_size, heads, channels))
        inputs["cache_seqlens"] = spoilt(self.uniform(batch) * 10, width * page_size, 0)
        inputs["seqlens_out"] = poison(torch.empty_like(inputs["cache_seqlens"]))
        if page:  # A valid page that is named twice would have no one right content.
            table = spoilt(self.indices(batch * width, pages), pages, 1)
            inputs["page_table"] = (table.where(table != pages - 1, -2) if on["wild"] else table).view(batch, width)
        inputs["cu_seqlens_k"] = offsets(tokens) if on["ragged"] else None
        if q_heads and self.dtype in FLOAT_DTYPES:
            inputs["q"] = q = rows(q_tokens or tokens, q_heads, size, on["ragged_q"])
            angles = self.uniform(max(longest, q.shape[-3]) + 9, (turning or size) // 2) * 2 * math.pi
            inputs |= {"rotary_cos": angles.cos().to(self.dtype), "rotary_sin": angles.sin().to(self.dtype)}
            starts = spoilt(self.uniform(batch) * 10, len(angles), 1)
            inputs["rotary_seqlens"] = starts if on["rotary_seqlens"] else None
            inputs["cu_seqlens_q"] = offsets(len(q)) if on["ragged_q"] else None
            inputs["out"] = poison(torch.empty_like(q))
        flags = {"interleaved": on["interleaved"], "advance_queries": not on["fixed_queries"]}
        return inputs | flags | self.hints(shape)


def _lookup(a: Inputs, positions: torch.Tensor) -> Inputs:
    table = torch.cat([a["rotary_cos"], a["rotary_sin"]], 1)
    return {"cos_sin_cache": table, "positions": positions, "is_neox": not a["interleaved"]}


@reference_kernel(
    APPEND.id,
    name="torch_append_kv_cache",
    formats=[signature(dtype) for dtype in (*FLOAT_DTYPES, *FP8_MAX)],
    tags={"determinism", "portability"},
)
def torch_append_kv_cache(**a: Any) -> None:
    """It reads no index on the host, so it can be captured in a graph."""
    lengths, table, (pages, page_size) = a["cache_seqlens"], a["page_table"], a["k_cache"].shape[:2]

    def placed(name: str, starts: torch.Tensor, step: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        x, offsets = a[name], a[f"cu_seqlens_{name}"]
        tokens = torch.arange(x.shape[:-2].numel(), device=x.device)
        offsets = torch.arange(len(x) + 1, device=x.device) * x.shape[1] if offsets is None else offsets.long()
        requests = torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)
        index = tokens - offsets[requests]
        return requests, (starts[requests] + index * step).where((index >= 0) & (tokens < offsets[-1]), -1)

    def rotated(name: str, step: int) -> torch.Tensor:
        x, starts = a[name].flatten(0, -3), lengths if a["rotary_seqlens"] is None else a["rotary_seqlens"]
        lookup, turning = _lookup(a, placed(name, starts, step)[1]), 2 * a["rotary_cos"].shape[1]
        cos, sin = rotation.angles_at(lookup["cos_sin_cache"], lookup["positions"])
        turned = rotation.rotate(x[..., :turning], cos, sin, lookup["is_neox"])
        return torch.cat([turned.to(x.dtype), x[..., turning:]], 2)

    room = page_size * (1 if table is None else table.shape[1])
    if room and pages and a["k"].numel():
        requests, positions = placed("k", lengths)
        inside = positions.clamp(0, room - 1)
        page = (requests if table is None else table[requests, inside // page_size]).long().clamp(-1, pages)
        slots = (page * page_size + inside % page_size).where(inside == positions, -1)
        k = a["k"].flatten(0, -3) if a["q"] is None else rotated("k", 1)
        v, v_cache = (k, a["k_cache"]) if a["v"] is None else (a["v"].flatten(0, -3), a["v_cache"])
        store.torch_store_kv_cache(k=k, v=v, k_cache=a["k_cache"], v_cache=v_cache, slots=slots)
    if a["q"] is not None:
        a["out"].copy_(rotated("q", a["advance_queries"]).reshape(a["q"].shape))
    a["seqlens_out"].copy_(lengths + (a["k"].shape[1] if a["cu_seqlens_k"] is None else a["cu_seqlens_k"].diff()))


def _truth(a: Inputs, roundings: int, sign: int) -> Inputs:
    """What the call writes, in Python's integers and float64, with this sign of the rotation's largest error."""
    lengths, (pages, page_size) = a["cache_seqlens"].tolist(), a["k_cache"].shape[:2]
    starts = lengths if a["rotary_seqlens"] is None else a["rotary_seqlens"].tolist()
    table = [[b] for b in range(len(lengths))] if a["page_table"] is None else a["page_table"].tolist()
    found = {name: a[name].clone() for name in a if name in _WRITTEN and a[name] is not None}
    for name in "k" if a["q"] is None else "kq":
        x, offsets = a[name].flatten(0, -3), a[f"cu_seqlens_{name}"]
        bounds = range(0, len(x) + 1, a[name].shape[1]) if offsets is None else offsets.tolist()
        positions, slots = [-1] * len(x), [-1] * len(x)
        for b, (first, end) in enumerate(pairwise(bounds)):
            for i in range(end - first):
                positions[first + i] = min(starts[b] + i * (name == "k" or a["advance_queries"]), 2**62)
                column, slot = divmod(lengths[b] + i, page_size)
                if 0 <= column < len(table[b]) and 0 <= table[b][column] < pages:
                    slots[first + i] = table[b][column] * page_size + slot
        if a["q"] is not None:
            truth, error = rotation.rotate_exactly(x, _lookup(a, torch.tensor(positions, device=x.device)), roundings)
            x = rotation.narrow(truth + sign * error, x.dtype)
        if name == "q":
            found["out"] = x.view(a["q"].shape)
            continue
        v, v_cache = (x, found["k_cache"]) if a["v"] is None else (a["v"].flatten(0, -3), found["v_cache"])
        stored = {"k": x, "v": v, "v_cache": v_cache, "slots": torch.tensor(slots, device=x.device)}
        store.evaluate_store(found | stored | dict.fromkeys(store.SCALES))
        found["seqlens_out"].copy_(a["cache_seqlens"] + torch.tensor(bounds, device=x.device).diff())
    return found


def _evaluate(inputs: Inputs) -> None:
    for name, value in _truth(inputs, 0, 0).items():
        inputs[name].copy_(value)


def _tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    return tuple(map(store.within, _truth(inputs, 2, -1).values(), _truth(inputs, 2, 1).values()))


def _shape(tokens: int, q_heads: int, k_heads: int, size: int, **options: Any) -> dict[str, Any]:
    return {"tokens": tokens, "num_q_heads": q_heads, "num_kv_heads": k_heads, "head_dim": size, **options}


def _cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    """Sizes, wild indices and most layouts of one geometry share a binary."""
    guarded: dict[str, layouts.Layout] = dict.fromkeys(APPEND.operands, layouts.padded)
    plain, ragged = _shape(26, 3, 2, 64, batch=13), {"ragged": True, "ragged_q": True, "q_tokens": 17}
    every = _shape(40, 3, 2, 96, batch=13, rotary_dim=48, v_head_dim=40, page_size=3, index_dtype="int32", **ragged)
    every |= {"interleaved": True, "fixed_queries": True, "rotary_seqlens": True}
    yield Case(every, {"wild": True}, name="wild indices", layouts=guarded)
    if not is_main(spec, signature):
        return
    yield Case(every, name="strided", layouts=dict.fromkeys(APPEND.operands, layouts.strided))
    for options in {}, {"page_size": 4, "rotary_seqlens": True}, ragged:
        yield Case(plain | options, {"wild": True}, name="wild indices", layouts=guarded)
    yield Case(plain, {"values": "special"}, name="special values", layouts=dict.fromkeys("qkv", layouts.heads_first))
    yield Case(plain, {"enable_pdl": True, "q_tokens": 39, "fixed_queries": True}, name="pdl")
    yield Case(_shape(2, 19, 11, 128, batch=1, ragged=True, q_tokens=3, interleaved=True), name="partial tiles")
    yield Case(_shape(3, 3, 2, 7, rotary_dim=2, page_size=1), name="one pair")
    yield Case(_shape(5, 0, 1, 576, batch=300, ragged=True, no_values=True, page_size=16), name="keys alone")
    if not platform.is_cpu:
        paged = plain | {"page_size": 4, "index_dtype": "int32"}
        yield Case(_shape(70001, 1, 1, 8), name="many requests")
        yield Case(plain | ragged | {"tokens": 1500, "q_tokens": 900, "batch": 37}, name="long requests")
        yield from store.far_cases(paged, {}, {"k": 3, "k_cache": 4, "out": 2, "page_table": 2, "rotary_cos": 1})
        yield from stream_cases(paged, {})


def _outlined(signature: FormatSignature, params: Params) -> Inputs:
    return AppendInputGenerator(APPEND.family, APPEND.mode, main_dtype(signature), {}, device="meta").generate(**params)


def _cost(signature: FormatSignature, params: Params) -> Cost:
    a = _outlined(signature, params)
    moved = {name: a[name].nbytes for name in ("k", "v", "q", "out") if a[name] is not None}
    moved |= {f"{name}_cache": moved[name] for name in "kv" if name in moved}
    if a["q"] is None:
        return Cost(0, moved)
    turning, heads = 2 * a["rotary_cos"].shape[1], a["q"].shape[:-1].numel() + a["k"].shape[:-1].numel()
    return Cost(3 * turning * heads, moved | {"rotary": params["tokens"] * turning * a["rotary_cos"].itemsize})


define(
    APPEND.id,
    generator=AppendInputGenerator,
    tolerance=_tolerance,
    standard_shapes=sized(
        [_shape(tokens, 32, 8, 128, batch=batch, page_size=16) for tokens, batch in ((1, 1), (64, 64), (2050, 2))],
        cpu=[_shape(4, 4, 2, 64, batch=2, page_size=16)],
    ),
    hazards=with_features(_cases),
    formats=store.named_formats,
    problem=lambda signature, params: APPEND.problem(**_outlined(signature, params)),
    keys_for=lambda call, platform: {name: call[name] for name in ("num_q_heads", "rotary_dim") if name in call},
    cost=_cost,
    writes=_WRITTEN,
    evaluate=_evaluate,
)
