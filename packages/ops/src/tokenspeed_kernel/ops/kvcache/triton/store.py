"""Copying new keys and values into their slots."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.kvcache.triton.slots import Cache, Scale, cache, fp8_max, get, heads_per_tile, put, span
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view


@jit(varying=("capacity",))
def _store_kernel(
    k: View,
    v: View,
    k_cache: Cache,
    v_cache: Cache,
    slots: View,
    capacity: tl.tensor,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    K_SPAN: tl.constexpr,
    V_SPAN: tl.constexpr,
    PAGE: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    token, head = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[:, None]
    slot = tl.load(address(slots, 0, 0, token)).to(tl.int64)
    keys, k_channel, k_inside = get(k, token, head, HEADS, K_SPAN)
    values, v_channel, v_inside = get(v, token, head, HEADS, V_SPAN)
    exists = (slot >= 0) & (slot < capacity)
    put(keys, k_cache, slot, head, k_channel, k_inside & exists, k_scale, PAGE, FP8_MAX)
    put(values, v_cache, slot, head, v_channel, v_inside & exists, v_scale, PAGE, FP8_MAX)


@replayed()
def store_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: Scale,
    v_scale: Scale,
    enable_pdl: bool = False,
) -> None:
    if k.itemsize == 1:  # as bytes, which a chip without FP8 can copy too
        k, v, k_cache, v_cache = (x.view(torch.uint8) for x in (k, v, k_cache, v_cache))
    (tokens, heads, k_size), v_size, (pages, page_size) = k.shape, v.shape[2], k_cache.shape[:2]
    tile = heads_per_tile(heads, max(k_size, v_size))
    with launching(k):
        _store_kernel[(tokens * ceil_div(heads, tile),)](
            *(view(k), view(v), cache(k_cache), cache(v_cache), view(slots), pages * page_size, k_scale, v_scale),
            *(heads, tile, span(0, k_size), span(0, v_size), page_size, fp8_max(k_cache)),
            **early(k, enable_pdl),
        )
