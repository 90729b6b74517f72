"""One warp finding its program's share of a batch's keys.

The requests lie end to end on a line, each with one place for its start and one for each step of 64 keys. The second
axis of the grid numbers the workers, which get equal ranges of the line. `paging` is the lengths, the page table and
its stride, the batch size, the most keys that a row of the table has room for, and the cache's number of pages.

Slots after a request's last key may hold NaN. So a short last step starts that many rows earlier: TMA reads the page's
earlier keys there, or zeros before the page's start, and they get no weight. For a page outside the cache it reads
only zeros, and the group that computes the weights looks up the id again to hide them.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import in_cache, load_lengths, narrow
from tokenspeed_kernel.ops.sm90.language import lanes
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, number, post
from tokenspeed_kernel.ops.triton_support import prefetch, tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def cost_of(length: gl.tensor) -> gl.tensor:
    return gl.cdiv(length, 64) + 1


@jit()
def _costs(paging: gl.tuple, first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Of so many requests from `first` on."""
    lengths, _, _, batch, capacity, _ = paging
    request = first + gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [1], [0]))
    return gl.where(request < batch, cost_of(load_lengths(lengths, request, batch, capacity)[1]), 0)


@jit()
def prefetch_pages(paging: gl.tuple, PAGE: gl.constexpr) -> None:
    """Start moving page numbers into L2: those of the request that is this worker's if all are equally long."""
    _, table, stride, batch, capacity, _ = paging
    request = (gl.program_id(1).to(gl.int64) * batch // gl.num_programs(1)) * stride
    prefetch(table + request + gl.minimum(8 * lanes(128), capacity // PAGE - 1))


@jit()
def _search(paging: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    costs = _costs(paging, 0, COUNT)
    total = gl.sum(costs, 0)
    if COUNT > 32:
        for first in range(COUNT, paging[3], COUNT):
            total += gl.sum(_costs(paging, first, COUNT), 0)
    worker, workers = gl.program_id(1), gl.minimum(gl.num_programs(1), total)
    share, spare = total // workers, total % workers
    begin = gl.where(worker < workers, worker * share + worker * spare // workers, 0)
    end = gl.where(worker < workers, (worker + 1) * share + (worker + 1) * spare // workers, 0)

    request, at, searched = 0, 0, 0
    while request == searched:
        if COUNT > 32 and searched > 0:
            costs = _costs(paging, searched, COUNT)
        passed = at + tl.cumsum(costs, 0) <= begin
        request += gl.sum(passed.to(gl.int32), 0)
        at += gl.sum(gl.where(passed, costs, 0), 0)
        searched += COUNT
    return begin, end, request, at


@jit()
def find_range(paging: gl.tuple) -> gl.tuple:
    """Where this worker's range begins and ends, the request in which it begins, and where that request starts.

    A worker that the line is too short for gets a range that ends at 0. No key is on its way yet, so a small batch
    has a shorter search.
    """
    if paging[3] <= 32:
        begin, end, request, at = _search(paging, 32)
    else:
        begin, end, request, at = _search(paging, 256)
    return begin, end, request, at


@jit()
def announce(queue: WorkQueue, item: gl.tensor, slots: gl.tensor, paging: gl.tuple, span: gl.tuple) -> gl.tuple:
    """This worker's keys of a request, its length, and where the next one starts.

    The work queue gets 1, the request, the first key, the end of the keys, the length, and whether that is all of them.
    `slots` is as the portable `combine_kernel` reads it.
    """
    begin, end, request, at = span
    length, keys = load_lengths(paging[0], request, paging[3], paging[4])
    after = at + cost_of(keys)
    low, high = gl.maximum(begin - at - 1, 0) * 64, gl.minimum((end - at - 1) * 64, keys)
    post(queue, item, (1, request, low, high, length, ((at >= begin) & (after <= end)).to(gl.int32)))
    slot, leads = request + gl.program_id(1), gl.program_id(0) == 0
    gl.store(slots + 2 * request, slot, mask=(at >= begin) & leads)
    gl.store(slots + 2 * request + 1, slot, mask=(after <= end) & leads)
    return low, high, length, after


@jit()
def owner_of(posted: gl.tensor) -> gl.tensor:
    """Where the announced rows go: the request's place in the result if it is whole, else a slot of the parts."""
    return (number(posted, 1) + gl.where(number(posted, 5) == 1, 0, gl.program_id(1))).to(gl.int64)


@jit()
def page_of(paging: gl.tuple, request: gl.tensor, key: gl.tensor, PAGE: gl.constexpr) -> gl.tensor:
    return gl.load(paging[1] + request.to(gl.int64) * paging[2] + key // PAGE)


@jit()
def locate(paging: gl.tuple, request: gl.tensor, key: gl.tensor, length: gl.tensor, PAGE: gl.constexpr) -> gl.tuple:
    """The page of the step from `key` on, and its first row there."""
    page = page_of(paging, request, key, PAGE)
    return gl.where(in_cache(page, paging[5]), narrow(page), -1), key % PAGE - gl.maximum(key + 64 - length, 0)
