"""Rotary embedding for MLA, with both parts of the queries and keys converted to FP8."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.embedding.triton.rotation import rotated
from tokenspeed_kernel.ops.kvcache.triton.slots import fp8_max, get, heads_per_tile, span
from tokenspeed_kernel.ops.quantization.triton.rounding import storable
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.ops.triton_support.values import number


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
    pieces += rotated(rope, table, table_rows, positions, token, head, HEADS, ROTARY, NEOX)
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
