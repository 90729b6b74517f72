"""The warp that decides what a program of the prefill kernel works on next.

An item is one tile of a request's rows, for one KV head and one split of its keys. A row is a pair of token and query
head, head fastest, so the heads of a group share each key that is loaded. Programs draw items from one counter. A few
items are dealt out instead, which spares the launch that clears it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.attention.triton.bounds import first_key, load_lengths, narrow
from tokenspeed_kernel.ops.attention.triton.factors import HeadFactors, times
from tokenspeed_kernel.ops.attention.triton.mainloop import visible
from tokenspeed_kernel.ops.sm90.language import lanes, mbarrier
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.triton_support import tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Batch(NamedTuple):
    """The requests, as `Problem` describes them. The tiles of `abreast` KV heads advance together."""

    q_offsets: Any
    kv_lengths: Any
    leftpad: Any
    size: Any
    tokens: Any
    capacity: Any
    behind: Any
    ahead: Any
    kv_heads: Any
    abreast: Any
    splits: Any


class Item(NamedTuple):
    """Its steps go back from the one that starts at key `top`. After a program's last item comes one without steps."""

    steps: Any
    top: Any
    first: Any  # Keys before this one, and from `end` on, may hold anything.
    end: Any
    shift: Any  # from a token's row of q to its position among the keys
    request: Any  # -1 if the item has no keys
    kv_head: Any
    origin: Any  # the request's first row of keys that are not paged
    row: Any  # counted through the whole batch
    rows: Any
    split: Any
    scale: Any  # of its products, to scores in base 2
    v_scale: Any


class Items(NamedTuple):
    """An item's numbers fill two queues. Drawing one long before it is `wanted` would leave other programs idle."""

    keys: WorkQueue
    rows: WorkQueue
    wanted: Any


@jit()
def clear_kernel(counter: gl.tensor) -> None:
    """It starts when all earlier work has ended. So the kernel after it need wait for it only to use the counter."""
    tl.extra.cuda.gdc_launch_dependents()
    gl.store(counter, 0)


@jit()
def new_items(READERS: gl.constexpr) -> Items:
    wanted = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(wanted, count=1)
    return Items(new_work_queue(READERS), new_work_queue(READERS), wanted)


@jit()
def next_item(items: Items, done: gl.tensor) -> Item:
    keys, rows = read(items.keys, done), read(items.rows, done)
    return Item(
        *(number(keys, 0), number(keys, 1), number(keys, 2), number(keys, 3)),
        *(number(keys, 4), number(keys, 5), number(keys, 6), number(keys, 7)),
        *(number(rows, 0), number(rows, 1), number(rows, 2)),
        *(number(rows, 3).to(gl.float32, bitcast=True), number(rows, 4).to(gl.float32, bitcast=True)),
    )


@jit()
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b)


@jit()
def _plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@jit()
def _extents(offsets: gl.tensor, request: gl.tensor, size: gl.tensor, rows: gl.tensor, least: gl.tensor) -> gl.tuple:
    """The first row of each of a run of requests, and its count of them, by the rules of `bounds`."""
    start = narrow(gl.load(offsets + request, mask=(request >= 0) & (request <= size), other=0))
    end = narrow(gl.load(offsets + request + 1, mask=request < size, other=rows))
    start = gl.associative_scan(gl.where(request > size, rows, start), 0, _larger)
    start = gl.minimum(gl.maximum(start, least), rows)
    return start, gl.minimum(gl.maximum(end, start), rows) - start


@jit()
def pick(values: gl.tensor, chosen: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(chosen, values, 0), 0)


