"""Appending to a cache in one launch: its programs store keys and values, rotate queries, or add up lengths."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.kvcache.formats import signature
from tokenspeed_kernel.ops.kvcache.triton.rotary import rotated
from tokenspeed_kernel.ops.kvcache.triton.store import Cache, get, heads_per_tile, span
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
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

_LENGTHS_PER_PROGRAM = 128


@jit()
def _entry(x: View, index: tl.tensor) -> tl.tensor:
    return tl.load(address(x, 0, 0, index)).to(tl.int64)


@jit()
def _row(x: Cache, page: tl.tensor, slot: tl.tensor) -> View:
    start = x.data + page.to(tl.int64) * x.page_stride + slot.to(tl.int64) * x.slot_stride
    return View(start, 0, x.head_stride, x.channel_stride)


@jit()
def _locate(token: tl.tensor, length: tl.tensor, offsets: View | None, batch: tl.tensor) -> tl.tuple:
    """A token's request, which exists whatever the offsets hold, and its index there. Padding has a negative one."""
    if offsets is None:
        return token // length, token % length
    else:
        low = token * 0
        high = low + batch
        while high - low > 1:
            middle = low + (high - low) // 2
            has_begun = _entry(offsets, middle) <= token
            low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
        return low, tl.where(token < _entry(offsets, low + 1), token - _entry(offsets, low), -1)


@jit()
def _write(parts: tl.tuple, to: View, head: tl.tensor, exists: tl.tensor) -> None:
    for i in tl.static_range(len(parts)):
        values, channel, inside = parts[i]
        tl.store(address(to, 0, head, channel), values, mask=inside & exists)


_VARYING = "batch k_programs k_length pages page_size room table_stride q_programs q_length rows advance"


