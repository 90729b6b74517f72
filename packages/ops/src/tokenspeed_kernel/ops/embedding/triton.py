"""The portable rotary embeddings: with the KV store in the same launch, and for MLA with a conversion to FP8."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.embedding.formats import mla_signature, signature
from tokenspeed_kernel.ops.kvcache.formats import Scale
from tokenspeed_kernel.ops.kvcache.triton.rotary import rotated
from tokenspeed_kernel.ops.kvcache.triton.store import Cache, cache, fp8_max, get, heads_per_tile, put, span
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES
from tokenspeed_kernel.ops.quantization.triton.rounding import storable
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import (
    View,
    address,
    early,
    jit,
    launching,
    pdl_start,
    replayed,
    tl,
    triton_kernel,
    view,
)
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.ops.triton_support.values import number

_portable = partial(triton_kernel, features={"pdl"}, tags={"determinism", "portability"})
register_rope = partial(_portable, "embedding.rope", formats=[signature(dtype) for dtype in FLOAT_DTYPES])
register_rope_mla = partial(_portable, "embedding.rope_mla", formats=[mla_signature(dtype) for dtype in FLOAT_DTYPES])


@jit()
def _rotated(
    x: View,
    table: View,
    table_rows: tl.tensor,
    positions: View,
    token: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    NEOX: tl.constexpr,
) -> tl.tuple:
    """A row of the table has a position's cosines, and then its sines."""
    sines = View(address(table, 0, 0, SPAN.end // 2), table[1], table[2], table[3])
    position = tl.load(address(positions, 0, 0, token))
    return rotated(x, (table, sines), table_rows, position, token, head, HEADS, SPAN, NEOX)


@jit()
def _write(parts: tl.tuple, out: View, token: tl.tensor, head: tl.tensor) -> None:
    for i in tl.static_range(len(parts)):
        values, channel, inside = parts[i]
        tl.store(address(out, token, head, channel), values, mask=inside)


@jit(varying=("table_rows", "capacity"))
def _rope_kernel(
    positions: View,
    table: View,
    table_rows: tl.tensor,
    q: View,
    k: View,
    q_out: View,
    k_out: View,
    v: View | None,
    k_cache: Cache | None,
    v_cache: Cache | None,
    slots: View | None,
    capacity: tl.tensor,
    V_SPAN: tl.constexpr,
    PAGE: tl.constexpr,
    FP8_MAX: tl.constexpr,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
    REST: tl.constexpr,
    NEOX: tl.constexpr,
    COPY_Q: tl.constexpr,
    COPY_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `TILE` heads of one token. `COPY_*` says that the channels past the rotary ones must move."""
    if PDL:
        pdl_start()
    Q_TILES: tl.constexpr = (Q_HEADS + TILE - 1) // TILE
    TILES: tl.constexpr = Q_TILES + (K_HEADS + TILE - 1) // TILE
    token, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    head = tile * TILE + tl.arange(0, TILE)[:, None]
    if tile < Q_TILES:
        _write(_rotated(q, table, table_rows, positions, token, head, Q_HEADS, ROTARY, NEOX), q_out, token, head)
        if COPY_Q:
            _write((get(q, token, head, Q_HEADS, REST),), q_out, token, head)
        return

    head -= Q_TILES * TILE
    if v is not None and slots is not None:  # these loads come first, to overlap with those of the rotation
        slot = tl.load(address(slots, 0, 0, token)).to(tl.int64)
        exists = (slot >= 0) & (slot < capacity)
        values, v_channel, v_inside = get(v, token, head, K_HEADS, V_SPAN)
    parts = _rotated(k, table, table_rows, positions, token, head, K_HEADS, ROTARY, NEOX)
    _write(parts, k_out, token, head)
    if REST.start < REST.end:
        rest = (get(k, token, head, K_HEADS, REST),)
        parts += rest
        if COPY_K:
            _write(rest, k_out, token, head)
    if v is not None:
        put(values, v_cache, slot, head, v_channel, v_inside & exists, v_scale, PAGE, FP8_MAX)
        for i in tl.static_range(len(parts)):
            keys, channel, inside = parts[i]
            put(keys.to(values.dtype), k_cache, slot, head, channel, inside & exists, k_scale, PAGE, FP8_MAX)


@register_rope(traits={"conversion": {"none"}})
@register_rope(name="triton_rope_fp8", traits={"conversion": {"fp8"}})
@replayed()
def rope(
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
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    (tokens, q_heads, size), k_heads, (table_rows, rotary) = q.shape, k.shape[1], cos_sin_cache.shape
    store: tuple[object, ...] = (None, None, None, None, 0, None, 1, 0.0)
    if v is not None and k_cache is not None and v_cache is not None and slots is not None:
        pages, page_size = k_cache.shape[:2]
        store = (view(v), cache(k_cache), cache(v_cache), view(slots), pages * page_size)
        store += (span(0, v.shape[2]), page_size, fp8_max(k_cache))
    tile = heads_per_tile(max(q_heads, k_heads), size)
    copies = (
        rotary < size and (out.data_ptr(), out.stride()) != (x.data_ptr(), x.stride())
        for x, out in ((q, q_out), (k, k_out))
    )
    with launching(q):
        _rope_kernel[(tokens * (ceil_div(q_heads, tile) + ceil_div(k_heads, tile)),)](
            *(view(positions), view(cos_sin_cache), table_rows, view(q), view(k), view(q_out), view(k_out)),
            *(*store, k_scale, v_scale, q_heads, k_heads, tile, span(0, rotary), span(rotary, size), is_neox, *copies),
            **early(q, enable_pdl, warps=2),
        )
    return q_out, k_out


@jit()
def _convert(
    parts: tl.tuple,
    scale: tl.tensor,
    table: View,
    table_rows: tl.tensor,
    positions: View,
    token: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    ROTARY: tl.constexpr,
    NOPE: tl.constexpr,
    NEOX: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    rope, nope, rope_out, nope_out = parts
    factor = number(scale)
    pieces = (get(nope, token, head, HEADS, NOPE),)
    pieces += _rotated(rope, table, table_rows, positions, token, head, HEADS, ROTARY, NEOX)
    for i in tl.static_range(len(pieces)):
        values, channel, inside = pieces[i]
        converted = storable(values.to(tl.float32) * factor, rope_out.data, FP8_MAX)
        tl.store(address(nope_out if i == 0 else rope_out, token, head, channel), converted, mask=inside)


@jit(varying=("table_rows",))
def _rope_mla_kernel(
    positions: View,
    table: View,
    table_rows: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    q_scale: tl.tensor,
    kv_scale: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
    NOPE: tl.constexpr,
    NEOX: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`q` and `k` are each the views of the rotary part, the other part, and their outputs."""
    if PDL:
        pdl_start()
    Q_TILES: tl.constexpr = (Q_HEADS + TILE - 1) // TILE
    TILES: tl.constexpr = Q_TILES + (K_HEADS + TILE - 1) // TILE
    token, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    head = tile * TILE + tl.arange(0, TILE)[:, None]
    if tile < Q_TILES:
        _convert(q, q_scale, table, table_rows, positions, token, head, Q_HEADS, ROTARY, NOPE, NEOX, FP8_MAX)
    else:
        head -= Q_TILES * TILE
        _convert(k, kv_scale, table, table_rows, positions, token, head, K_HEADS, ROTARY, NOPE, NEOX, FP8_MAX)


@register_rope_mla(traits={"quantize_dtype": {torch.float8_e4m3fn}})
@replayed()
def rope_mla(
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
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, ...]:
    (tokens, q_heads, rotary), (_, k_heads, nope) = q_rope.shape, k_nope.shape
    q = q_rope, q_nope, for_kernel(q_rope_out), for_kernel(q_nope_out)
    k = k_rope, k_nope, for_kernel(k_rope_out), for_kernel(k_nope_out)
    tile = heads_per_tile(max(q_heads, k_heads), max(rotary, nope // 4))
    with launching(q_rope):
        _rope_mla_kernel[(tokens * (ceil_div(q_heads, tile) + ceil_div(k_heads, tile)),)](
            *(view(positions), view(cos_sin_cache), len(cos_sin_cache), tuple(map(view, q)), tuple(map(view, k))),
            *(q_scale, kv_scale, q_heads, k_heads, tile, span(0, rotary), span(0, nope), is_neox, fp8_max(q_rope_out)),
            **early(q_rope, enable_pdl),
        )
    return q_rope_out, k_rope_out, q_nope_out, k_nope_out
