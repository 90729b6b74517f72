"""Reading a tile of keys or values, paged or not."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import in_cache
from tokenspeed_kernel.ops.attention.triton.operands import Heads
from tokenspeed_kernel.ops.triton_support import jit, prefetch, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import widened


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
def load_pages(origin: tl.tensor, start: tl.tensor, span: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """The one page that holds a tile's keys, or each key's page, which is -1 outside `span`.

    Without pages, the request's first token.
    """
    page = origin
    if F.page_size % T.keys != 0:
        count = tl.maximum(span[1] - span[0], 0).to(tl.uint32)
        inside = (tl.arange(0, T.keys) + (start - span[0])).to(tl.uint32) < count
        first = origin + start.to(tl.uint32) // F.page_size
        page = tl.load(first + _from_first_page(start, F, T) // F.page_size, mask=inside, other=-1)
    elif F.page_size:
        page = tl.load(origin + _stand_ins(start, span, T.keys)[0] // F.page_size, mask=start < span[1], other=0)
    return page


@jit()
def load_distinct_pages(
    origin: tl.tensor, start: tl.tensor, span: tl.tuple, F: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Each of a tile's pages once, and then zeros. But for pages of one key, each warp holds them all."""
    COUNT: tl.constexpr = T.keys if F.page_size == 1 else T.keys // 2
    column = (tl.maximum(start, span[0]).to(tl.uint32) // F.page_size).to(tl.int32) + tl.arange(0, COUNT)
    return tl.load(origin + column, mask=column * F.page_size < tl.minimum(start + T.keys, span[1]), other=0)


@jit()
def _unsigned(number: tl.tensor) -> tl.tensor:
    """As int64, such that the product of two that had 32 bits is one instruction."""
    given = number + tl.full((), 0, tl.int32)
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
        offset += _unsigned(page) * _unsigned(x.page_stride) + (first % F.page_size).to(tl.int64) * TOKEN_STRIDE
    else:
        tokens = (_from_first_page(start, F, T) % F.page_size).to(tl.int64)
        rows = tl.multiple_of(_unsigned(page) * _unsigned(x.page_stride) + tokens * TOKEN_STRIDE, ALIGNMENT)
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
def load_keys(k: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two pieces of a tile's keys, with zeros for those outside the cache.

    `place` is the head, the result of `load_pages` with the `start` and `span` that it took, and the number of pages.
    """
    located = _locate(k, place, F.k_token_stride, F.alignment, F, T)
    main = _read(located, k.channel_stride, 0, F.main, T.main)
    rest = main
    if F.rest:
        rest = _read(located, k.channel_stride, F.main, F.rest, T.rest)
    return main, rest


@jit()
def load_values(v: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return _read(_locate(v, place, F.v_token_stride, F.alignment, F, T), v.channel_stride, 0, F.v_size, T.v_size)


@jit()
def load_value_pairs(v: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels of FP8 values, as float16.

    Values leave shared memory transposed. NVIDIA's instruction for that moves 16-bit elements, and without it every
    byte is a load of its own.
    """
    pairs = Heads(v.data.to(tl.pointer_type(tl.uint16)), v.page_stride // 2, 0, v.head_stride // 2, 1)
    located = _locate(pairs, place, F.v_token_stride // 2, F.alignment // 2, F, T)
    both = _read(located, 1, 0, F.v_size // 2, T.v_size // 2)
    even = both.to(tl.uint8).to(v.data.dtype.element_ty, bitcast=True)
    odd = (both >> 8).to(tl.uint8).to(v.data.dtype.element_ty, bitcast=True)
    return widened(even, tl.float16), widened(odd, tl.float16)


@jit()
def prefetch_keys(k: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> None:
    """Ask an NVIDIA GPU to bring a tile of 16-bit keys into L2, by one address in each 128-byte line."""
    pointer, rows, _ = _locate(k, place, F.k_token_stride, F.alignment, F, T)
    channels = tl.minimum(tl.arange(0, 16) * 64, F.main + F.rest - 1)
    lines = pointer + rows[:, None] + channels[None, :]
    prefetch(lines)
