"""Decode with the work shared out on the device.

Lay the key tiles of all requests end to end, and give each worker an equal stretch. Every worker reads the lengths and
finds its own stretch, so the grid depends on neither the lengths nor the context limit. A request that lies within one
stretch is finished at once. The others leave one part per worker for `combine`, in slot `request + worker`: along the
line one of the two always rises, so no slot is used twice.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import load_lengths
from tokenspeed_kernel.ops.attention.triton.operands import VARYING, Heads
from tokenspeed_kernel.ops.attention.triton.rows import store_final, store_part, times, visible
from tokenspeed_kernel.ops.attention.triton.sweep import sweep
from tokenspeed_kernel.ops.triton_support import jit, tl


@jit()
def _work(
    lengths: tl.tensor,
    request: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    reach: tl.tensor,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A request's range of visible keys, its cost in tiles, and its length. Starting a request costs one more tile."""
    length, high = load_lengths(lengths, request, batch, capacity)
    low = tl.minimum(tl.maximum(length - reach, 0), high)
    return low, high, tl.where(request < batch, tl.cdiv(high, T.keys) - low // T.keys + 1, 0), length


@jit(varying=VARYING)
def balanced_attention_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    slots: tl.tensor,
    kv_lengths: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor | None,
    parts: tl.tensor,
    part_lse: tl.tensor,
    sinks: tl.tensor | None,
    q_factor: tl.tensor | None,
    k_factor: tl.tensor | None,
    v_factor: tl.tensor | None,
    scale: tl.tensor,
    v_scale: tl.tensor,
    cap: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    q_heads: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (KV heads x row tiles, workers). `slots` receives each request's first and last slot.

    The other arguments are those of `tiled_attention_kernel`.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    group: tl.constexpr = F.group
    worker, reach = tl.program_id(1), q_len + behind
    some = tl.arange(0, 256)
    first_costs = _work(kv_lengths, some, batch, capacity, reach, T)[2]
    all_costs = first_costs
    for first in range(256, batch, 256):
        all_costs += _work(kv_lengths, first + some, batch, capacity, reach, T)[2]
    total = tl.sum(all_costs)
    workers = tl.minimum(tl.num_programs(1), total)
    if worker >= workers:
        return
    share, spare = total // workers, total % workers
    begin = worker * share + worker * spare // workers
    end = (worker + 1) * share + (worker + 1) * spare // workers

    # Find the request in which this stretch begins, and where that request starts on the line.
    passed = tl.cumsum(first_costs, 0) <= begin
    request, at = tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, first_costs, 0))
    searched = 256
    while request == searched:
        costs = _work(kv_lengths, searched + some, batch, capacity, reach, T)[2]
        also = at + tl.cumsum(costs, 0) <= begin
        request += tl.sum(also.to(tl.int32))
        at += tl.sum(tl.where(also, costs, 0))
        searched += 256

    row_tiles = tl.cdiv(q_len * group, T.rows)
    kv_head = tl.program_id(0) // row_tiles
    scale, v_scale = times(scale, q_factor, k_factor), times(v_scale, v_factor, None)
    while at < end:
        # Counted from the batch's start, the rows change with the request. Otherwise the compiler would lift their
        # addresses out of this loop, and hold them in registers that the inner loop needs.
        packed = request * q_len * group + tl.program_id(0) % row_tiles * T.rows + tl.arange(0, T.rows)
        token, head = packed // group - request * q_len, kv_head * group + packed % group
        inside = token < q_len
        low, high, cost, length = _work(kv_lengths, request, batch, capacity, reach, T)
        first_tile = low // T.keys - 1 - at
        span = tl.maximum(low, (first_tile + begin) * T.keys), tl.minimum(high, (first_tile + end) * T.keys)
        shared = visible(length - 1, high, behind, ahead)[0], visible(length - q_len, high, behind, ahead)[1]
        own = visible(length - q_len + token, high, behind, ahead)
        origin = table + request.to(tl.int64) * table_stride
        rows = request, token, head, inside
        state = sweep(q, k, v, rows, kv_head, origin, pages, span, shared, own, scale, cap, F, T)

        if at >= begin and at + cost <= end:
            row = (request.to(tl.int64) * q_len + token) * q_heads + head
            store_final(state, out, lse, sinks, v_scale, row, head, inside, F, T)
        else:
            row = ((request + worker).to(tl.int64) * q_len + token) * q_heads + head
            store_part(state, parts, part_lse, v_scale, row, inside, F, T)
        tl.store(slots + 2 * request, request + worker, mask=(at >= begin) & (tl.program_id(0) == 0))
        tl.store(slots + 2 * request + 1, request + worker, mask=(at + cost <= end) & (tl.program_id(0) == 0))
        at += cost
        request += 1
