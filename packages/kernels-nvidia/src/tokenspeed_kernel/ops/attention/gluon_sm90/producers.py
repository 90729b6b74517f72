"""The warps that bring the prefill kernel's queries, keys and values into shared memory, one warp for each.

A whole step of keys comes by TMA, a box at a time, where a box lies within one page. Queries, small pages and the steps
at a request's ends are gathered row by row, with zeros for the rows that may hold anything: a NaN there would survive
a weight of 0.

A slot holds its tile as pieces that are 128 bytes wide, one after another, as wgmma reads them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.attention.gluon_sm90.tile_scheduler import Item, Items, next_item, pick
from tokenspeed_kernel.ops.attention.triton.bounds import in_cache, narrow
from tokenspeed_kernel.ops.attention.triton.problem import Heads
from tokenspeed_kernel.ops.sm90.language import async_copy, async_load, lanes, mbarrier, tma, tma_load
from tokenspeed_kernel.ops.sm90.pipeline import Stream, new_pipeline, producer_acquire, producer_commit
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit

# Triton 3.6 has it under a private name alone.
_memory: Any = gl and gl.shared_memory_descriptor
_reinterpret: Any = _memory and (getattr(_memory, "reinterpret", None) or _memory._reinterpret)


class Paging(NamedTuple):
    """Without a `table`, request b has page b."""

    table: Any
    stride: Any
    pages: Any


@jit()
def new_stream(x: Heads, SLOTS: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr, READERS: gl.constexpr) -> Stream:
    """For tiles of ROWS x SIZE. Its `tiles` are runs of 16 rows of a piece, which `viewed` joins."""
    BITS: gl.constexpr = x.data.dtype.element_ty.primitive_bitwidth
    WIDTH: gl.constexpr = min(SIZE, 1024 // BITS)
    shape: gl.constexpr = [SLOTS * SIZE // WIDTH * ROWS // 16, 16, WIDTH]
    tiles = gl.allocate_shared_memory(x.data.dtype.element_ty, shape, gl.NVMMASharedLayout(WIDTH * BITS // 8, BITS))
    return Stream(new_pipeline(SLOTS, READERS), tiles)


@jit()
def viewed(stream: Stream, place: gl.tensor, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """The stream's memory as blocks of ROWS x WIDTH, and of those the one at `place`."""
    tiles = stream.tiles
    return _reinterpret(tiles, tiles.dtype, [tiles.numel // (ROWS * WIDTH), ROWS, WIDTH], tiles.layout).index(place)


@jit()
def _run_places(stream: Stream) -> tuple[gl.tensor, gl.tensor]:
    """The row and channel numbers of a run, with 16 bytes to a thread."""
    WIDTH: gl.constexpr = stream.tiles.shape[2]
    EACH: gl.constexpr = 128 // stream.tiles.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, EACH], [32 * EACH // WIDTH, WIDTH // EACH], [1, 1], [1, 0])
    return gl.arange(0, 16, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))


@jit()
def _gather(
    stream: Stream,
    slot: gl.tensor,
    run: gl.tensor,
    data: gl.tensor,
    offsets: gl.tensor,
    inside: gl.tensor | None,
    ROWS: gl.constexpr,
    SIZE: gl.constexpr,
) -> None:
    """Start copying a run of a tile. `offsets` are in bytes, and the rows that are not `inside` become zeros."""
    WIDTH: gl.constexpr = stream.tiles.shape[2]
    first = (
        gl.multiple_of((data.to(gl.pointer_type(gl.int8)) + offsets).to(data.dtype), 16)[:, None]
        + _run_places(stream)[1][None, :]
    )
    for piece in gl.static_range(SIZE // WIDTH):
        target = stream.tiles.index((slot * (SIZE // WIDTH) + piece) * (ROWS // 16) + run)
        async_load(
            target, first + piece * WIDTH, mask=None if inside is None else inside[:, None], cache_modifier=".cg"
        )


@jit()
def _commit_gathered(stream: Stream, slot: gl.tensor) -> None:
    """Each thread holds the slot back until its own copies have landed."""
    async_copy.mbarrier_arrive(stream.pipeline.full.index(slot), increment_count=True)
    mbarrier.arrive(stream.pipeline.full.index(slot))


@jit()
def _bytes(count: gl.tensor, stride: gl.tensor, x: Heads) -> gl.tensor:
    """Of so many strides. Neither is negative, so one instruction does for the product and the sum that it joins."""
    ITEM: gl.constexpr = x.data.dtype.element_ty.primitive_bitwidth // 8
    step = gl.to_tensor(stride)
    if step.dtype == gl.int64:
        return count.to(gl.int64) * step * ITEM
    else:
        operands = [count.to(gl.uint32), step.to(gl.uint32) * ITEM]
        return gl.inline_asm_elementwise("mul.wide.u32 $0, $1, $2;", "=l,r,r", operands, gl.int64, True, 1)


@jit()
def _query_bytes(q: Heads, row: gl.tensor, F: gl.constexpr) -> gl.tensor:
    unsigned = row.to(gl.uint32)
    return _bytes(unsigned // F.group, q.token_stride, q) + _bytes(unsigned % F.group, q.head_stride, q)


@jit()
def load_queries(items: Items, stream: Stream, q: Heads, F: gl.constexpr) -> None:
    ROWS: gl.constexpr = 64 * F.tiling.groups
    done = 0
    item = next_item(items, done)
    while item.steps > 0:
        slot = producer_acquire(stream.pipeline, done)
        data = q.data + (item.kv_head * F.group).to(gl.int64) * q.head_stride
        own = _run_places(stream)[0]
        offsets = _query_bytes(q, item.row + own, F)
        for run in range(ROWS // 16):
            _gather(stream, slot, run, data, offsets, own < item.rows, ROWS, F.k_size)
            own += 16
            if 16 % F.group:
                offsets = _query_bytes(q, item.row + own, F)
            else:
                offsets += _bytes(gl.to_tensor(16 // F.group), q.token_stride, q)
        _commit_gathered(stream, slot)
        done += 1
        item = next_item(items, done)
    producer_acquire(stream.pipeline, done)
    producer_commit(stream.pipeline, done)


@jit()
def _pages_of(paging: Paging, item: Item, key: gl.tensor, inside: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """The page of each key that is `inside`, and 0 for the others."""
    if F.page_size == 0:
        return key * 0
    elif paging.table is None:
        return gl.where(inside, item.request, 0)
    else:
        row = paging.table + item.request.to(gl.int64) * paging.stride
        return narrow(gl.load(row + key.to(gl.uint32) // F.page_size, mask=inside, other=0))


@jit()
def _row_in_page(item: Item, key: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if F.page_size == 0:
        return item.origin + key
    else:
        return (key.to(gl.uint32) % F.page_size).to(gl.int32)


@jit()
def _is_inside(item: Item, key: gl.tensor) -> gl.tensor:
    return (key >= item.first) & (key < item.end)


@jit()
def _step_pages(paging: Paging, item: Item, start: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """The page of each box of a step, or of each key if there are no boxes. The warp's spare lanes get 0."""
    BOX: gl.constexpr = max(F.box, 1)
    key = start + BOX * lanes(max(F.tiling.keys // BOX, 32))
    return _pages_of(
        paging, item, key, (key + BOX > item.first) & (key < gl.minimum(start + F.tiling.keys, item.end)), F
    )


@jit()
def _copy_boxes(
    stream: Stream,
    slot: gl.tensor,
    boxes: tma.tensor_descriptor,
    place: gl.tuple,
    SIZE: gl.constexpr,
    F: gl.constexpr,
) -> None:
    item, start, pages = place
    WIDTH: gl.constexpr = stream.tiles.shape[2]
    COUNT: gl.constexpr = F.tiling.keys // F.box
    targets = _reinterpret(
        stream.tiles, stream.tiles.dtype, [stream.tiles.shape[0] * 16 // F.box, 1, 1, F.box, WIDTH], boxes.layout
    )
    full = stream.pipeline.full.index(slot)
    mbarrier.expect(full, F.tiling.keys * SIZE * stream.tiles.dtype.primitive_bitwidth // 8)
    for box in gl.static_range(COUNT):
        page, row = pick(pages, lanes(32) == box), _row_in_page(item, start + box * F.box, F)
        for piece in gl.static_range(SIZE // WIDTH):
            target = targets.index((slot * (SIZE // WIDTH) + piece) * COUNT + box)
            tma_load(boxes, [page, item.kv_head, row, piece * WIDTH], full, target)


@jit()
def _gather_keys(
    stream: Stream, slot: gl.tensor, x: Heads, place: gl.tuple, SIZE: gl.constexpr, F: gl.constexpr
) -> None:
    item, start, paging = place
    data, key = x.data + item.kv_head.to(gl.int64) * x.head_stride, start + _run_places(stream)[0]
    coming = _pages_of(paging, item, key, _is_inside(item, key), F)
    for run in range(F.tiling.keys // 16):
        page, coming = coming, _pages_of(paging, item, key + 16, _is_inside(item, key + 16), F)
        offsets = _bytes(page, x.page_stride, x) + _bytes(_row_in_page(item, key, F), x.token_stride, x)
        _gather(
            stream, slot, run, data, offsets, _is_inside(item, key) & in_cache(page, paging.pages), F.tiling.keys, SIZE
        )
        key += 16
    _commit_gathered(stream, slot)


@jit()
def _gather_whole(
    stream: Stream, slot: gl.tensor, x: Heads, place: gl.tuple, SIZE: gl.constexpr, F: gl.constexpr
) -> None:
    """`_gather_keys` for small pages that need no check. For the usual sizes, a row takes a load and a product."""
    item, start, paging = place
    KEYS: gl.constexpr = F.tiling.keys
    data, own = x.data + item.kv_head.to(gl.int64) * x.head_stride, _run_places(stream)[0]
    columns = paging.table + item.request.to(gl.int64) * paging.stride + start // F.page_size
    if KEYS % F.page_size:
        own += start % F.page_size
    coming = gl.load(columns + own // F.page_size)
    for run in gl.static_range(KEYS // 16):
        page, key = coming, own + 16 * run
        if 16 * (run + 1) < KEYS:
            coming = gl.load(columns + (key + 16) // F.page_size)
        offsets = _bytes(page, x.page_stride, x)
        if F.page_size > 1:
            offsets += _bytes(key % F.page_size, x.token_stride, x)
        _gather(stream, slot, run, data, offsets, None, KEYS, SIZE)
    _commit_gathered(stream, slot)


@jit()
def _gaps(paging: Paging, item: Item, start: gl.tensor, stored: gl.tensor, F: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([4, 1], [1, 32], [1, 1], [1, 0])
    thread, bit = gl.arange(0, 4, gl.SliceLayout(1, layout)), gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    masks = thread * 0
    if ~stored:
        key = start + bit // 2 * 8 + 2 * thread[:, None] + bit % 2
        page = _pages_of(paging, item, key, _is_inside(item, key), F)
        masks = gl.sum(gl.where(in_cache(page, paging.pages), 0, 1 << bit), 1)
    return masks


@jit()
def load_keys(
    items: Items,
    stream: Stream,
    gaps: gl.shared_memory_descriptor,
    sources: gl.tuple,
    paging: Paging,
    F: gl.constexpr,
    VALUES: gl.constexpr,
) -> None:
    """Or the values. The keys end with a slot that holds nothing, for the item without steps.

    For each slot of keys, `gaps` has a mask of those whose page is outside the cache, as `without` takes it.
    """
    x, boxes = sources
    KEYS: gl.constexpr = F.tiling.keys
    SIZE: gl.constexpr = F.v_size if VALUES else F.k_size
    done, step = 0, 0
    item = next_item(items, done)
    while item.steps > 0:
        coming = _step_pages(paging, item, item.top, F)
        for taken in range(item.steps):
            if not VALUES:
                mbarrier.arrive(items.wanted, pred=taken == gl.maximum(item.steps - 2, 0))
            start = item.top - taken * KEYS
            pages, coming = coming, _step_pages(paging, item, start - KEYS, F)
            stored = in_cache(gl.max(pages.to(gl.uint32), 0), paging.pages)
            slot = producer_acquire(stream.pipeline, step)
            if F.page_size and not VALUES:
                gaps.index(slot).store(_gaps(paging, item, start, stored, F))
            if ~stored | (start < item.first) | (start + KEYS > item.end):
                _gather_keys(stream, slot, x, (item, start, paging), SIZE, F)
            elif F.box:
                _copy_boxes(stream, slot, boxes, (item, start, pages), SIZE, F)
            else:
                _gather_whole(stream, slot, x, (item, start, paging), SIZE, F)
            step += 1
        done += 1
        item = next_item(items, done)
    if not VALUES:
        producer_acquire(stream.pipeline, step)
        producer_commit(stream.pipeline, step)
