"""Copying new keys and values into their slots of a paged cache. The fused RoPE kernel stores with the same code."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.kvcache.formats import CACHE_MAX, FEATURES, Scale, signature
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.quantization.triton.rounding import as_bits, as_float, divide, saturate, storable
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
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

register_store = partial(
    triton_kernel,
    "kvcache.store_kv_cache",
    formats=[signature(dtype) for dtype in FLOAT_DTYPES],
    features={"pdl", *FEATURES},
    tags={"determinism", "portability"},
)


class Cache(NamedTuple):
    """[pages, page size, heads, channels]."""

    data: Any
    page_stride: int
    slot_stride: int
    head_stride: int
    channel_stride: int


class Span(NamedTuple):
    """Some of a head's channels, and the width of the tile that holds them."""

    start: int
    end: int
    width: int


def span(start: int, end: int) -> Span:
    return Span(start, end, next_power_of_2(end - start))


def cache(tensor: torch.Tensor) -> Cache:
    return Cache(for_kernel(tensor), *tensor.stride())


def fp8_max(tensor: torch.Tensor) -> float:
    """Where a store into this tensor saturates, or 0 if it is not FP8."""
    return CACHE_MAX.get(tensor.dtype, 0.0)


def heads_per_tile(heads: int, channels: int) -> int:
    """Enough for each of 128 threads to move 16 bytes of a 16-bit type."""
    return min(next_power_of_2(heads), max(1024 // next_power_of_2(channels), 1))


@jit()
def _e5m2(x: tl.tensor) -> tl.tensor:
    """A saturated float32, rounded to nearest even, which not every GPU's own conversion does.

    Adding a number that counts in quarters of x's octave rounds x. Then e5m2 is the upper byte of float16.
    """
    octave = tl.maximum(as_bits(x) & 0x7F800000, 113 << 23)  # below 2^-14 the steps stop shrinking
    counter = as_float(octave + (21 << 23))
    size = ((tl.abs(x) + counter) - counter).to(tl.float16).to(tl.uint16, bitcast=True) >> 8
    codes = tl.where(x == x, size | (as_bits(x) >> 24 & 0x80), 0x7F)
    return codes.to(tl.uint8).to(tl.float8e5, bitcast=True)


@jit()
def put(
    values: tl.tensor,
    to: Cache,
    slot: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor | None,
    PAGE: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    if FP8_MAX > 0:
        values = values.to(tl.float32)
        if scale is not None:
            values = divide(values, number(scale), inside)
        if to.data.dtype.element_ty == tl.float8e5:
            values = _e5m2(saturate(values, FP8_MAX))
        else:
            values = storable(values, to.data, FP8_MAX)
    start = to.data + slot // PAGE * to.page_stride + slot % PAGE * to.slot_stride
    at = start + head.to(tl.int64) * to.head_stride + channel.to(tl.int64) * to.channel_stride
    tl.store(at, values, mask=inside)


@jit()
def get(x: View, token: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """A span of some heads of a token, with its channels' numbers and which of them exist."""
    channel = SPAN.start + tl.arange(0, SPAN.width)[None, :]
    inside = (head < HEADS) & (channel < SPAN.end)
    return tl.load(address(x, token, head, channel), mask=inside), channel, inside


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
    K_BY_HEAD: tl.constexpr,
    V_BY_HEAD: tl.constexpr,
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
    if K_BY_HEAD:
        k_scale = tl.load(k_scale + head, mask=head < HEADS, other=1.0)
    if V_BY_HEAD:
        v_scale = tl.load(v_scale + head, mask=head < HEADS, other=1.0)
    put(keys, k_cache, slot, head, k_channel, k_inside & exists, k_scale, PAGE, FP8_MAX)
    put(values, v_cache, slot, head, v_channel, v_inside & exists, v_scale, PAGE, FP8_MAX)


@register_store(formats=[signature(dtype) for dtype in (*FLOAT_DTYPES, *FP8_MAX)], traits={"conversion": {"none"}})
@register_store(name="triton_store_kv_cache_fp8", traits={"conversion": {"fp8", "e5m2"}})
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
            *(isinstance(scale, torch.Tensor) and scale.numel() > 1 for scale in (k_scale, v_scale)),
            **early(k, enable_pdl),
        )
