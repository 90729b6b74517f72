"""The inner loop of every attention kernel: one tile of rows against a range of keys, with a running softmax."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import in_cache
from tokenspeed_kernel.ops.attention.triton.keys import (
    load_distinct_pages,
    load_keys,
    load_pages,
    load_value_pairs,
    load_values,
    prefetch_keys,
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
    `span` or the cache's `pages` is read or seen. `own` is each row's range of keys, and `shared` the part that is in
    every row's.
    """
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    SUMS: tl.constexpr = T.v_size // 2 if T.pairs else T.v_size
    STRADDLES: tl.constexpr = F.page_size % KEYS != 0  # a tile may lie in several pages
    # Few rows have their keys spread over the warps. Adding up the weights only at the end saves barriers.
    LATE_TOTAL: tl.constexpr = ROWS < 64

    first = tl.where(span[0] < span[1], span[0] // KEYS * KEYS, span[1])
    # Pages are looked up a tile ahead. In the same step, Triton would give half of the pipeline's depth to the lookup.
    coming = load_pages(origin, first, span, F, T)
    distinct = coming
    if STRADDLES:
        distinct = load_distinct_pages(origin, first, span, F, T)
    q_main, q_rest, scales = load_queries(q, rows, scale, F, T)
    counts = tl.maximum(own[1] - own[0], 0).to(tl.uint32)

    sums = tl.zeros((ROWS, SUMS), tl.float32)
    odd_sums = sums
    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, so that a row without keys never meets inf - inf
    total = tl.zeros((ROWS, KEYS) if LATE_TOTAL else (ROWS,), tl.float32)
    skipped = first if _COUNT_FROM_ZERO else 0
    for counted in range(first - skipped, span[1] - skipped, KEYS):
        start = counted + skipped
        place = head, coming, start, span, pages
        whole = True  # none of the tile's pages is outside the cache
        if STRADDLES:
            whole = in_cache(tl.max(distinct.to(tl.uint32)), pages)
            distinct = load_distinct_pages(origin, start + KEYS, span, F, T)
        elif F.page_size:
            whole = in_cache(coming, pages)
        coming = load_pages(origin, start + KEYS, span, F, T)
        if T.wide and F.contiguous and F.itemsize == 2:  # shared memory has no room to load further ahead
            prefetch_keys(k, (head, coming, start + KEYS, span, pages), F, T)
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
        if start < shared[0] or start + KEYS > shared[1] or not whole:
            # As unsigned numbers, the keys before a row's range come after it: one comparison tests both ends.
            ends = counts if STRADDLES else tl.where(whole, counts, 0)
            seen = (tl.arange(0, KEYS)[None, :] + (start - own[0])[:, None]).to(tl.uint32) < ends[:, None]
            if STRADDLES and not whole:  # Only then does each thread look up the pages of its own scores.
                seen &= in_cache(load_pages(origin, start, span, F, T), pages)[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        if F.late_scale:
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
        else:
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None])
        kept, peak = tl.exp2(peak - higher), higher
        total = total * kept[:, None] + weights if LATE_TOTAL else total * kept + tl.sum(weights, 1)

        weights = weights.to(q_main.dtype)
        if T.pairs:
            values, odd_values = load_value_pairs(v, place, F, T)
            odd_sums = tl.dot(weights, odd_values, odd_sums * kept[:, None])
        elif F.latent:
            values = k_main
        else:
            values = widened(load_values(v, place, F, T), q_main.dtype)
        sums = tl.dot(weights, values, sums * kept[:, None], input_precision="ieee")

    if T.pairs:
        sums = tl.interleave(sums, odd_sums)
    if LATE_TOTAL:
        total = tl.sum(total, 1)
    return sums, peak, total
