"""Reading a tile of keys or values, paged or not."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.operands import Heads
from tokenspeed_kernel.ops.triton_support import jit, prefetch, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import widened


@jit()
def stand_ins(start: tl.tensor, span: tl.tuple, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys that a tile reads, as a first one and distances from it.

    Outside `span` a slot may hold NaN, or not exist. The tile reads a key from inside in its place, which then gets no
    weight. A masked load would cost several times the instructions.
    """
    first, last = tl.maximum(start, span[0]), tl.minimum(start + KEYS, span[1]) - 1
    distances = (tl.arange(0, KEYS) + (start - first)).to(tl.uint32)
    return first.to(tl.uint32), tl.minimum(distances, (last - first).to(tl.uint32))


@jit()
def load_pages(origin: tl.tensor, start: tl.tensor, span: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """The page of each key of a tile, or the one page that holds them all. Without pages, the request's first token."""
    page = origin
    if F.page_size:
        key, distances = stand_ins(start, span, T.keys)
        if F.page_size % T.keys != 0:
            key += distances
        page = tl.load(origin + key // F.page_size, mask=start < span[1], other=0)
    return page


@jit()
def _locate(
    x: Heads, place: tl.tuple, TOKEN_STRIDE: tl.constexpr, ALIGNMENT: tl.constexpr, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One pointer for the tile at `place`, and each key's offset from it."""
    head, page, keys = place
    first, distances = keys
    offset = tl.cast(head, tl.int64) * x.head_stride
    rows = distances.to(tl.int64) * TOKEN_STRIDE
    if F.page_size == 0:
        offset += (page + first).to(tl.int64) * TOKEN_STRIDE
    elif F.page_size % T.keys == 0:
        offset += page.to(tl.int64) * x.page_stride + (first % F.page_size).to(tl.int64) * TOKEN_STRIDE
    else:
        rows = page.to(tl.int64) * x.page_stride + ((first + distances) % F.page_size).to(tl.int64) * TOKEN_STRIDE
        rows = tl.multiple_of(rows, ALIGNMENT)
    return x.data + tl.multiple_of(offset, ALIGNMENT), rows


@jit()
def _read(
    located: tl.tuple, stride: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = located[0] + (FIRST + channels).to(tl.int64) * stride + located[1][:, None]
    return tl.load(pointers, mask=channels < SIZE, other=0.0) if SIZE < WIDTH else tl.load(pointers)


@jit()
def load_keys(k: Heads, place: tl.tuple, F: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two pieces of a tile's keys. `place` is the head, the result of `load_pages` and that of `stand_ins`."""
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
    pointer, rows = _locate(k, place, F.k_token_stride, F.alignment, F, T)
    channels = tl.minimum(tl.arange(0, 16) * 64, F.main + F.rest - 1)
    lines = pointer + rows[:, None] + channels[None, :]
    prefetch(lines)
