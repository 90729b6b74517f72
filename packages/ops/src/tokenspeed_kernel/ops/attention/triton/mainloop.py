"""What the portable kernels share: one tile of query rows against a range of keys, with an online softmax.

The query heads that share a KV head are packed with the tokens, head fastest, so a key is read once for all of them.
Scores, their maxima and the partial LSEs are in base 2.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import in_cache, narrow
from tokenspeed_kernel.ops.attention.triton.problem import Heads
from tokenspeed_kernel.ops.attention.triton.tree import allowed
from tokenspeed_kernel.ops.triton_support import jit, prefetch, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import upcast
from tokenspeed_kernel.ops.triton_support.library import triton
from tokenspeed_kernel.ops.triton_support.values import number

# Since 3.7, Triton can lose the alignment of whatever depends on a loop's counter, if the counter starts at a value
# that an earlier loop found. Keys are then read one element at a time, and not ahead.
_COUNT_FROM_ZERO = tl and tl.constexpr(not triton.__version__.startswith("3.6."))


@jit()
def _load_channels(
    starts: tl.tensor, inside: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[len(starts), WIDTH]: SIZE channels from each start. The padding and the rows not `inside` are zero."""
    channels = tl.arange(0, WIDTH)[None, :]
    mask = inside[:, None]
    if SIZE < WIDTH:
        mask &= channels < SIZE
    return tl.load(starts[:, None] + channels.to(tl.int64) * stride, mask=mask, other=0.0)


