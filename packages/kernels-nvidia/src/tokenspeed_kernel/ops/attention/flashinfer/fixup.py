"""One launch after FlashInfer's, which finds the rows that it got wrong or left out and computes them again.

- FA3 masks a score by setting it to -50000 before scaling. A row that sees no key, or only scores that low, or whose
  scale is near zero, gives weight to masked keys. Its LSE shows that.
- Ragged FA3 loads whole tiles of values, past the end of a request. A NaN there reaches every query of the tile.
- XQA returns NaN for an empty request.
- A replayed graph runs the plan of the lengths that it was captured with.
- A request that reaches outside the cache is given to FlashInfer as an empty one.
- Padding rows are not written, and the LSE is in base 2.

Where nothing is wrong, the launch reads the LSE and one output row in 64.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.attention.triton.bounds import UNLIMITED, in_cache, load_lengths, ragged_keys, ragged_tile
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, jit, launching, tl, view

_ROWS = 64  # divides the height of each of FA3's tiles
_HEADS = 16
_LOG2_E = math.log2(math.e)
_MASKED = -5e4
# Masked keys 2^-40 as heavy as the visible ones are lost in fp32.
_MARGIN = 40.0


class Problem(NamedTuple):
    """With a page table, `k` and `v` are caches and `kv_bounds` holds lengths. Without one it holds offsets."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_offsets: torch.Tensor
    kv_bounds: torch.Tensor
    scale: float
    is_causal: bool = True
    window_left: int = -1
    page_table: torch.Tensor | None = None

    def new_outputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.q.shape[:2]
        return self.q.new_empty((*rows, self.v.shape[-1])), self.q.new_empty(rows, dtype=torch.float32)


class _Paging(NamedTuple):
    k_stride: int = 0
    v_stride: int = 0
    size: int = 1
    pages: int = 1


def fix_up(
    problem: Problem, out: torch.Tensor, lse: torch.Tensor, *, written: bool, planned: torch.Tensor | None = None
) -> None:
    """Correct `out` and `lse` in place, or fill them if FlashInfer has not `written` them.

    `planned` holds what FlashInfer went by, if that can differ from the problem: lengths with a page table, and without
    one the queries' offsets.
    """
    q, k, v, table = problem.q, problem.k, problem.v, problem.page_table
    (tokens, heads, qk_dim), batch, scale = q.shape, len(problem.q_offsets) - 1, problem.scale * _LOG2_E
    # A tile with no key at all gets the masked score as its LSE, unscaled.
    floor = _MASKED * min(scale, 1.0) + _MARGIN if written and scale > 0 else math.inf
    paging = _Paging() if table is None else _Paging(k.stride(0), v.stride(0), k.shape[1], len(k))
    if planned is None:
        planned = problem.q_offsets if table is None else problem.kv_bounds
    with launching(q):
        _fixup_kernel[tokens // _ROWS + batch + 2, ceil_div(heads, _HEADS)](
            view(q),
            view(k),
            view(v),
            paging,
            out,
            lse,
            problem.q_offsets,
            planned,
            problem.kv_bounds,
            table,
            0 if table is None else table.stride(0),
            len(k) if table is None else min(table.shape[1] * paging.size, UNLIMITED),
            batch,
            tokens,
            heads,
            heads // k.shape[-2],
            min(problem.window_left, UNLIMITED) if problem.window_left >= 0 else UNLIMITED,
            scale,
            floor,
            CAUSAL=problem.is_causal,
            QK_DIM=qk_dim,
            QK_BLOCK=next_power_of_2(qk_dim),
            V_DIM=v.shape[-1],
            ROWS=_ROWS,
            HEADS=_HEADS,
            KEYS=64 if qk_dim <= 128 else 32,
            num_stages=1,
        )


