"""The inner loop of every attention kernel: one tile of rows against a range of keys, with a running softmax."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import first_key, load_ids
from tokenspeed_kernel.ops.attention.triton.keys import (
    load_keys,
    load_pages,
    load_value_pairs,
    load_values,
    prefetch_keys,
    stand_ins,
)
from tokenspeed_kernel.ops.attention.triton.operands import Heads
from tokenspeed_kernel.ops.attention.triton.rows import load_queries
from tokenspeed_kernel.ops.triton_support import jit, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import widened
from tokenspeed_kernel.ops.triton_support.library import triton

# Since 3.7, Triton can lose the alignment of whatever depends on a loop's counter, if the counter starts at a value
# that an earlier loop found. Keys are then read one element at a time, and not ahead.
_COUNT_FROM_ZERO = tl and tl.constexpr(not triton.__version__.startswith("3.6."))


@jit()
def _tanh(x: tl.tensor) -> tl.tensor:
    """Good to about 1e-6 of its value. Near zero the exponential form would cancel, so the series takes over."""
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@jit()
def _sweep_run(
    state: tl.tuple,
    queries: tl.tuple,
    k: Heads,
    v: Heads,
    head: tl.tensor,
    origin: tl.tensor,
    span: tl.tuple,
    shared: tl.tuple,
    own: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """The state after the keys of `span`, all of which exist."""
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    sums, odd_sums, peak, total = state
    q_main, q_rest, scales = queries
    if F.page_size:
        shared = tl.maximum(shared[0], span[0]), tl.minimum(shared[1], span[1])
        own = tl.maximum(own[0], span[0]), tl.minimum(own[1], span[1])
    counts = tl.maximum(own[1] - own[0], 0).to(tl.uint32)

    first = tl.where(span[0] < span[1], span[0] // KEYS * KEYS, span[1])
    # Pages are looked up a tile ahead. In the same step, Triton would give half of the pipeline's depth to the lookup.
    coming = load_pages(origin, first, span, F, T)
    skipped = first if _COUNT_FROM_ZERO else 0
    for counted in range(first - skipped, span[1] - skipped, KEYS):
        start = counted + skipped
        place = head, coming, stand_ins(start, span, KEYS)
        coming = load_pages(origin, start + KEYS, span, F, T)
        if T.wide and F.contiguous and F.itemsize == 2:  # shared memory has no room to load further ahead
            prefetch_keys(k, (head, coming, stand_ins(start + KEYS, span, KEYS)), F, T)
        k_main, k_rest = load_keys(k, place, F, T)
        k_main = widened(k_main, q_main.dtype)

        scores = tl.zeros((ROWS, KEYS), tl.float32)
        if F.rest:
            scores = tl.dot(q_rest, widened(k_rest, q_main.dtype).T, input_precision="ieee")
            # This branch changes no result. It hides from Triton that one product feeds the next, which would make
            # both warp groups compute all of this one.
            if T.wide and start + KEYS > span[1]:
                scores = tl.where(tl.arange(0, KEYS)[None, :] < span[1] - start, scores, 0.0)
        scores = tl.dot(q_main, k_main.T, scores, input_precision="ieee")

        if not F.late_scale:
            scores *= scales[:, None]
        if F.capped:
            scores = cap * _tanh(scores * (1 / cap))
        if start < shared[0] or start + KEYS > shared[1]:
            # As unsigned numbers, the keys before a row's range come after it: one comparison tests both ends.
            seen = (tl.arange(0, KEYS)[None, :] + (start - own[0])[:, None]).to(tl.uint32) < counts[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        if F.late_scale:
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
        else:
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None])
        kept, peak = tl.exp2(peak - higher), higher
        total = total * kept[:, None] + weights if len(total.shape) == 2 else total * kept + tl.sum(weights, 1)

        weights = weights.to(q_main.dtype)
        if T.pairs:
            values, odd_values = load_value_pairs(v, place, F, T)
            odd_sums = tl.dot(weights, odd_values, odd_sums * kept[:, None])
        elif F.latent:
            values = k_main
        else:
            values = widened(load_values(v, place, F, T), q_main.dtype)
        sums = tl.dot(weights, values, sums * kept[:, None], input_precision="ieee")
    return sums, odd_sums, peak, total


@jit()
def sweep(
    q: Heads,
    k: Heads,
    v: Heads,
    rows: tl.tuple,
    head: tl.tensor,
    origin: tl.tensor,
    pages: tl.tensor,
    span: tl.tuple,
    shared: tl.tuple,
    own: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's weighted sum of values, largest score and total weight over the keys of `span`.

    `rows` is as for `load_queries`. `origin` is the request's row of the page table, or its first token. No key outside
    `span` is read. `own` is each row's range of keys, and every row sees those of `shared`.

    An id that is none of the cache's `pages` cuts the span into runs, so the inner loop never has to test one.
    """
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    SUMS: tl.constexpr = T.v_size // 2 if T.pairs else T.v_size
    PAGE: tl.constexpr = F.page_size
    IDS: tl.constexpr = 32 * T.warps * (8 if PAGE < 8 else 2 if PAGE < 32 else 1)
    # Few rows have their keys spread over the warps. Adding up the weights only at the end saves barriers.
    LATE_TOTAL: tl.constexpr = ROWS < 64

    if PAGE:  # The ids and the queries come from memory at the same time.
        ids = load_ids(origin, span, PAGE, IDS)
    queries = load_queries(q, rows, scale, F, T)
    sums = tl.zeros((ROWS, SUMS), tl.float32)
    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, so that a row without keys never meets inf - inf
    total = tl.zeros((ROWS, KEYS) if LATE_TOTAL else (ROWS,), tl.float32)
    state = sums, sums, peak, total
    if PAGE:
        low, end = span
        high = first_key(ids, origin, span, pages, PAGE, False)
        while low < end:
            state = _sweep_run(state, queries, k, v, head, origin, (low, high), shared, own, scale, cap, F, T)
            low = high
            if high < end:
                low = first_key(load_ids(origin, (high, end), PAGE, IDS), origin, (high, end), pages, PAGE, True)
                high = first_key(load_ids(origin, (low, end), PAGE, IDS), origin, (low, end), pages, PAGE, False)
    else:
        state = _sweep_run(state, queries, k, v, head, origin, span, shared, own, scale, cap, F, T)

    sums, odd_sums, peak, total = state
    if T.pairs:
        sums = tl.interleave(sums, odd_sums)
    if LATE_TOTAL:
        total = tl.sum(total, 1)
    return sums, peak, total
