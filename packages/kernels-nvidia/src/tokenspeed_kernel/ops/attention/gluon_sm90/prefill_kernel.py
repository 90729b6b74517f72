"""Causal attention over a ragged batch, with one program for each SM.

A tile is 128 tokens of one head. One warp draws tiles from a counter and copies their operands by TMA. Two warp groups
take 64 rows each, and compute the softmax of one step while the tensor cores multiply the values of the step before.

The rows after a request's last key belong to another request, and a NaN there would survive a weight of 0. So the
descriptors of k and v have an axis of 128 rows that can start at any token, and a short last step starts at a negative
place on it: TMA fills the first rows with zeros, and the keys end at row 127.
"""

from __future__ import annotations

from typing import NamedTuple

from tokenspeed_kernel.ops.attention.gluon_sm90.softmax import advance, as_operand, hide, rescaled, start, times_rows
from tokenspeed_kernel.ops.attention.triton.bounds import ragged_tile
from tokenspeed_kernel.ops.attention.triton.mainloop import with_sinks
from tokenspeed_kernel.ops.sm90.language import (
    for_storing,
    hopper,
    lanes,
    pinned,
    row_numbers,
    store_rows,
    tma,
    tma_load,
    zero_sums,
)
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    Stream,
    consumer_release,
    consumer_wait,
    hold,
    new_pipeline,
    producer_acquire,
    producer_acquire_tma,
    producer_commit,
)
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. `turns` holds no data: it makes the two groups use the tensor cores alternately."""

    queue: WorkQueue
    q: Stream
    k: Stream
    v: Stream
    turns: Pipeline


@jit()
def _steps(place: gl.tensor, keys: gl.tensor, behind: gl.tensor) -> gl.tensor:
    """A tile's steps go from its own keys back to the first that it sees."""
    return gl.where(keys > 0, place // 128 - gl.maximum(place - behind, 0) // 128 + 1, 1)


@jit()
def _copy_keys(
    stream: Stream,
    step: gl.tensor,
    source: tma.tensor_descriptor,
    token: gl.tensor,
    head: gl.tensor,
    missing: gl.tensor,
) -> None:
    slot, full = producer_acquire_tma(stream.pipeline, step, 2 * 128 * source.block_shape[3])
    tma_load(source, [token, head, -missing, 0], full, stream.tiles.index(slot))


@jit()
def _copy(staged: Staged, sources: gl.tuple, offsets: gl.tensor, counter: gl.tensor, sizes: gl.tuple) -> None:
    q, k, v = sources
    batch, tokens, heads, group, behind = sizes
    items = (tokens // 128 + batch + 2) * heads
    item, posted, step = gl.program_id(0), 0, 0
    while item < items:
        # The last tiles of a request see the most keys, so they go first.
        tile, head = (items - 1 - item) // heads, item % heads
        request, origin, count, tile = ragged_tile(offsets, tile, batch, tokens, lanes(128), 1, 128)
        keys, place = gl.where((request >= 0) & (request < batch), count, 0), tile * 128
        if (place >= 0) & (place < count):
            steps, missing = _steps(place, keys, behind), gl.minimum(gl.maximum(place + 128 - keys, 0), 128)
            post(staged.queue, posted, (steps, origin + place, count - place, missing, head))
            token, kv_head = origin + place, head // group
            _copy_keys(staged.k, step, k, token, kv_head, missing)
            _, full = producer_acquire_tma(staged.q.pipeline, posted, 2 * 128 * q.block_shape[2])
            for half in gl.static_range(2):
                tma_load(q, [head, token + 64 * half, 0], full, staged.q.tiles.index(half))
            for _ahead in range(steps - 1):
                _copy_keys(staged.k, step + 1, k, token - 128, kv_head, 0)
                _copy_keys(staged.v, step, v, token, kv_head, missing)
                token, missing, step = token - 128, missing * 0, step + 1
            _copy_keys(staged.v, step, v, token, kv_head, missing)
            posted, step = posted + 1, step + 1
        item = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    post(staged.queue, posted, (0,))


@jit()
def _keys(stream: Stream, step: gl.tensor) -> gl.shared_memory_descriptor:
    return stream.tiles.index(consumer_wait(stream.pipeline, step)).reshape([128, stream.tiles.shape[4]])


@jit()
def _attend(
    staged: Staged,
    out: gl.tensor,
    lse: gl.tensor | None,
    sinks: gl.tensor | None,
    scale: gl.tensor,
    heads: gl.tensor,
    behind: gl.tensor,
    F: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = staged.q.tiles.shape[3]
    queries = staged.q.tiles.index(GROUP).reshape([64, SIZE])
    zeros = zero_sums(128, 16)
    rows = 64 * GROUP + row_numbers(zeros)
    item, step, turn = 0, 0, 0
    posted = read(staged.queue, item)
    while number(posted, 0) > 0:
        steps, missing = number(posted, 0), number(posted, 3)
        consumer_wait(staged.q.pipeline, item)
        pending = hopper.warpgroup_mma(
            queries, _keys(staged.k, step).permute((1, 0)), zeros, use_acc=False, is_async=True
        )
        scores = hopper.warpgroup_mma_wait(0, deps=[pending])
        consumer_release(staged.k.pipeline, step)
        if not F.late_scale:
            scores *= scale
        scores = hide(scores, gl.maximum(rows - behind, 0) + missing, rows + 1 + missing)
        peak, total = start(scores)
        weights, _, peak, total = advance(scores, scale if F.late_scale else 1.0, peak, total)
        acc = zero_sums(SIZE, 16)
        operand = as_operand(weights, acc, queries.dtype)

        for back in range(128, 128 * steps, 128):
            keys = _keys(staged.k, step + 1).permute((1, 0))
            if F.take_turns:
                if GROUP == 0:
                    producer_acquire(staged.turns, turn)
                else:
                    consumer_wait(staged.turns, turn)
            pending = hopper.warpgroup_mma(queries, keys, zeros, use_acc=False, is_async=True)
            summing = hopper.warpgroup_mma(operand, _keys(staged.v, step), acc, is_async=True)
            if F.take_turns:
                if GROUP == 0:
                    producer_commit(staged.turns, turn)
                else:
                    consumer_release(staged.turns, turn)
            scores = hopper.warpgroup_mma_wait(1, deps=[pending])
            consumer_release(staged.k.pipeline, step + 1)
            if not F.late_scale:
                scores *= scale
            if F.windowed:
                scores = hide(scores, gl.maximum(rows + back - behind, 0), rows * 0 + 128)
            weights, kept, peak, total = advance(scores, scale if F.late_scale else 1.0, peak, total, SLACK=4)
            weights = pinned(weights)
            hold(staged.v.pipeline, step)
            acc, _operand = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
            consumer_release(staged.v.pipeline, step)
            operand, acc = as_operand(weights, acc, queries.dtype), rescaled(acc, kept)
            step, turn = step + 1, turn + 1

        consumer_release(staged.q.pipeline, item)
        summing = hopper.warpgroup_mma(operand, _keys(staged.v, step), acc, is_async=True)
        acc, _operand = hopper.warpgroup_mma_wait(0, deps=[summing, operand])
        consumer_release(staged.v.pipeline, step)

        token, count, head = number(posted, 1) + 64 * GROUP, number(posted, 2) - 64 * GROUP, number(posted, 4)
        factor, log_total = with_sinks(peak, total, sinks, head)
        first = token.to(gl.int64) * heads + head
        result = for_storing(times_rows(acc, factor).to(queries.dtype))
        store_rows(out + first * SIZE, heads * SIZE, result, count)
        if lse is not None:
            own = row_numbers(zeros)
            gl.store(lse + first + own * heads, log_total * 0.6931471805599453, mask=own < count)
        item, step = item + 1, step + 1
        posted = read(staged.queue, item)


@jit(varying=("batch", "tokens", "heads", "group", "behind"))
def prefill_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    offsets: gl.tensor,
    counter: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor | None,
    sinks: gl.tensor | None,
    scale: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    behind: gl.tensor,
    F: gl.constexpr,
) -> None:
    """`counter` starts at 0. A query sees `behind` keys before its own."""
    SIZE: gl.constexpr = q.block_shape[2]
    STAGES: gl.constexpr = 256 // SIZE
    queue = new_work_queue(2)
    staged = Staged(
        queue,
        Stream(new_pipeline(1, 2), gl.allocate_shared_memory(q.dtype, [2, 1, 64, SIZE], q.layout)),
        Stream(new_pipeline(STAGES, 2), gl.allocate_shared_memory(k.dtype, [STAGES, 1, 1, 128, SIZE], k.layout)),
        Stream(new_pipeline(STAGES, 2), gl.allocate_shared_memory(v.dtype, [STAGES, 1, 1, 128, SIZE], v.layout)),
        new_pipeline(1, 1) if F.take_turns else queue.pipeline,  # The memory of an unused barrier would be given away.
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (staged, out, lse, sinks, scale, heads, behind, F, 0)),
            (_attend, (staged, out, lse, sinks, scale, heads, behind, F, 1)),
            (_copy, (staged, (q, k, v), offsets, counter, (batch, tokens, heads, group, behind))),
        ],
        [4, 1],
        [232, 40],
    )
