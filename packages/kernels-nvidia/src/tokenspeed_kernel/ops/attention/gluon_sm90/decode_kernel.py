"""Decode for a few rows, each a query token and head, with the keys shared out as in the portable balanced kernel.

It computes the transposes, so that 64 keys fill the long side of the matrix instruction and the rows the short one.
One warp copies keys and values by TMA, and runs ahead across the ends of requests. One warp group does the rest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.attention.gluon_sm90.kv_scheduler import (
    announce,
    find_range,
    locate,
    owner_of,
    page_of,
    prefetch_pages,
)
from tokenspeed_kernel.ops.attention.triton.bounds import in_cache
from tokenspeed_kernel.ops.attention.triton.mainloop import with_sinks
from tokenspeed_kernel.ops.attention.triton.problem import Heads
from tokenspeed_kernel.ops.sm90.language import (
    column_numbers,
    hopper,
    row_numbers,
    tma,
    tma_load,
    zero_sums,
)
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire_tma,
)
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.triton_support import tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. A slot has `keys` and `others`: their values, or in a latent cache their rotary channels."""

    queue: WorkQueue
    pipeline: Pipeline
    keys: Any
    others: Any


@jit()
def _copy(staged: Staged, sources: gl.tuple, paging: gl.tuple, slots: gl.tensor, F: gl.constexpr) -> None:
    SIZE: gl.constexpr = sources[0].block_shape[3]
    PIECES: gl.constexpr = 2 if F.latent else 1
    item, step, head = 0, 0, gl.program_id(0)
    begin, end, request, at = find_range(paging)
    while at < end:
        low, high, length, at = announce(staged.queue, item, slots, paging, (begin, end, request, at))
        for key in range(low, high, 64):
            page, first = locate(paging, request, key, length, F.page_size)
            slot, full = producer_acquire_tma(staged.pipeline, step, 128 * (PIECES * SIZE + sources[1].block_shape[3]))
            for piece in gl.static_range(PIECES):
                tma_load(sources[0], [page, head, first, piece * SIZE], full, staged.keys.index(PIECES * slot + piece))
            tma_load(sources[1], [page, head, first, 2 * SIZE if F.latent else 0], full, staged.others.index(slot))
            step += 1
        request, item = request + 1, item + 1
    post(staged.queue, item, (0,))


