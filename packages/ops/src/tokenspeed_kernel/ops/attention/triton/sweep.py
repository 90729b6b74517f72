"""The inner loop of every attention kernel: one tile of rows against a range of keys, with a running softmax."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.operands import Heads
from tokenspeed_kernel.ops.attention.triton.rows import load_channels
from tokenspeed_kernel.ops.triton_support import jit, tl


@jit()
def _tanh(x: tl.tensor) -> tl.tensor:
    """Good to about 1e-6 of its value. Near zero the exponential form would cancel, so the series takes over."""
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@jit()
def _pages(table: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor, F: tl.constexpr, T: tl.constexpr):
    """The page of each key of a tile, or the one page that holds them all."""
    if F.page_size % T.keys == 0:
        page = tl.load(table + tl.cast(start, tl.uint32) // F.page_size, mask=start < high, other=0)
    else:
        key = start + tl.arange(0, T.keys)
        page = tl.load(table + key.to(tl.uint32) // F.page_size, mask=(key >= low) & (key < high), other=0)
    return page


@jit()
def _starts(
    x: Heads,
    head: tl.tensor,
    page: tl.tensor,
    start: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Pointers to the first channel of each key of a tile. Without pages, `page` is the request's first token."""
    offset, keys = tl.cast(head, tl.int64) * x.head_stride, tl.arange(0, T.keys)
    if F.page_size == 0:
        offset += (page + start).to(tl.int64) * TOKEN_STRIDE
    elif F.page_size % T.keys == 0:
        offset += page.to(tl.int64) * x.page_stride + (tl.cast(start, tl.uint32) % F.page_size).to(tl.int64) * TOKEN_STRIDE
    else:
        offset += page.to(tl.int64) * x.page_stride
        keys = (start + keys).to(tl.uint32) % F.page_size
    return x.data + tl.multiple_of(offset, tl.constexpr(F.alignment)) + keys.to(tl.int64) * TOKEN_STRIDE


@jit()
def sweep(
    queries: tl.tuple,
    k: Heads,
    v: Heads,
    head: tl.tensor,
    origin: tl.tensor,
    span: tl.tuple,
    shared: tl.tuple,
    own: tl.tuple,
    cap: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
    k_desc=None, v_desc=None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's weighted sum of values, largest score and total weight over the keys of `span`.

    `origin` is the request's row of the page table, or its first token. Nothing outside `span` is read. Every row sees
    the keys of `shared`, so tiles within it need no mask; `own` is each row's range.
    """
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    VALUE: tl.constexpr = T.v_size
    q_main, q_rest, scales = queries
    low, high = span
    if T.swap:
        sums = tl.zeros((VALUE, ROWS), tl.float32)
    else:
        sums = tl.zeros((ROWS, VALUE), tl.float32)
    # A finite floor keeps a row that has seen nothing yet free of inf - inf.
    peak = tl.full((ROWS,), -3e38, tl.float32)
    total = tl.zeros((ROWS, KEYS) if T.wide_sum else (ROWS,), tl.float32)

    first = tl.where(low < high, low // KEYS * KEYS, high)
    if F.page_size and T.carry:
        coming = _pages(origin, first, low, high, F, T)
    for start in range(first, high, KEYS):
        key = start + tl.arange(0, KEYS)
        inside = (key - low).to(tl.uint32) < (high - low).to(tl.uint32)
        if F.page_size == 0:
            page = origin
        elif T.carry:
            page = coming
            coming = _pages(origin, start + KEYS, low, high, F, T)
        else:
            page = _pages(origin, start, low, high, F, T)
        starts = _starts(k, head, page, start, F.k_token_stride, F, T)
        if T.tma:
            k_main = k_desc.load([0x40000000, origin + high, 0x40000000 - high + start, head, 0]).reshape(KEYS, VALUE)
        else:
            k_main = load_channels(starts, inside, k.channel_stride, F.main, T.main).to(q_main.dtype)
        scores = tl.zeros((KEYS, ROWS) if T.swap else (ROWS, KEYS), tl.float32)
        if F.rest:
            starts += tl.cast(k.channel_stride, tl.int64) * F.main
            k_rest = load_channels(starts, inside, k.channel_stride, F.rest, T.rest).to(q_main.dtype)
            if T.swap:
                scores = tl.dot(k_rest, q_rest.T, scores)
            else:
                scores = tl.dot(q_rest, k_rest.T, scores)
        if T.swap:
            scores = tl.dot(k_main, q_main.T, scores).T
        else:
            scores = tl.dot(q_main, k_main.T, scores)

        if not F.late_scale:
            scores *= scales[:, None]
        if F.capped:
            scores = cap * _tanh(scores * (1 / cap))
        if start < shared[0] or start + KEYS > shared[1]:
            seen = (key[None, :] >= own[0][:, None]) & (key[None, :] < own[1][:, None])
            scores = tl.where(seen, scores, float("-inf"))
        if F.late_scale:
            higher = tl.maximum(peak, tl.max(scores, 1) * scales)
            weights = tl.exp2(scores * scales[:, None] - higher[:, None])
        else:
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None])
        kept = tl.exp2(peak - higher)
        peak = higher
        if T.wide_sum:
            total = total * kept[:, None] + weights
        else:
            total = total * kept + tl.sum(weights, 1)

        if F.latent:
            values = k_main
        elif T.tma:
            values = v_desc.load([0x40000000, origin + high, 0x40000000 - high + start, head, 0]).reshape(KEYS, VALUE)
        else:
            starts = _starts(v, head, page, start, F.v_token_stride, F, T)
            values = load_channels(starts, inside, v.channel_stride, F.v_size, VALUE).to(q_main.dtype)
        if T.swap:
            sums = tl.dot(values.T, weights.to(values.dtype).T, sums * kept[None, :])
        else:
            sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None])
    if T.swap:
        sums = sums.T
    if T.wide_sum:
        total = tl.sum(total, 1)
    return sums, peak, total
