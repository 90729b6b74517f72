"""`sample`, without sorting.

The kept tokens are a prefix of the ranking, and the draw is the one among them with the best score. So take the best
score of a longer prefix, and add up the mass ahead of that token. If top-p and min-p keep it, it is the draw. If not,
they keep nothing after it either: shorten the prefix to just before it, and repeat. Each round passes with a
probability of at least the kept share of the prefix.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.sampling.triton.noise import log_weight, rate_of
from tokenspeed_kernel.ops.sampling.triton.order import INFINITE, LAST, LOWEST_FINITE, NO_ID, first_best, load_keys
from tokenspeed_kernel.ops.sampling.triton.passes import (
    Row,
    kth_key,
    list_blocks,
    load_tops,
    mass,
    nth_id,
    renew_leaders,
    winner,
)
from tokenspeed_kernel.ops.sampling.triton.settings import Settings, of_row
from tokenspeed_kernel.ops.sampling.triton.survey import SUMMARY, read_summaries, survey_kernel
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    Chain,
    View,
    address,
    jit,
    launching,
    pdl_start,
    ptx_version,
    tl,
    view,
)
from tokenspeed_kernel.ops.triton_support.values import key_value, sort_key
from tokenspeed_kernel.platform import platform_for_device

Setting = torch.Tensor | float | None


class Tiling(NamedTuple):
    """Sizes in blocks of 32 tokens."""

    chunk: int = 128  # for each program of the survey
    tops: int = 2048  # at a time
    narrow: int = 64  # at a time, in a short list: top-k lists about k
    wide: int = 256  # at a time, for a mass without top-k: a flat row lists them all
    survey_warps: int = 8
    warps: int = 16
    long_list: int = 512  # beyond this, a winner is found from the chunks' leaders


_TILING = Tiling()


@jit()
def _min_p_key(min_p: tl.tensor, best: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """The lowest key that min-p keeps."""
    least = tl.log2(tl.minimum(min_p, 1.0))
    key = tl.maximum(sort_key(key_value(best) + least / rate), LOWEST_FINITE)
    key += (log_weight(key, best, rate) < least).to(tl.int32)  # the sum may have been rounded down
    return tl.where(min_p > 0, key, LOWEST_FINITE)


@jit()
def _settle(
    row: Row,
    s: Settings,
    token: tl.tensor,
    total: tl.tensor,
    count: tl.tensor | None,
    leaders: tl.tuple | None,
    best: tl.tensor,
    T: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The draw, given the winner and the mass of a prefix that holds every kept token.

    That is either the top k, whose `count` blocks are listed, or the whole row, whose chunks have `leaders`.
    """
    rate = rate_of(s.temperature)
    least = _min_p_key(s.min_p, best, rate)
    # A min-p above 1 keeps only the best token, as a top-p of 0 does.
    most = tl.where(s.min_p > 1, 0.0, tl.where(s.top_p < 1, s.top_p * total, float("inf")))
    in_doubt = (s.top_p < 1) | (s.min_p > 0)
    while in_doubt:
        key = load_keys(row.logits, row.index, token, token < row.size)
        bound = tl.maximum(key, least), tl.where(key < least, NO_ID, token - 1)
        in_doubt = key < least
        if in_doubt | (most < float("inf")):
            listed = list_blocks(row, bound[0], T.tops) if count is None else count
            if key >= least:
                ahead = mass(row, listed, bound, best, rate, T.wide if count is None else T.narrow)
                in_doubt = (ahead > 0) & (ahead >= most)
            if in_doubt:
                if leaders is not None and listed > T.long_list:
                    token, leaders = renew_leaders(row, leaders, bound, best, rate, s, T.chunk, PTX)
                else:
                    token = winner(row, listed, bound, best, rate, s, T.narrow, PTX)
    return token