@jit()
def _divided(count: gl.tensor, by: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """`divmod` without signs, which is quicker."""
    quotient = (count.to(gl.uint32) // gl.cast(by, gl.uint32)).to(gl.int32)
    return quotient, count - quotient * by


@jit()
def _describe(batch: Batch, queries: gl.tuple, keys: gl.tuple, F: gl.constexpr) -> gl.tuple:
    """The fields of an `Item`, from its place among its request's. The last tiles see the most keys, and go first."""
    place, request, start, count = queries
    origin, length, end, begin = keys
    KEYS: gl.constexpr = F.tiling.keys
    ROWS: gl.constexpr = 64 * F.tiling.groups
    tiles = gl.cdiv(count * F.group, ROWS)
    place, head = _divided(place, batch.abreast)
    place, split = _divided(place, batch.splits)
    section, later = _divided(place, tiles)
    tile, kv_head = tiles - 1 - later, section * batch.abreast + head
    row, cached = tile * ROWS, length - count
    rows = gl.minimum(count * F.group - row, ROWS)
    first = visible(cached, end, batch.behind, batch.ahead, begin)[0]
    low = visible(cached + row // F.group, end, batch.behind, batch.ahead, begin)[0]
    high = visible(cached + (row + rows - 1) // F.group, end, batch.behind, batch.ahead, begin)[1]

    share = _divided(gl.cdiv(high, KEYS) - low // KEYS + batch.splits - 1, batch.splits)[0]
    share = gl.maximum(share, F.least_split_keys // KEYS)
    bottom = low // KEYS + split * share
    steps = gl.minimum(gl.cdiv(high, KEYS) - bottom, share)
    top = (bottom + steps - 1) * KEYS
    if (low >= high) | (steps <= 0):  # One step of no keys gives the rows their zeros.
        steps, top, end, request = 1, 0, 0, -1
    return steps, top, first, end, cached - start, request, kv_head, origin, start * F.group + row, rows, split


@jit()
def schedule(
    items: Items,
    batch: Batch,
    counter: gl.tensor,
    dealt: gl.tensor,
    scale: gl.tensor,
    v_scale: gl.tensor,
    q_factor: HeadFactors | gl.tensor | None,
    k_factor: HeadFactors | gl.tensor | None,
    v_factor: HeadFactors | gl.tensor | None,
    F: gl.constexpr,
) -> None:
    """A program's items only rise, so it passes over the requests once, with one in each lane.

    Request -1 is the padding before the first offset, and request `batch.size` that after the last. The other warps
    touch no global memory before their first item, so this one waits for the kernel before on behalf of all.
    """
    if dealt != 0:
        tl.extra.cuda.gdc_wait()
    drawn, posted, items_before, rows_before, keys_before = gl.program_id(0), 0, 0, 0, 0
    for run in range(-1, batch.size + 1, 32):
        request = run + lanes(32)
        if F.page_size:
            length, end = load_lengths(batch.kv_lengths, request, batch.size, batch.capacity)
            origin = request * 0
        else:
            origin, length = _extents(batch.kv_lengths, request, batch.size, batch.capacity, keys_before)
            length, keys_before = gl.where((request >= 0) & (request < batch.size), length, 0), gl.max(origin, 0)
            end = length
        begin = request * 0 + first_key(batch.leftpad, request, batch.size)
        start, count = _extents(batch.q_offsets, request, batch.size, batch.tokens, rows_before)
        owned = gl.cdiv(count * F.group, 64 * F.tiling.groups) * batch.kv_heads * batch.splits
        after = items_before + gl.associative_scan(owned, 0, _plus)
        items_before, rows_before = gl.max(after, 0), gl.max(start, 0)
        while drawn < items_before:
            chosen = (after - owned <= drawn) & (drawn < after)
            queries = (
                pick(drawn - after + owned, chosen),
                pick(request, chosen),
                pick(start, chosen),
                pick(count, chosen),
            )
            keys = pick(origin, chosen), pick(length, chosen), pick(end, chosen), pick(begin, chosen)
            numbers = _describe(batch, queries, keys, F)
            post(items.keys, posted, numbers[:8])
            scores = times(scale, q_factor, k_factor, numbers[5], numbers[6]).to(gl.int32, bitcast=True)
            values = times(v_scale, v_factor, None, numbers[5], numbers[6]).to(gl.int32, bitcast=True)
            post(items.rows, posted, (numbers[8], numbers[9], numbers[10], scores, values))
            if dealt != 0:  # Back and forth, so that a short item follows a long one.
                drawn = 2 * (posted + 1) * gl.num_programs(0) - 1 - drawn
            else:
                mbarrier.wait(items.wanted, posted & 1)
                tl.extra.cuda.gdc_wait()
                drawn = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
            posted += 1
    post(items.keys, posted, (0,))
    post(items.rows, posted, (0,))
