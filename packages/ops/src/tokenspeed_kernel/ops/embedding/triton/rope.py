"""Rotary embedding of queries and keys, and the store of keys and values, in one launch."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.embedding.triton.rotation import rotated
from tokenspeed_kernel.ops.kvcache.triton.slots import Cache, Scale, cache, fp8_max, get, heads_per_tile, put, span
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view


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
        _write(rotated(q, table, table_rows, positions, token, head, Q_HEADS, ROTARY, NEOX), q_out, token, head)
        if COPY_Q:
            _write((get(q, token, head, Q_HEADS, REST),), q_out, token, head)
        return

    head -= Q_TILES * TILE
    if v is not None and slots is not None:  # these loads come first, to overlap with those of the rotation
        slot = tl.load(address(slots, 0, 0, token)).to(tl.int64)
        exists = (slot >= 0) & (slot < capacity)
        values, v_channel, v_inside = get(v, token, head, K_HEADS, V_SPAN)
    parts = rotated(k, table, table_rows, positions, token, head, K_HEADS, ROTARY, NEOX)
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