@jit()
def _among_top_k(row: Row, s: Settings, best: tl.tensor, T: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = T.narrow
    k, rate, key = s.top_k, rate_of(s.temperature), tl.full((), LOWEST_FINITE, tl.int32)
    # If k blocks reach a key, so do k tokens. Blocks that fit into the same tiles cost nothing more.
    room = tl.cdiv(k + k // 4, TILE) * TILE
    if room < row.blocks:
        key = kth_key(row, row.blocks, k, room - k, key, best, T.tops, True)[0]
    count = list_blocks(row, key, T.tops)
    key, reaching, exceeding = kth_key(row, count, k, 0, key, best, TILE, False)
    last = tl.full((), NO_ID, tl.int32)
    if reaching > k:
        last = nth_id(row, count, key, k - exceeding, TILE)
    total = tl.full((), 0, tl.float32)
    if s.top_p < 1:
        total = mass(row, count, (key, last), best, rate, TILE)
    token = winner(row, count, (key, last), best, rate, s, TILE, PTX)
    return _settle(row, s, token, total, count, None, best, T, PTX)


@jit(varying=("top_k", "seed", "offset"))
def _draw_kernel(
    logits: View,
    V: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    strides: Settings,
    tops: tl.tensor,
    summaries: tl.tensor,
    listed: tl.tensor,
    out: View,
    CHUNKS: tl.constexpr,
    T: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each row."""
    if PDL:
        pdl_start()
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(V, T.chunk * 32)
    blocks = chunks * T.chunk
    row = Row(logits, index, V, tops + index * blocks, blocks, listed + index * blocks)
    s = of_row(temperature, top_k, top_p, min_p, seed, offset, strides, index, V)
    best = tl.full((), LAST, tl.int32)
    for start in range(0, blocks, T.tops):
        best = tl.maximum(best, tl.max(load_tops(row, start, T.tops)))

    if (s.temperature > 0) & (s.top_k != 1) & (best >= LOWEST_FINITE) & (best < INFINITE):
        if s.top_k > 0:
            token = _among_top_k(row, s, best, T, PTX)
        else:
            summaries += index * chunks * SUMMARY
            total, leaders = read_summaries(summaries, chunks, best, rate_of(s.temperature), CHUNKS)
            token = _settle(row, s, first_best(leaders[0], leaders[1])[1], total, None, leaders, best, T, PTX)
    else:
        token = nth_id(row, list_blocks(row, best, T.tops), best, tl.full((), 1, tl.int32), T.narrow)
    tl.store(address(out, 0, 0, index), token)


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor | float,
    top_k: Setting,
    top_p: Setting,
    min_p: Setting,
    seed: torch.Tensor | int,
    offset: torch.Tensor | int,
    out: torch.Tensor,
    enable_pdl: bool = False,
) -> torch.Tensor:
    (M, V), t = logits.shape, _TILING
    filters = (off if value is None else value for value, off in ((top_k, 0), (top_p, 1.0), (min_p, 0.0)))
    values = temperature, *filters, seed, offset
    strides = Settings(*(value.stride(0) if isinstance(value, torch.Tensor) else 0 for value in values))
    chunks, chain = ceil_div(V, t.chunk * 32), Chain(platform_for_device(logits.device), enable_pdl)
    t = t._replace(tops=min(t.tops, next_power_of_2(chunks * t.chunk)))
    tops, listed = logits.new_empty((2, M, chunks * t.chunk), dtype=torch.int32)
    summaries = logits.new_empty((M, chunks, 4), dtype=torch.int32)
    shared, ptx = (view(logits), V, *values, strides, tops, summaries), ptx_version(chain.platform)
    with launching(logits):
        survey_kernel[(M * chunks,)](*shared, t.chunk, ptx, num_warps=t.survey_warps, **chain.next())
        _draw_kernel[(M,)](
            *(*shared, listed, view(out), max(next_power_of_2(chunks), 64), t, ptx), num_warps=t.warps, **chain.next()
        )
    return out