@jit()
def _load_queries(
    q: Heads, rows: tl.tuple, scale: tl.tensor, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two pieces of each query, in the type of the GEMMs, and the factor of each row's scores.

    `rows` is their page of q, and each row's token, its head and whether it exists.
    """
    page, token, head, inside = rows
    offset = tl.cast(page, tl.int64) * q.page_stride + token.to(tl.int64) * q.token_stride
    starts = q.data + tl.multiple_of(offset + head.to(tl.int64) * q.head_stride, tl.constexpr(F.alignment))
    main = _load_channels(starts, inside, q.channel_stride, F.main, T.main)
    rest = main
    if F.rest:
        starts += tl.cast(q.channel_stride, tl.int64) * F.main
        rest = _load_channels(starts, inside, q.channel_stride, F.rest, T.rest)
    scales = tl.zeros(token.shape, tl.float32) + scale
    if F.itemsize == 1:
        # FP8 converts to float16 in one instruction. A bfloat16 row fits that type once a power of two is taken out.
        if main.dtype.is_bf16():
            main, rest = main.to(tl.float32), rest.to(tl.float32)
            largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
            exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
            inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
            main, rest = main * inverse, rest * inverse
            scales *= (exponent << 23).to(tl.float32, bitcast=True)
        main, rest = upcast(main, tl.float16), upcast(rest, tl.float16)
    return main, rest, scales


@jit()
def visible(
    position: tl.tensor, end: tl.tensor, behind: tl.tensor, ahead: tl.tensor, begin: tl.tensor = 0
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a query at this position sees, and the one after its last, of those from `begin` to `end`."""
    return tl.maximum(position - behind, begin), tl.maximum(tl.minimum(position + ahead + 1, end), 0)


@jit()
def _store_rows(
    target: tl.tensor, row: tl.tensor, inside: tl.tensor, channel: tl.tensor, values: tl.tensor, SIZE: tl.constexpr
) -> None:
    pointers = target + row.to(tl.int64)[:, None] * SIZE + channel[None, :]
    tl.store(pointers, values.to(target.dtype.element_ty), mask=inside[:, None] & (channel[None, :] < SIZE))


@jit()
def with_sinks(
    peak: tl.tensor, total: tl.tensor, sinks: tl.tensor | None, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises a row's weighted sum, and its base-2 LSE. A row without weight gets 0 and -inf."""
    kept = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * 1.4426950408889634
        higher = tl.maximum(peak, sink)
        kept = tl.exp2(peak - higher)
        peak, total = higher, total * kept + tl.exp2(sink - higher)
    return tl.where(total == 0, 0.0, kept / total), peak + tl.log2(total)


@jit()
def store_final(
    state: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor | None,
    sinks: tl.tensor | None,
    v_scale: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    inside: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Finish rows that have seen all their keys."""
    acc, peak, total = state
    factor, log_total = with_sinks(peak, total, sinks, head)
    _store_rows(out, row, inside, tl.arange(0, T.v_size), acc * (factor * v_scale)[:, None], F.v_size)
    if lse is not None:
        tl.store(lse + row, log_total * 0.6931471805599453, mask=inside)


@jit()
def store_part(
    state: tl.tuple,
    parts: tl.tensor,
    part_lse: tl.tensor,
    v_scale: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Leave the result over some of the keys for `combine`."""
    acc, peak, total = state
    factor, log_total = with_sinks(peak, total, None, row)
    values = acc * (factor * v_scale)[:, None]
    _store_rows(parts, row, inside, tl.arange(0, T.v_size), values, F.v_size)
    tl.store(part_lse + row, log_total, mask=inside)


@jit()
def _stand_ins(start: tl.tensor, span: tl.tuple, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a tile without pages or within one reads, as a first one and distances from it.

    Outside `span` a slot may hold NaN, or not exist. The tile reads a key from inside in its place, which then gets no
    weight. A mask for each key would cost several times the instructions.
    """
    first, last = tl.maximum(start, span[0]), tl.minimum(start + KEYS, span[1]) - 1
    distances = (tl.arange(0, KEYS) + (start - first)).to(tl.uint32)
    return first.to(tl.uint32), tl.minimum(distances, (last - first).to(tl.uint32))


@jit()
def _from_first_page(start: tl.tensor, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """How far each key of a tile is from the start of the first one's page. For the usual sizes these are constants."""
    distances = tl.arange(0, T.keys).to(tl.uint32)
    if T.keys % F.page_size != 0:
        distances += start.to(tl.uint32) % F.page_size
    return distances


@jit()
def _load_pages(origin: tl.tensor, start: tl.tensor, span: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """The one page that holds a tile's keys, or each key's page, which is -1 outside `span`.

    Without a page table it is `origin`. An int64 id is narrowed where it is used, so that nothing waits for it here.
    """
    page = origin
    if F.page_size % T.keys != 0:
        count = tl.maximum(span[1] - span[0], 0).to(tl.uint32)
        inside = (tl.arange(0, T.keys) + (start - span[0])).to(tl.uint32) < count
        first = origin + start.to(tl.uint32) // F.page_size
        page = tl.load(first + _from_first_page(start, F, T) // F.page_size, mask=inside, other=-1)
    elif origin.dtype.is_ptr():
        page = tl.load(origin + _stand_ins(start, span, T.keys)[0] // F.page_size, mask=start < span[1], other=0)
    return page


@jit()
def _load_distinct_pages(
    origin: tl.tensor, start: tl.tensor, span: tl.tuple, F: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Each of a tile's pages once, and then zeros. But for pages of one key, each warp holds them all."""
    COUNT: tl.constexpr = T.keys if F.page_size == 1 else T.keys // 2
    column = (tl.maximum(start, span[0]).to(tl.uint32) // F.page_size).to(tl.int32) + tl.arange(0, COUNT)
    return tl.load(origin + column, mask=column * F.page_size < tl.minimum(start + T.keys, span[1]), other=0)


@jit()
def _unsigned(value: tl.tensor) -> tl.tensor:
    """As int64, such that the product of two that had 32 bits is one instruction."""
    given = number(value)
    return (given.to(tl.uint32) if given.dtype == tl.int32 else given).to(tl.int64)


@jit()
def _locate(
    x: Heads, place: tl.tuple, TOKEN_STRIDE: tl.constexpr, ALIGNMENT: tl.constexpr, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One pointer for the tile at `place`, each key's offset from it, and whether the key may be read."""
    head, page, start, span, pages = place
    first, distances = _stand_ins(start, span, T.keys)
    offset = tl.cast(head, tl.int64) * x.head_stride
    rows, stored = distances.to(tl.int64) * TOKEN_STRIDE, tl.full((T.keys,), True, tl.int1)
    if F.page_size == 0:
        offset += (page + first).to(tl.int64) * TOKEN_STRIDE
    elif F.page_size % T.keys == 0:
        offset += _unsigned(narrow(page)) * _unsigned(x.page_stride) + (first % F.page_size).to(tl.int64) * TOKEN_STRIDE
    else:
        tokens = (_from_first_page(start, F, T) % F.page_size).to(tl.int64)
        rows = tl.multiple_of(_unsigned(narrow(page)) * _unsigned(x.page_stride) + tokens * TOKEN_STRIDE, ALIGNMENT)
    if F.page_size:
        stored &= in_cache(page, pages)
    return x.data + tl.multiple_of(offset, ALIGNMENT), rows, stored


@jit()
def _read(
    located: tl.tuple, stride: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = located[0] + (FIRST + channels).to(tl.int64) * stride + located[1][:, None]
    mask = located[2][:, None]
    if SIZE < WIDTH:
        mask &= channels < SIZE
    return tl.load(pointers, mask=mask, other=0.0)


@jit()
def _load_keys(k: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two pieces of a tile's keys, with zeros for those outside the cache.

    `place` is the head, the result of `_load_pages` with the `start` and `span` that it took, and the number of pages.
    """
    located = _locate(k, place, F.k_token_stride, F.alignment, F, T)
    main = _read(located, k.channel_stride, 0, F.main, T.main)
    rest = main
    if F.rest:
        rest = _read(located, k.channel_stride, F.main, F.rest, T.rest)
    return main, rest


@jit()
def _load_values(v: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return _read(_locate(v, place, F.v_token_stride, F.alignment, F, T), v.channel_stride, 0, F.v_size, T.v_size)


@jit()
def _load_value_pairs(v: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels of FP8 values, as float16.

    Values leave shared memory transposed. NVIDIA's instruction for that moves 16-bit elements, and without it every
    byte is a load of its own.
    """
    pairs = Heads(v.data.to(tl.pointer_type(tl.uint16)), v.page_stride // 2, 0, v.head_stride // 2, 1)
    located = _locate(pairs, place, F.v_token_stride // 2, F.alignment // 2, F, T)
    both = _read(located, 1, 0, F.v_size // 2, T.v_size // 2)
    even = both.to(tl.uint8).to(v.data.dtype.element_ty, bitcast=True)
    odd = (both >> 8).to(tl.uint8).to(v.data.dtype.element_ty, bitcast=True)
    return upcast(even, tl.float16), upcast(odd, tl.float16)


@jit()
def _prefetch_tile(
    x: Heads, place: tl.tuple, TOKEN_STRIDE: tl.constexpr, SIZE: tl.constexpr, F: tl.constexpr, T: tl.constexpr
) -> None:
    """Ask an NVIDIA GPU to bring a tile of 16-bit keys or values into L2, by one address in each 128-byte line."""
    pointer, rows, _ = _locate(x, place, TOKEN_STRIDE, F.alignment, F, T)
    channels = tl.minimum(tl.arange(0, 16 if SIZE > 512 else 8) * 64, SIZE - 1)
    lines = pointer + rows[:, None] + channels[None, :]
    prefetch(lines)


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to about 1e-6 of its value. Near zero the exponential form would cancel, so the series takes over."""
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    far = (1 - decay) / (1 + decay)
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@jit()
def mainloop(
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
    drafts: tl.tuple | None,
    scale: tl.tensor,
    cap: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's weighted sum of values, largest score and total weight over the keys of `span`.

    `rows` is as for `_load_queries`. `origin` is the request's row of the page table, its one page, or its first
    token. No key outside `span` or the cache's `pages` is read or seen. `own` is each row's range of keys, and `shared`
    the part that every row sees. `drafts` is the key that is a tree's first node, and the words of `load_tree`.
    """
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    CHANNELS: tl.constexpr = T.v_size // 2 if T.pairs else T.v_size
    STRADDLES: tl.constexpr = F.page_size % KEYS != 0  # a tile may lie in several pages
    # Few rows have their keys spread over the warps. Adding up the weights only at the end saves barriers.
    LATE_TOTAL: tl.constexpr = ROWS < 64

    first = tl.where(span[0] < span[1], span[0] // KEYS * KEYS, span[1])
    # Pages are looked up a tile ahead. In the same step, Triton would give half of the pipeline's depth to the lookup.
    coming = _load_pages(origin, first, span, F, T)
    distinct = coming
    if STRADDLES:
        distinct = _load_distinct_pages(origin, first, span, F, T)
    q_main, q_rest, scales = _load_queries(q, rows, scale, F, T)
    counts = tl.maximum(own[1] - own[0], 0).to(tl.uint32)

    acc = tl.zeros((ROWS, CHANNELS), tl.float32)
    odd_acc = acc
    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, so that a row without keys never meets inf - inf
    total = tl.zeros((ROWS, KEYS) if LATE_TOTAL else (ROWS,), tl.float32)
    skipped = first if _COUNT_FROM_ZERO else 0
    for counted in range(first - skipped, span[1] - skipped, KEYS):
        start = counted + skipped
        place = head, coming, start, span, pages
        whole = True  # none of the tile's pages is outside the cache
        if STRADDLES:
            whole = in_cache(tl.max(narrow(distinct).to(tl.uint32)), pages)
            distinct = _load_distinct_pages(origin, start + KEYS, span, F, T)
        elif F.page_size:
            whole = in_cache(coming, pages)
        coming = _load_pages(origin, start + KEYS, span, F, T)
        if T.wide and F.contiguous and F.itemsize == 2:  # shared memory has no room to load further ahead
            following = head, coming, start + KEYS, span, pages
            _prefetch_tile(k, following, F.k_token_stride, F.main + F.rest, F, T)
            if not F.latent:
                _prefetch_tile(v, following, F.v_token_stride, F.v_size, F, T)
        k_main, k_rest = _load_keys(k, place, F, T)
        k_main = upcast(k_main, q_main.dtype)

        scores = tl.zeros((ROWS, KEYS), tl.float32)
        if F.rest:
            scores = tl.dot(q_rest, upcast(k_rest, q_main.dtype).T, input_precision="ieee")
            # This branch changes no result. It hides from Triton that one GEMM feeds the next, which would make
            # both warp groups compute all of this one.
            if T.wide and start + KEYS > span[1]:
                scores = tl.where(tl.arange(0, KEYS)[None, :] < span[1] - start, scores, 0.0)
        scores = tl.dot(q_main, k_main.T, scores, input_precision="ieee")

        if not F.late_scale:
            scores *= scales[:, None]
        if F.capped:
            scores = cap * tanh(scores * (1 / cap))
        if start < shared[0] or start + KEYS > shared[1] or not whole:
            # As unsigned numbers, the keys before a row's range come after it: one comparison tests both ends.
            ends = counts if STRADDLES else tl.where(whole, counts, 0)
            seen = (tl.arange(0, KEYS)[None, :] + (start - own[0])[:, None]).to(tl.uint32) < ends[:, None]
            if STRADDLES and not whole:  # Only then does each thread look up the pages of its own scores.
                seen &= in_cache(_load_pages(origin, start, span, F, T), pages)[None, :]
            if drafts is not None:
                seen &= allowed(drafts[1], tl.arange(0, KEYS) + (start - drafts[0]))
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
            values, odd_values = _load_value_pairs(v, place, F, T)
            odd_acc = tl.dot(weights, odd_values, odd_acc * kept[:, None])
        elif F.latent:
            values = k_main
        else:
            values = upcast(_load_values(v, place, F, T), q_main.dtype)
        acc = tl.dot(weights, values, acc * kept[:, None], input_precision="ieee")

    if T.pairs:
        acc = tl.interleave(acc, odd_acc)
    if LATE_TOTAL:
        total = tl.sum(total, 1)
    return acc, peak, total
