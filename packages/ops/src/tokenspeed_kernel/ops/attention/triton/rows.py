"""A tile's query rows: reading them, what they may see, and writing their results.

The query heads that share a KV head are packed with the tokens, head fastest, so a key is read once for all of them.
Scores, their maxima and the partial LSEs are in base 2.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.operands import Heads
from tokenspeed_kernel.ops.triton_support import jit, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import widened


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
def load_queries(
    q: Heads, rows: tl.tuple, scale: tl.tensor, F: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two pieces of each query, in the type of the products, and the factor of each row's scores.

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
        # FP8 widens to float16 in one instruction. A bfloat16 row fits that type once a power of two is taken out.
        if main.dtype.is_bf16():
            main, rest = main.to(tl.float32), rest.to(tl.float32)
            largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
            exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
            inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
            main, rest = main * inverse, rest * inverse
            scales *= (exponent << 23).to(tl.float32, bitcast=True)
        main, rest = widened(main, tl.float16), widened(rest, tl.float16)
    return main, rest, scales


@jit()
def times(number: tl.tensor, first: tl.tensor | None, second: tl.tensor | None) -> tl.tensor:
    """A number times the factors that are held on the device."""
    if first is not None:
        number *= tl.load(first)
    if second is not None:
        number *= tl.load(second)
    return number


@jit()
def visible(position: tl.tensor, end: tl.tensor, behind: tl.tensor, ahead: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a query at this position sees, and the one after its last. The keys stop at `end`."""
    return tl.maximum(position - behind, 0), tl.maximum(tl.minimum(position + ahead + 1, end), 0)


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
    sums, peak, total = state
    factor, log_total = with_sinks(peak, total, sinks, head)
    _store_rows(out, row, inside, tl.arange(0, T.v_size), sums * (factor * v_scale)[:, None], F.v_size)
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
    sums, peak, total = state
    factor, log_total = with_sinks(peak, total, None, row)
    values = sums * (factor * v_scale)[:, None]
    _store_rows(parts, row, inside, tl.arange(0, T.v_size), values, F.v_size)
    tl.store(part_lse + row, log_total, mask=inside)
