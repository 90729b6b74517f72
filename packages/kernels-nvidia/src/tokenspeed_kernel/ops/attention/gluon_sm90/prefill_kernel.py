"""Attention of many rows over ragged or paged keys, with one program for each SM.

One warp schedules and three load. Each of two or three warp groups takes 64 rows of a tile, and computes its softmax
while the tensor cores serve the others. In its turn on those, a group multiplies the weights of the step before by
their values, and its queries by this step's keys. That holds across tiles too, so they also work while it stores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.attention.gluon_sm90.producers import (
    Paging,
    load_keys,
    load_queries,
    new_stream,
    viewed,
)
from tokenspeed_kernel.ops.attention.gluon_sm90.softmax import (
    advance_lazily,
    columns_between,
    keep,
    row_max,
    start,
    times_rows,
    unpaired,
    weigh,
    without,
)
from tokenspeed_kernel.ops.attention.gluon_sm90.tile_scheduler import Batch, Items, new_items, next_item, schedule
from tokenspeed_kernel.ops.attention.triton.factors import HeadFactors
from tokenspeed_kernel.ops.attention.triton.mainloop import tanh, visible, with_sinks
from tokenspeed_kernel.ops.attention.triton.problem import Heads
from tokenspeed_kernel.ops.sm90.language import column_numbers, for_storing, hopper, row_numbers, tma, zero_sums
from tokenspeed_kernel.ops.sm90.pipeline import Stream, consumer_release, consumer_wait
from tokenspeed_kernel.ops.triton_support import tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory."""

    items: Items
    q: Stream
    k: Stream
    v: Stream
    gaps: Any


class Results(NamedTuple):
    """With several splits, `out` and `lse` are the parts for `combine`, which also adds the sinks."""

    out: Any
    lse: Any
    sinks: Any


class Target(NamedTuple):
    """What a group keeps of an item, to store its own rows."""

    row: Any
    rows: Any
    kv_head: Any
    split: Any
    v_scale: Any


@jit()
def _take_turn(GROUP: gl.constexpr) -> None:
    """Each group has a named barrier, at which the one before it arrives. Triton numbers its own from 0.

    Left to themselves, the groups may fall into step, and then the tensor cores idle through every softmax.
    """
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [gl.to_tensor(15 - GROUP)], gl.int32, False, 1)


@jit()
def _pass_turn(F: gl.constexpr, GROUP: gl.constexpr) -> None:
    NEXT: gl.constexpr = (GROUP + 1) % F.tiling.groups
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [gl.to_tensor(15 - NEXT)], gl.int32, False, 1)


