"""Decode with the work shared out on the device.

Lay the key tiles of all requests end to end, and give each worker an equal range. Every worker reads the lengths and
finds its own range, so the grid depends on neither the lengths nor the context limit. A request that lies within one
range is finished at once. The others leave one part per worker for `combine`, in slot `request + worker`: along the
line one of the two always rises, so no slot is used twice.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.triton import configs, problem
from tokenspeed_kernel.ops.attention.triton.bounds import first_key, load_lengths
from tokenspeed_kernel.ops.attention.triton.combine import combine, new_parts
from tokenspeed_kernel.ops.attention.triton.factors import HeadFactors, times
from tokenspeed_kernel.ops.attention.triton.mainloop import mainloop, store_final, store_part, visible
from tokenspeed_kernel.ops.attention.triton.problem import VARYING, Heads, Problem
from tokenspeed_kernel.ops.attention.triton.tree import load_tree
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import TRITON, has_pdl, jit, launching, tl, triton_kernel
from tokenspeed_kernel.platform import CapabilityRequirement, PlatformInfo
from tokenspeed_kernel.registry import Priority
from tokenspeed_kernel.signature import FormatSignature


@jit()
def _work(
    lengths: tl.tensor,
    leftpad: tl.tensor | None,
    request: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    reach: tl.tensor,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A request's range of visible keys, its cost in tiles, and its length. Starting a request costs one more tile."""
    length, high = load_lengths(lengths, request, batch, capacity)
    low = tl.minimum(tl.maximum(length - reach, first_key(leftpad, request, batch)), high)
    return low, high, tl.where(request < batch, tl.cdiv(high, T.keys) - low // T.keys + 1, 0), length


@jit(varying=VARYING)
def balanced_attention_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    slots: tl.tensor,
    kv_lengths: tl.tensor,
    table: tl.tensor | None,
    leftpad: tl.tensor | None,
    tree: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor | None,
    parts: tl.tensor,
    part_lse: tl.tensor,
    sinks: tl.tensor | None,
    q_factor: HeadFactors | tl.tensor | None,
    k_factor: HeadFactors | tl.tensor | None,
    v_factor: HeadFactors | tl.tensor | None,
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
    first_costs = _work(kv_lengths, leftpad, some, batch, capacity, reach, T)[2]
    all_costs = first_costs
    for first in range(256, batch, 256):
        all_costs += _work(kv_lengths, leftpad, first + some, batch, capacity, reach, T)[2]
    total = tl.sum(all_costs)
    workers = tl.minimum(tl.num_programs(1), total)
    if worker >= workers:
        return
    share, spare = total // workers, total % workers
    begin = worker * share + worker * spare // workers
    end = (worker + 1) * share + (worker + 1) * spare // workers

    # Find the request in which this range begins, and where that request starts on the line.
    passed = tl.cumsum(first_costs, 0) <= begin
    request, at = tl.sum(passed.to(tl.int32)), tl.sum(tl.where(passed, first_costs, 0))
    searched = 256
    while request == searched:
        costs = _work(kv_lengths, leftpad, searched + some, batch, capacity, reach, T)[2]
        also = at + tl.cumsum(costs, 0) <= begin
        request += tl.sum(also.to(tl.int32))
        at += tl.sum(tl.where(also, costs, 0))
        searched += 256

    row_tiles = tl.cdiv(q_len * group, T.rows)
    kv_head = tl.program_id(0) // row_tiles
    if not F.head_scales:
        scale, v_scale = times(scale, q_factor, k_factor, 0, 0), times(v_scale, v_factor, None, 0, 0)
    while at < end:
        # Counted from the batch's start, the rows change with the request. Otherwise the compiler would lift their
        # addresses out of this loop, and hold them in registers that the inner loop needs.
        packed = request * q_len * group + tl.program_id(0) % row_tiles * T.rows + tl.arange(0, T.rows)
        token, head = packed // group - request * q_len, kv_head * group + packed % group
        inside = token < q_len
        low, high, cost, length = _work(kv_lengths, leftpad, request, batch, capacity, reach, T)
        first_tile = low // T.keys - 1 - at
        span = tl.maximum(low, (first_tile + begin) * T.keys), tl.minimum(high, (first_tile + end) * T.keys)
        cached, start = length - q_len, first_key(leftpad, request, batch)
        shared_low = visible(length - 1, high, behind, ahead, start)[0]
        if tree is None:
            shared = shared_low, visible(cached, high, behind, ahead)[1]
            own, drafts = visible(cached + token, high, behind, ahead, start), None
        else:
            back, words = load_tree(tree, request, token, q_len, behind, F.tree_words)
            shared = shared_low, tl.minimum(cached, high)
            own, drafts = (tl.maximum(cached - back, start), high), (cached, words)
        own_scale, own_v_scale = scale, v_scale
        if F.head_scales:
            owner = tl.where(high > 0, request, -1)
            own_scale = times(scale, q_factor, k_factor, owner, kv_head)
            own_v_scale = times(v_scale, v_factor, None, owner, kv_head)
        origin = request if table is None else table + request.to(tl.int64) * table_stride
        rows = request, token, head, inside
        state = mainloop(q, k, v, rows, kv_head, origin, pages, span, shared, own, drafts, own_scale, cap, F, T)

        if at >= begin and at + cost <= end:
            row = (request.to(tl.int64) * q_len + token) * q_heads + head
            store_final(state, out, lse, sinks, own_v_scale, row, head, inside, F, T)
        else:
            row = ((request + worker).to(tl.int64) * q_len + token) * q_heads + head
            store_part(state, parts, part_lse, own_v_scale, row, inside, F, T)
        tl.store(slots + 2 * request, request + worker, mask=(at >= begin) & (tl.program_id(0) == 0))
        tl.store(slots + 2 * request + 1, request + worker, mask=(at + cost <= end) & (tl.program_id(0) == 0))
        at += cost
        request += 1


def balanced(p: Problem, platform: PlatformInfo, programs_per_sm: int | None = None) -> None:
    """Equal shares of the batch's keys, found on the device."""
    t = configs.choose(p.form, p.q_len * p.form.group, platform)
    programs = p.kv_heads * ceil_div(p.q_len * p.form.group, t.rows)
    workers = max(platform.sm_count * min(programs_per_sm or t.per_sm, t.per_sm) // programs, 2)
    if t.wide:
        workers = evened(workers, p.batch)
    slot_rows = p.q_len * p.q_heads
    parts = new_parts(p, (p.batch + workers) * slot_rows)
    slots = p.q.new_empty((p.batch, 2), dtype=torch.int32)
    with launching(p.q):
        balanced_attention_kernel[programs, workers](
            *(*p.views, slots, p.kv_lengths, p.table, p.leftpad, p.tree, p.out, p.lse, *parts, p.sinks, *p.scalars),
            *(p.form, t, has_pdl(platform)),
            **configs.launch_options(t, platform),
        )
        combine(p, parts, slots, slot_rows, workers, platform)


def evened(workers: int, batch: int) -> int:
    """For parts so large that one costs more than a few idle SMs. Equal requests then have no more than needed."""
    spare = workers % batch
    return workers - spare if spare <= workers // 16 else workers


def _launch_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    """Fewer programs leave fewer parts to merge. Only the grid changes, so these need no compile of their own."""
    return [{"programs_per_sm": count} for count in (1, 2)]


def register(fp8: torch.dtype | None = None, suffix: str = "", on: CapabilityRequirement = TRITON) -> None:
    """A vendor package calls this for its own FP8 type."""
    for mode, call in ("mha_decode_with_kvcache", problem.mha_decode), ("mla_decode_with_kvcache", problem.mla_decode):
        triton_kernel(
            f"attention.{mode}",
            name=f"triton_{call.__name__}_balanced{suffix}",
            on=on,
            priority=Priority.PORTABLE + 2,
            tags={"latency", "portability"},
            launch_configs=_launch_configs,
            **configs.accepted(mode, fp8),
        )(partial(call, balanced))


register()
register(torch.float8_e4m3fn, "_fp8")
