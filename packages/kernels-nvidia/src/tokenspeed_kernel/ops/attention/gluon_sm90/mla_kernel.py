"""Decode over a latent cache of 512 + 64 channels, with the keys shared out as in the portable balanced kernel.

A program has 64 rows, each a query token and head. Its accumulator is too wide for one warp group, so the first group
computes the weights and the lower 256 channels, and hands the weights to a second for the upper 256. One warp finds the
program's range and copies by TMA. The queries and two steps of 64 keys fill shared memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.attention.gluon_sm90.kv_scheduler import announce, find_range, locate, owner_of, page_of
from tokenspeed_kernel.ops.attention.gluon_sm90.softmax import advance, as_operand, hide, start, times_rows
from tokenspeed_kernel.ops.attention.triton.bounds import in_cache
from tokenspeed_kernel.ops.attention.triton.mainloop import with_sinks
from tokenspeed_kernel.ops.sm90.language import hopper, row_numbers, store_rows, tma, tma_load, zero_sums
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_acquire_tma,
    producer_commit,
)
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.triton_support import tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Rows(NamedTuple):
    """For each slot, 64 rows as two `halves` of the latent channels and their `rotary` ones."""

    pipeline: Pipeline
    halves: Any
    rotary: Any


class Handed(NamedTuple):
    """A step's weights and the factor for the accumulator. After the last step, the one that normalises it."""

    pipeline: Pipeline
    weights: Any
    factors: Any


class Staged(NamedTuple):
    queue: WorkQueue
    q: Rows
    k: Rows
    handed: Handed


@jit()
def _new_rows(SLOTS: gl.constexpr, READERS: gl.constexpr, like: tma.tensor_descriptor) -> Rows:
    return Rows(
        new_pipeline(SLOTS, READERS),
        gl.allocate_shared_memory(like.dtype, [2 * SLOTS, 1, 64, 256], like.layout),
        gl.allocate_shared_memory(like.dtype, [SLOTS, 1, 64, 64], like.layout),
    )


@jit()
def _copy_rows(rows: Rows, step: gl.tensor, sources: gl.tuple, page: gl.tensor, first: gl.tensor) -> None:
    slot, full = producer_acquire_tma(rows.pipeline, step, 2 * 64 * 576)
    tma_load(sources[0], [page, first, 0], full, rows.halves.index(2 * slot))
    tma_load(sources[0], [page, first, 256], full, rows.halves.index(2 * slot + 1))
    tma_load(sources[1], [page, first, 512], full, rows.rotary.index(slot))