@jit()
def _times_values(
    staged: Staged, step: gl.tensor, pairs: gl.tensor, acc: gl.tensor, F: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """Start adding a step's weights, times its values."""
    values = viewed(staged.v, consumer_wait(staged.v.pipeline, step), F.tiling.keys, F.v_size)
    weights = unpaired(pairs, acc, values.dtype)
    _take_turn(GROUP)
    return hopper.warpgroup_mma(weights, values, acc, is_async=True), weights


@jit()
def _times_keys(staged: Staged, step: gl.tensor, q_slot: gl.tensor, F: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """Start the queries' products with a step's keys, and give those and the keys' `gaps`."""
    WIDTH: gl.constexpr = staged.k.tiles.shape[2]
    PIECES: gl.constexpr = F.k_size // WIDTH
    slot = consumer_wait(staged.k.pipeline, step)
    products = zero_sums(F.tiling.keys, 256 // staged.k.tiles.dtype.primitive_bitwidth)
    for piece in gl.static_range(PIECES):
        queries = viewed(staged.q, (q_slot * PIECES + piece) * F.tiling.groups + GROUP, 64, WIDTH)
        keys = viewed(staged.k, slot * PIECES + piece, F.tiling.keys, WIDTH).permute((1, 0))
        products = hopper.warpgroup_mma(queries, keys, products, use_acc=piece > 0, is_async=True)
    _pass_turn(F, GROUP)
    whole: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    return products, staged.gaps.index(slot).load(whole) if F.page_size else gl.full([4], 0, gl.int32, whole)


@jit()
def _wait_for_sum(staged: Staged, step: gl.tensor, summing: gl.tuple, F: gl.constexpr) -> gl.tensor:
    """The products with the next step's keys stay under way, one for each piece."""
    acc, _weights = hopper.warpgroup_mma_wait(F.k_size // staged.k.tiles.shape[2], deps=summing)
    consumer_release(staged.v.pipeline, step)
    return acc


@jit()
def _wait_for_products(staged: Staged, step: gl.tensor, pending: gl.tensor) -> gl.tensor:
    products = hopper.warpgroup_mma_wait(0, deps=[pending])
    consumer_release(staged.k.pipeline, step)
    return products


@jit()
def _scores(products: gl.tensor, scale: gl.tensor, cap: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """And the factor that they still lack, which costs nothing in the exponential."""
    if F.capped:
        products, scale = cap * tanh(products * (scale / cap)), gl.to_tensor(1.0)
    return products, scale


@jit()
def _masked(
    scores: gl.tensor, scale: gl.tensor, own: gl.tuple, key: gl.tensor, gaps: gl.tensor, F: gl.constexpr
) -> gl.tuple:
    """For the step that starts at `key`. Each row sees its `own` range of keys, but for the `gaps`."""
    masks = without(columns_between(own[0] - key, own[1] - key), gaps)
    if not F.late_scale:  # -inf needs a positive factor.
        scores, scale = scores * scale, gl.to_tensor(1.0)
    return keep(scores, masks), scale


@jit()
def _out_rows(tile: gl.tensor, target: Target, batch: Batch, F: gl.constexpr) -> gl.tuple:
    """Where a tile's rows go, their query heads, and whether they exist."""
    row = (target.row + row_numbers(tile)).to(gl.uint32)
    token, head = row // F.group, target.kv_head * F.group + (row % F.group).to(gl.int32)
    heads = batch.kv_heads * F.group
    place = token.to(gl.int64) * (heads * batch.splits).to(gl.uint32).to(gl.int64) + (target.split * heads + head)
    return place, head, row_numbers(tile) < target.rows


@jit()
def _store(results: Results, state: gl.tuple, target: Target, batch: Batch, F: gl.constexpr) -> None:
    acc, peak, totals = state
    total = gl.convert_layout(gl.sum(totals, 1), peak.type.layout, assert_trivial=True)
    DTYPE: gl.constexpr = results.out.dtype.element_ty
    place, head, inside = _out_rows(peak[:, None], target, batch, F)
    factor, log_total = with_sinks(peak, total, results.sinks, head)
    if results.lse is not None:
        gl.store(results.lse + place, log_total * (1.0 if DTYPE.is_fp32() else 0.6931471805599453), mask=inside)
    values = times_rows(acc, factor * target.v_scale).to(DTYPE)
    if not DTYPE.is_fp32():  # Four threads' float32 pairs fill a sector as they lie.
        values = for_storing(values)
    place, _, inside = _out_rows(values, target, batch, F)
    gl.store(results.out + place[:, None] * F.v_size + column_numbers(values)[None, :], values, mask=inside[:, None])


@jit()
def _attend(
    staged: Staged, batch: Batch, cap: gl.tensor, results: Results, F: gl.constexpr, GROUP: gl.constexpr
) -> None:
    """A program's last item is followed by one without steps, whose products go unused."""
    KEYS: gl.constexpr = F.tiling.keys
    DTYPE: gl.constexpr = staged.v.tiles.dtype
    done, step = 0, 0
    if F.tiling.groups == GROUP + 1:  # The last group opens the first turn.
        _pass_turn(F, GROUP)
    item, q_slot = next_item(staged.items, done), consumer_wait(staged.q.pipeline, done)
    _take_turn(GROUP)
    started, top_gaps = _times_keys(staged, step, q_slot, F, GROUP)
    top_products = _wait_for_products(staged, step, started)
    while item.steps > 0:
        row, reach = item.row + 64 * GROUP, (item.end, batch.behind, batch.ahead, item.first)
        own = visible(((row + row_numbers(top_products)).to(gl.uint32) // F.group).to(gl.int32) + item.shift, *reach)
        scores, scale = _scores(top_products, item.scale, cap, F)
        scores, scale = _masked(scores, scale, own, item.top, top_gaps, F)
        peak = gl.maximum(start(scores)[0], row_max(scores) * scale)
        weights, totals = weigh(scores, scale, peak, DTYPE)
        acc, key = zero_sums(F.v_size, 16), item.top

        # Every row of the group sees these keys.
        low = visible((row + 63) // F.group + item.shift, *reach)[0]
        high = visible(row // F.group + item.shift, *reach)[1]
        first, step = step, step + item.steps
        for later in range(first + 1, step):
            adding, key = _times_values(staged, later - 1, weights, acc, F, GROUP), key - KEYS
            pending, gaps = _times_keys(staged, later, q_slot, F, GROUP)
            acc = _wait_for_sum(staged, later - 1, adding, F)
            scores, scale = _scores(_wait_for_products(staged, later, pending), item.scale, cap, F)
            if (key < low) | (key + KEYS > high) | (gl.max(gaps.to(gl.uint32), 0) != 0):
                scores, scale = _masked(scores, scale, own, key, gaps, F)
            weights, acc, peak, totals = advance_lazily(scores, scale, (acc, peak, totals), DTYPE)
        consumer_release(staged.q.pipeline, done)

        target = Target(row, item.rows - 64 * GROUP, item.kv_head, item.split, item.v_scale)
        summing, done = _times_values(staged, step - 1, weights, acc, F, GROUP), done + 1
        item, q_slot = next_item(staged.items, done), consumer_wait(staged.q.pipeline, done)
        coming, top_gaps = _times_keys(staged, step, q_slot, F, GROUP)
        acc = _wait_for_sum(staged, step - 1, summing, F)
        if target.rows > 0:
            _store(results, (acc, peak, totals), target, batch, F)
        top_products = _wait_for_products(staged, step, coming)


@jit(
    varying=(
        *("size", "tokens", "table_stride", "capacity", "pages"),
        *("behind", "ahead", "kv_heads", "abreast", "splits", "dealt"),
    )
)
def prefill_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    k_boxes: tma.tensor_descriptor | None,
    v_boxes: tma.tensor_descriptor | None,
    q_factor: HeadFactors | gl.tensor | None,
    k_factor: HeadFactors | gl.tensor | None,
    v_factor: HeadFactors | gl.tensor | None,
    scale: gl.tensor,
    v_scale: gl.tensor,
    cap: gl.tensor,
    results: Results,
    counter: gl.tensor,
    dealt: gl.tensor,
    q_offsets: gl.tensor,
    kv_lengths: gl.tensor,
    leftpad: gl.tensor | None,
    table: gl.tensor | None,
    table_stride: gl.tensor,
    pages: gl.tensor,
    size: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    behind: gl.tensor,
    ahead: gl.tensor,
    kv_heads: gl.tensor,
    abreast: gl.tensor,
    splits: gl.tensor,
    F: gl.constexpr,
) -> None:
    """`counter` starts at 0 unless items are `dealt`. The axes of the boxes are pages, heads, tokens and channels."""
    SPLIT: gl.constexpr = results.out.dtype.element_ty.is_fp32()
    if SPLIT:
        tl.extra.cuda.gdc_launch_dependents()
    T: gl.constexpr = F.tiling
    batch = Batch(
        q_offsets, kv_lengths, leftpad, size, tokens, capacity, behind, ahead, kv_heads, abreast, splits if SPLIT else 1
    )
    paging = Paging(table, table_stride, pages)
    staged = Staged(
        new_items(T.groups + 3),
        new_stream(q, T.q_slots, 64 * T.groups, F.k_size, T.groups),
        new_stream(k, T.kv_slots, T.keys, F.k_size, T.groups),
        new_stream(v, T.kv_slots, T.keys, F.v_size, T.groups),
        gl.allocate_shared_memory(gl.int32, [T.kv_slots, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    hopper.fence_async_shared()
    if T.groups == 2:
        gl.warp_specialize(
            [
                (_attend, (staged, batch, cap, results, F, 0)),
                (_attend, (staged, batch, cap, results, F, 1)),
                (schedule, (staged.items, batch, counter, dealt, scale, v_scale, q_factor, k_factor, v_factor, F)),
                (load_queries, (staged.items, staged.q, q, F)),
                (load_keys, (staged.items, staged.k, staged.gaps, (k, k_boxes), paging, F, False)),
                (load_keys, (staged.items, staged.v, staged.gaps, (v, v_boxes), paging, F, True)),
            ],
            [4, 1, 1, 1, 1],
            [T.registers] + [504 - 2 * T.registers] * 4,
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (staged, batch, cap, results, F, 0)),
                (_attend, (staged, batch, cap, results, F, 1)),
                (_attend, (staged, batch, cap, results, F, 2)),
                (schedule, (staged.items, batch, counter, dealt, scale, v_scale, q_factor, k_factor, v_factor, F)),
                (load_queries, (staged.items, staged.q, q, F)),
                (load_keys, (staged.items, staged.k, staged.gaps, (k, k_boxes), paging, F, False)),
                (load_keys, (staged.items, staged.v, staged.gaps, (v, v_boxes), paging, F, True)),
            ],
            [4, 4, 1, 1, 1, 1],
            [T.registers] * 2 + [512 - 3 * T.registers] * 4,
        )