@jit()
def _tile(tiles: gl.shared_memory_descriptor, place: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(place).reshape([64, tiles.shape[4]])


@jit()
def _queries(
    q: Heads, request: gl.tensor, q_len: gl.tensor, FIRST: gl.constexpr, SIZE: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    """The spare rows are 0."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [2, 2] if F.rows == 8 else [4, 1], [1, 0])
    row = gl.arange(0, F.rows, gl.SliceLayout(1, layout))[:, None]
    token, head = row // F.group, gl.program_id(0) * F.group + row % F.group
    start = (
        request.to(gl.int64) * q.page_stride + token.to(gl.int64) * q.token_stride + head.to(gl.int64) * q.head_stride
    )
    channels = FIRST + gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]
    return gl.load(q.data + start + channels, mask=token < q_len, other=0.0)


@jit()
def _zero_acc(CHANNELS: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return gl.full([CHANNELS, like.shape[1]], 0.0, gl.float32, like.type.layout)


@jit()
def _store(first: gl.tensor, acc: gl.tensor, inside: gl.tensor) -> None:
    """`first` is each row's address."""
    gl.store(first[None, :] + row_numbers(acc)[:, None], acc.to(first.dtype.element_ty), mask=inside[None, :])


@jit()
def _store_rows(
    target: gl.tensor, row: gl.tensor, lower: gl.tensor, upper: gl.tensor, inside: gl.tensor, F: gl.constexpr
) -> None:
    SIZE: gl.constexpr = lower.shape[0]
    first = target + row * (2 * SIZE if F.latent else SIZE)
    _store(first, lower, inside)
    if F.latent:
        _store(first + SIZE, upper, inside)


@jit()
def _attend(
    staged: Staged,
    paging: gl.tuple,
    q: Heads,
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
    SIZE: gl.constexpr = staged.keys.shape[4]
    PIECES: gl.constexpr = 2 if F.latent else 1
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    queries = gl.allocate_shared_memory(staged.keys.dtype, [PIECES, F.rows, SIZE], swizzled)
    rotary = gl.allocate_shared_memory(staged.keys.dtype, [F.rows, 64], swizzled)
    handed = gl.allocate_shared_memory(staged.keys.dtype, [F.rows, 64], swizzled).permute((1, 0))
    zeros = zero_sums(F.rows, 16)
    token, head = column_numbers(zeros) // F.group, gl.program_id(0) * F.group + column_numbers(zeros) % F.group
    prefetch_pages(paging, F.page_size)
    item, step = 0, 0
    posted = read(staged.queue, item)
    while number(posted, 0) > 0:
        request, length = number(posted, 1), number(posted, 4)
        main = _queries(q, request, q_len, 0, SIZE, F)
        if F.latent:
            more, rest = _queries(q, request, q_len, SIZE, SIZE, F), _queries(q, request, q_len, 2 * SIZE, 64, F)
            queries.index(1).store(more)
            rotary.store(rest)
        queries.index(0).store(main)
        hopper.fence_async_shared()
        lower, upper, totals = _zero_acc(SIZE, zeros), _zero_acc(SIZE, zeros), zeros
        peak = (token * 0).to(gl.float32) - 3e38  # finite, so that a row without keys never meets inf - inf
        for key in range(number(posted, 2), number(posted, 3), 64):
            page = page_of(paging, request, key, F.page_size)
            slot = consumer_wait(staged.pipeline, step)
            keys, others = _tile(staged.keys, PIECES * slot), _tile(staged.others, slot)
            pending = hopper.warpgroup_mma(keys, queries.index(0).permute((1, 0)), zeros, use_acc=False, is_async=True)
            if F.latent:
                more_keys = _tile(staged.keys, 2 * slot + 1)
                pending = hopper.warpgroup_mma(more_keys, queries.index(1).permute((1, 0)), pending, is_async=True)
                pending = hopper.warpgroup_mma(others, rotary.permute((1, 0)), pending, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, deps=[pending]) * scale
            stored = in_cache(page, paging[5])
            if (key + 64 > length - q_len + 1) | ~stored:
                place = row_numbers(zeros)[:, None] + gl.where(stored, gl.minimum(key, length - 64), -64)
                scores = gl.where((place >= key) & (place <= (length - q_len + token)[None, :]), scores, float("-inf"))
            higher = gl.maximum(peak, gl.max(scores, 0))
            weights, kept, peak = gl.exp2(scores - higher[None, :]), gl.exp2(peak - higher)[None, :], higher
            handed.store(weights.to(handed.dtype))
            totals, lower, upper = totals * kept + weights, lower * kept, upper * kept
            hopper.fence_async_shared()
            if F.latent:
                first = hopper.warpgroup_mma(keys.permute((1, 0)), handed, lower, is_async=True)
                second = hopper.warpgroup_mma(more_keys.permute((1, 0)), handed, upper, is_async=True)
                lower, upper = hopper.warpgroup_mma_wait(0, deps=[first, second])
            else:
                first = hopper.warpgroup_mma(others.permute((1, 0)), handed, lower, is_async=True)
                lower = hopper.warpgroup_mma_wait(0, deps=[first])
            consumer_release(staged.pipeline, step)
            step += 1

        row, inside, total = (owner_of(posted) * q_len + token) * heads + head, token < q_len, gl.sum(totals, 0)
        if number(posted, 5) == 1:
            factor, log_total = with_sinks(peak, total, sinks, head)
            _store_rows(out, row, lower * factor[None, :], upper * factor[None, :], inside, F)
            if lse is not None:
                gl.store(lse + row, log_total * 0.6931471805599453, mask=inside)
        else:
            factor, log_total = with_sinks(peak, total, None, head)
            _store_rows(parts, row, lower * factor[None, :], upper * factor[None, :], inside, F)
            gl.store(part_lse + row, log_total, mask=inside)
        item += 1
        posted = read(staged.queue, item)


@jit(varying=("table_stride", "batch", "capacity", "q_len", "heads"))
def decode_kernel(
    q: Heads,
    keys: tma.tensor_descriptor,
    others: tma.tensor_descriptor,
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
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The grid is (KV heads, workers). The descriptors' axes are pages, heads, tokens and channels."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    PIECES: gl.constexpr = 2 if F.latent else 1
    staged = Staged(
        new_work_queue(1),
        new_pipeline(STAGES, 1),
        gl.allocate_shared_memory(keys.dtype, [PIECES * STAGES, 1, 1, 64, keys.block_shape[3]], keys.layout),
        gl.allocate_shared_memory(keys.dtype, [STAGES, 1, 1, 64, others.block_shape[3]], others.layout),
    )
    hopper.fence_async_shared()
    paging = lengths, table, table_stride, batch, capacity, keys.shape[0]
    gl.warp_specialize(
        [
            (_attend, (staged, paging, q, out, lse, parts, part_lse, sinks, scale, q_len, heads, F)),
            (_copy, (staged, (keys, others), paging, slots, F)),
        ],
        [1],
        [72],
    )