@jit(varying=tuple(_VARYING.split()))
def _append_kernel(
    k: Cache,
    v: Cache | None,
    k_cache: Cache,
    v_cache: Cache | None,
    q: Cache | None,
    out: Cache | None,
    lengths: View,
    new_lengths: View,
    k_offsets: View | None,
    q_offsets: View | None,
    starts: View | None,
    tables: tl.tuple | None,
    page_table: View | None,
    table_stride: tl.tensor,
    batch: tl.tensor,
    k_programs: tl.tensor,
    k_length: tl.tensor,
    q_programs: tl.tensor,
    q_length: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    room: tl.tensor,
    rows: tl.tensor,
    advance: tl.tensor,
    K_HEADS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
    REST: tl.constexpr,
    V_SPAN: tl.constexpr,
    NEOX: tl.constexpr,
    LENGTHS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `TILE` heads of one token, or `LENGTHS` requests. None reads what another writes."""
    if PDL:
        pdl_start()
    program = tl.program_id(0)
    if program < k_programs:
        K_TILES: tl.constexpr = (K_HEADS + TILE - 1) // TILE
        token, head = program // K_TILES, program % K_TILES * TILE + tl.arange(0, TILE)[:, None]
        x = _row(k, token // k_length, token % k_length)
        if v is not None:  # These loads come first, to overlap with those of the indices.
            values = (get(_row(v, token // k_length, token % k_length), 0, head, K_HEADS, V_SPAN),)
        parts: tl.tuple = (get(x, 0, head, K_HEADS, REST),) if REST.start < REST.end else ()
        request, index = _locate(token, k_length, k_offsets, batch)
        page, slot = request, _entry(lengths, request) + index
        fits = (index >= 0) & (slot >= 0) & (slot < room)
        if page_table is not None:
            entry = address(page_table, 0, 0, slot // page_size) + request.to(tl.int64) * table_stride
            page, slot = tl.load(entry, mask=fits, other=-1), slot % page_size
        if q is not None:
            parts += rotated(x, tables, rows, _entry(starts, request) + index, 0, head, K_HEADS, ROTARY, NEOX)
        fits = fits & (page >= 0) & (page < pages)
        _write(parts, _row(k_cache, page, slot), head, fits)
        if v is not None:
            _write(values, _row(v_cache, page, slot), head, fits)
        return

    program -= k_programs
    if q is not None:  # noqa: SIM102
        if program < q_programs:
            Q_TILES: tl.constexpr = (Q_HEADS + TILE - 1) // TILE
            token, head = program // Q_TILES, program % Q_TILES * TILE + tl.arange(0, TILE)[:, None]
            x = _row(q, token // q_length, token % q_length)
            request, index = _locate(token, q_length, q_offsets, batch)
            position = tl.where(index >= 0, _entry(starts, request) + index * advance, -1)
            parts = rotated(x, tables, rows, position, 0, head, Q_HEADS, ROTARY, NEOX)
            if REST.start < REST.end:
                parts += (get(x, 0, head, Q_HEADS, REST),)
            _write(parts, _row(out, token // q_length, token % q_length), head, True)
            return

    requests = tl.minimum((program - q_programs) * LENGTHS + tl.arange(0, LENGTHS), batch - 1)
    added = k_length if k_offsets is None else _entry(k_offsets, requests + 1) - _entry(k_offsets, requests)
    tl.store(address(new_lengths, 0, 0, requests), _entry(lengths, requests) + added)


def _paged(x: torch.Tensor | None) -> Cache | None:
    """Ragged tokens are one page. FP8 goes as bytes, which a chip without it can copy too."""
    return None if x is None else Cache(x.view(torch.uint8) if x.itemsize == 1 else x, *(0, *x.stride())[-4:])


@triton_kernel(
    "kvcache.append_kv_cache",
    formats=[signature(dtype) for dtype in (*FLOAT_DTYPES, *FP8_MAX)],
    features={"pdl"},
    tags={"determinism", "portability"},
)
@replayed()
def append_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    page_table: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    q: torch.Tensor | None,
    rotary_cos: torch.Tensor | None,
    rotary_sin: torch.Tensor | None,
    rotary_seqlens: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor | None,
    interleaved: bool,
    advance_queries: bool,
    seqlens_out: torch.Tensor,
    out: torch.Tensor | None,
    enable_pdl: bool = False,
) -> None:
    batch, (pages, page_size, k_heads, size) = len(cache_seqlens), k_cache.shape
    (q_length, q_heads), v_size = (0, 0) if q is None else q.shape[-3:-1], size if v is None else v.shape[-1]
    tile = heads_per_tile(max(q_heads, k_heads), max(size, v_size))
    k_programs, q_programs = (0 if x is None else x.shape[:-2].numel() * ceil_div(x.shape[-2], tile) for x in (k, q))
    tables, rows, pairs, starts = None, 0, 0, None
    if rotary_cos is not None and rotary_sin is not None:
        tables, (rows, pairs) = (view(rotary_cos), view(rotary_sin)), rotary_cos.shape
        starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
    table, table_stride, room = None, 0, page_size
    if page_table is not None:  # Triton compiles anew for the strides in a tuple, so that of the rows goes apart.
        table, table_stride = View(page_table, 0, 0, page_table.stride(1)), page_table.stride(0)
        room *= page_table.shape[1]
    with launching(k):
        _append_kernel[(k_programs + q_programs + ceil_div(batch, _LENGTHS_PER_PROGRAM),)](
            *map(_paged, (k, v, k_cache, v_cache, q, out)),
            *(x if x is None else view(x) for x in (cache_seqlens, seqlens_out, cu_seqlens_k, cu_seqlens_q, starts)),
            *(tables, table, table_stride, batch, k_programs, k.shape[-3], q_programs, q_length),
            *(pages, max(page_size, 1), room, rows, int(advance_queries), k_heads, q_heads, tile),
            *(span(0, 2 * pairs), span(2 * pairs, size), span(0, v_size), not (interleaved and pairs)),
            _LENGTHS_PER_PROGRAM,
            **early(k, enable_pdl, warps=2),
        )