@jit()
def _half(rows: Rows, slot: gl.tensor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return rows.halves.index(2 * slot + HALF).reshape([64, 256])


@jit()
def _copy(staged: Staged, q: gl.tuple, cache: gl.tuple, paging: gl.tuple, slots: gl.tensor, F: gl.constexpr) -> None:
    item, step = 0, 0
    begin, end, request, at = find_range(paging)
    while at < end:
        low, high, length, at = announce(staged.queue, item, slots, paging, (begin, end, request, at))
        _copy_rows(staged.q, item, q, request, 64 * gl.program_id(0))
        for key in range(low, high, 64):
            page, first = locate(paging, request, key, length, F.page_size)
            _copy_rows(staged.k, step, cache, page, first)
            step += 1
        request, item = request + 1, item + 1
    post(staged.queue, item, (0,))


@jit()
def _first_row(posted: gl.tensor, rows: gl.tensor) -> gl.tensor:
    return owner_of(posted) * rows + 64 * gl.program_id(0)


@jit()
def _store_half(
    values: gl.tensor, posted: gl.tensor, out: gl.tensor, parts: gl.tensor, rows: gl.tensor, HALF: gl.constexpr
) -> None:
    offset, count = _first_row(posted, rows) * 512 + 256 * HALF, rows - 64 * gl.program_id(0)
    if number(posted, 5) == 1:
        store_rows(out + offset, 512, values, count)
    else:
        store_rows(parts + offset, 512, values, count)


@jit()
def _scores(staged: Staged, slot: gl.tensor) -> gl.tensor:
    q, k = staged.q, staged.k
    rotary = k.rotary.index(slot).reshape([64, 64]).permute((1, 0))
    pending = hopper.warpgroup_mma(
        q.rotary.index(0).reshape([64, 64]), rotary, zero_sums(64, 16), use_acc=False, is_async=True
    )
    for half in gl.static_range(2):
        pending = hopper.warpgroup_mma(_half(q, 0, half), _half(k, slot, half).permute((1, 0)), pending, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@jit()
def _weigh(
    staged: Staged,
    paging: gl.tuple,
    out: gl.tensor,
    lse: gl.tensor | None,
    parts: gl.tensor,
    part_lse: gl.tensor,
    sinks: gl.tensor | None,
    scale: gl.tensor,
    q_len: gl.tensor,
    heads: gl.tensor,
    F: gl.constexpr,
) -> None:
    handed, own = staged.handed, row_numbers(zero_sums(64, 16))
    row = 64 * gl.program_id(0) + own
    item, step, turn = 0, 0, 0
    posted = read(staged.queue, item)
    while number(posted, 0) > 0:
        length, acc = number(posted, 4), zero_sums(256, 16)
        peak, total = start(zero_sums(64, 16))
        consumer_wait(staged.q.pipeline, item)
        for key in range(number(posted, 2), number(posted, 3), 64):
            page = page_of(paging, number(posted, 1), key, F.page_size)
            slot = consumer_wait(staged.k.pipeline, step)
            scores = _scores(staged, slot)
            if not F.late_scale:
                scores *= scale
            stored = in_cache(page, paging[5])
            if (key + 64 > length - q_len + 1) | ~stored:
                missing = gl.where(stored, gl.maximum(key + 64 - length, 0), 64)
                scores = hide(scores, own * 0 + missing, length - q_len + 1 + row // heads - key + missing)
            weights, kept, peak, total = advance(scores, scale if F.late_scale else 1.0, peak, total)
            operand = as_operand(weights, acc, handed.weights.dtype)
            # This GEMM goes first, so that the hand-over and the other group's scaling hide behind it.
            pending = hopper.warpgroup_mma(operand, _half(staged.k, slot, 0), times_rows(acc, kept), is_async=True)
            producer_acquire(handed.pipeline, turn)
            handed.weights.store(operand)
            handed.factors.store(kept)
            hopper.fence_async_shared()
            producer_commit(handed.pipeline, turn)
            acc, _operand = hopper.warpgroup_mma_wait(0, deps=[pending, operand])
            consumer_release(staged.k.pipeline, step)
            step, turn = step + 1, turn + 1
        consumer_release(staged.q.pipeline, item)

        first, inside = _first_row(posted, q_len * heads), row < q_len * heads
        if number(posted, 5) == 1:
            factor, log_total = with_sinks(peak, total, sinks, row % heads)
            if lse is not None:
                gl.store(lse + first + own, log_total * 0.6931471805599453, mask=inside)
        else:
            factor, log_total = with_sinks(peak, total, None, row)
            gl.store(part_lse + first + own, log_total, mask=inside)
        producer_acquire(handed.pipeline, turn)
        handed.factors.store(factor)
        producer_commit(handed.pipeline, turn)
        _store_half(times_rows(acc, factor), posted, out, parts, q_len * heads, 0)
        item, turn = item + 1, turn + 1
        posted = read(staged.queue, item)


@jit()
def _follow(staged: Staged, out: gl.tensor, parts: gl.tensor, rows: gl.tensor) -> None:
    handed = staged.handed
    item, step, turn = 0, 0, 0
    posted = read(staged.queue, item)
    while number(posted, 0) > 0:
        acc = zero_sums(256, 16)
        by_row: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
        for _key in range(number(posted, 2), number(posted, 3), 64):
            values = _half(staged.k, consumer_wait(staged.k.pipeline, step), 1)
            consumer_wait(handed.pipeline, turn)
            acc = times_rows(acc, handed.factors.load(by_row))
            pending = hopper.warpgroup_mma(handed.weights, values, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, deps=[pending])
            consumer_release(staged.k.pipeline, step)
            consumer_release(handed.pipeline, turn)
            step, turn = step + 1, turn + 1
        consumer_wait(handed.pipeline, turn)
        acc = times_rows(acc, handed.factors.load(by_row))
        consumer_release(handed.pipeline, turn)
        _store_half(acc, posted, out, parts, rows, 1)
        item, turn = item + 1, turn + 1
        posted = read(staged.queue, item)


@jit(varying=("table_stride", "batch", "capacity", "q_len", "heads"))
def mla_decode_kernel(
    q_half: tma.tensor_descriptor,
    q_rotary: tma.tensor_descriptor,
    cache_half: tma.tensor_descriptor,
    cache_rotary: tma.tensor_descriptor,
    lengths: gl.tensor,
    table: gl.tensor,
    slots: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor | None,
    parts: gl.tensor,
    part_lse: gl.tensor,
    sinks: gl.tensor | None,
    scale: gl.tensor,
    table_stride: gl.tensor,
    batch: gl.tensor,
    capacity: gl.tensor,
    q_len: gl.tensor,
    heads: gl.tensor,
    F: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The grid is (tiles of rows, workers). `slots` and the parts are as the portable `combine_kernel` reads them."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    weights = gl.allocate_shared_memory(q_half.dtype, [64, 64], gl.NVMMASharedLayout(128, 16))
    factors = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    staged = Staged(
        new_work_queue(2),
        _new_rows(1, 1, q_half),
        _new_rows(2, 2, cache_half),
        Handed(new_pipeline(1, 1), weights, factors),
    )
    hopper.fence_async_shared()
    paging = lengths, table, table_stride, batch, capacity, cache_half.shape[0]
    gl.warp_specialize(
        [
            (_weigh, (staged, paging, out, lse, parts, part_lse, sinks, scale, q_len, heads, F)),
            (_follow, (staged, out, parts, q_len * heads)),
            (_copy, (staged, (q_half, q_rotary), (cache_half, cache_rotary), paging, slots, F)),
        ],
        [4, 1],
        [192, 72],
    )