@jit(varying=("table_stride", "capacity", "batch", "tokens", "group", "window"))
def _fixup_kernel(
    q: View,
    k: View,
    v: View,
    paging: _Paging,
    out: tl.tensor,
    lse: tl.tensor,
    q_offsets: tl.tensor,
    planned: tl.tensor,
    kv_bounds: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    capacity: int,
    batch: int,
    tokens: int,
    heads: int,
    group: int,
    window: int,
    scale: float,
    floor: float,
    CAUSAL: tl.constexpr,
    QK_DIM: tl.constexpr,
    QK_BLOCK: tl.constexpr,
    V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    some = tl.arange(0, 256)
    request, start, count, tile = ragged_tile(q_offsets, tl.program_id(0), batch, tokens, some, 1, ROWS)
    first_row, end, real = start + tile * ROWS, start + count, (request >= 0) & (request < batch)
    given = tl.load(planned + request, mask=real, other=-1)
    if table is None:
        origin, length = ragged_keys(kv_bounds, request, batch, capacity, some)
        keys, as_planned = length, (given == start) & (tl.load(planned + request + 1, mask=real, other=-1) == end)
    else:
        length, keys = load_lengths(kv_bounds, request, batch, capacity)
        origin, as_planned = table + tl.cast(request, tl.int64) * table_stride, given == length
    if tile >= 0 and first_row < end:
        rows = first_row + tl.arange(0, ROWS)
        first_head = tl.program_id(1) * HEADS
        head_ids, v_dims = first_head + tl.arange(0, HEADS), tl.arange(0, V_DIM)
        row_slots = rows.to(tl.int64) * heads
        present = (rows < end)[:, None] & (head_ids < heads)[None, :]
        logs = tl.load(lse + row_slots[:, None] + head_ids[None, :], mask=present)
        sample_slots = tl.cast(first_row, tl.int64) * heads + head_ids
        sample = tl.load(out + sample_slots[:, None] * V_DIM + v_dims[None, :], mask=(head_ids < heads)[:, None])
        sound_logs = tl.min((~present | ((logs > floor) & (logs < float("inf")))).to(tl.int32), axis=0)
        sound_sample = tl.min((tl.abs(sample.to(tl.float32)) < float("inf")).to(tl.int32), axis=1)
        sound = (as_planned & (sound_logs + sound_sample == 2)) | (head_ids >= heads)
        tl.debug_barrier()  # Other threads overwrite what this one has read.
        tl.store(lse + row_slots[:, None] + head_ids[None, :], logs * 0.6931471805599453, mask=present & sound[None, :])

        to_redo = tl.sum(tl.where(sound, 0, 1 << tl.arange(0, HEADS)))
        if to_redo != 0:
            positions = rows + (length - end)
            low = tl.maximum(first_row + length - end - window, 0)
            high = tl.minimum(first_row + length - end + ROWS, keys) if CAUSAL else keys
            qk_dims = tl.arange(0, QK_BLOCK)
            for index in range(HEADS):
                if (to_redo >> index) & 1 != 0:
                    head = first_head + index
                    wanted = (rows < end)[:, None] & (qk_dims < QK_DIM)[None, :]
                    queries = tl.load(address(q, rows[:, None], head, qk_dims[None, :]), mask=wanted, other=0.0)
                    span = origin, low, high
                    values, log = _attend(
                        queries,
                        positions,
                        k,
                        v,
                        paging,
                        head // group,
                        span,
                        window,
                        scale,
                        CAUSAL,
                        QK_DIM,
                        V_DIM,
                        KEYS,
                    )
                    slots = row_slots + head
                    tl.store(out + slots[:, None] * V_DIM + v_dims[None, :], values, mask=(rows < end)[:, None])
                    tl.store(lse + slots, log, mask=rows < end)


@jit()
def _attend(
    queries: tl.tensor,
    positions: tl.tensor,
    k: View,
    v: View,
    paging: _Paging,
    kv_head: tl.tensor,
    span: tl.tuple,
    window: int,
    scale: float,
    CAUSAL: tl.constexpr,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """One head's output and natural LSE over the keys from `low` to `high`. `scale` gives scores in base 2.

    `origin` is the row of the first key, or a pointer to the request's page ids.
    """
    origin, low, high = span
    qk_dims, v_dims = tl.arange(0, queries.shape[1]), tl.arange(0, V_DIM)
    peak = tl.full(positions.shape, float("-inf"), tl.float32)
    total = tl.zeros(positions.shape, tl.float32)
    values = tl.zeros((queries.shape[0], V_DIM), tl.float32)
    for first in range(low, high, KEYS):
        ids = first + tl.arange(0, KEYS)
        stored = ids < high
        if origin.dtype.is_ptr():
            page = tl.load(origin + ids // paging.size, mask=stored, other=0)
            page, slot, stored = page.to(tl.int64), ids % paging.size, stored & in_cache(page, paging.pages)
        else:
            page, slot = tl.zeros((KEYS,), tl.int64), origin + ids
        k_at = address(k, slot[None, :], kv_head, qk_dims[:, None]) + page[None, :] * paging.k_stride
        v_at = address(v, slot[:, None], kv_head, v_dims[None, :]) + page[:, None] * paging.v_stride
        scores = tl.dot(queries, tl.load(k_at, mask=stored[None, :] & (qk_dims < QK_DIM)[:, None], other=0.0))
        visible = stored[None, :] & (ids[None, :] >= positions[:, None] - window)
        if CAUSAL:
            visible &= ids[None, :] <= positions[:, None]
        scores = tl.where(visible, scores * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        tile = tl.load(v_at, mask=stored[:, None], other=0.0)
        values = tl.dot(weights.to(tile.dtype), tile, values * decay[:, None])
    values = tl.where(total[:, None] == 0, 0.0, values / total[:, None])
    return values, (peak + tl.log2(total)) * 0.6931471805599453
