"""`sample`, without sorting.

The kept tokens are a prefix of the ranking, and the draw is the one among them with the best score. So take the best
score of a longer prefix, and add up the mass ahead of that token. If top-p and min-p keep it, it is the draw. If not,
they keep nothing after it either: shorten the prefix to just before it, and repeat. Each round passes with a
probability of at least the kept share of the prefix.

The first launch is the only one that reads every logit. It leaves the largest key of each block of 32 tokens, so that
the second reads only the blocks that can matter. For a row without top-k it also leaves each chunk's mass and its best
score, since the row's winner is the best of those.

A token's score is its log weight plus Gumbel noise, all to base 2, so that the largest is a fair draw. A `bound` is a
key and an id. It admits the tokens that rank no lower than a token with that key and id would.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.sampling.formats import SIGNATURES
from tokenspeed_kernel.ops.sampling.triton.argmax import LAST, NO_ID, first_best, load_keys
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
    triton_kernel,
    view,
)
from tokenspeed_kernel.ops.triton_support.values import key_value, number, sort_key
from tokenspeed_kernel.platform import platform_for_device

Setting = torch.Tensor | float | None

LOWEST_FINITE = tl and tl.constexpr(-0x7F800000)
INFINITE = tl and tl.constexpr(0x7F800000)
BLOCK = tl and tl.constexpr(32)  # tokens: one cache line of float32
SUMMARY = tl and tl.constexpr(4)  # int32 for each chunk: its best key, its mass, its best score and that score's token


class Tiling(NamedTuple):
    """Sizes in blocks of 32 tokens."""

    chunk: int = 128  # for each program of the first launch
    tops: int = 2048  # at a time
    narrow: int = 64  # at a time, in a short list: top-k lists about k
    wide: int = 256  # at a time, for a mass without top-k: a flat row lists them all
    stats_warps: int = 8
    warps: int = 16
    long_list: int = 512  # beyond this, a winner is found from the chunks' leaders


_TILING = Tiling()


class Settings(NamedTuple):
    """One row's settings, each of which the kernels get as a number or as a tensor."""

    temperature: Any
    top_k: Any  # 0 where it is off
    top_p: Any
    min_p: Any
    seed: Any
    offset: Any


class Row(NamedTuple):
    logits: Any
    index: Any
    size: Any
    tops: Any  # the largest key of each block
    blocks: Any  # how many there are, with the padding of the last chunk
    listed: Any  # scratch: the numbers of some blocks, ascending


@jit()
def _of_row(
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    strides: Settings,
    row: tl.tensor,
    V: tl.tensor,
) -> Settings:
    row = row.to(tl.int64)
    k = number(top_k, row * strides.top_k)
    return Settings(
        number(temperature, row * strides.temperature).to(tl.float32),
        tl.where((k > 0) & (k < V), k, 0).to(tl.int32),
        number(top_p, row * strides.top_p).to(tl.float32),
        number(min_p, row * strides.min_p).to(tl.float32),
        number(seed, row * strides.seed).to(tl.int64),
        number(offset, row * strides.offset).to(tl.int64),
    )


@jit()
def _rate_of(temperature: tl.tensor) -> tl.tensor:
    """What turns a difference of logits into a log weight. It is never 0 or inf, whose products could be NaN."""
    return tl.minimum(tl.maximum(1.4426950408889634 / temperature, 1.2e-38), 3e38)


@jit()
def _log_weight(keys: tl.tensor, best: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return tl.where(keys >= LOWEST_FINITE, (key_value(keys) - key_value(best)) * rate, float("-inf"))


@jit()
def _log2(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """One instruction on NVIDIA, where `tl.log2` is a polynomial."""
    if PTX:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@jit()
def _gumbel(bits: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """-log2(E) for E = -log(1 - u). A rare token wins by a tiny u, so there a series keeps all of its digits."""
    small = bits >> 28 == 0
    u = (tl.where(small, bits, bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32  # or 1 - u
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -_log2(tl.where(small, series, _log2(tl.maximum(u, 2.0**-24), PTX) * -0.6931471805599453), PTX)


@jit()
def _score_keys(logs: tl.tensor, blocks: tl.tensor, seed: tl.tensor, offset: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The scores of the tokens of `blocks`, a column of block numbers, as sort keys."""
    counter = blocks * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[None, :]
    zero = tl.zeros_like(counter)
    words = tl.philox(seed, counter, zero, zero + offset.to(tl.int32), zero + (offset >> 32).to(tl.int32))
    bits = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).reshape(logs.shape)
    return sort_key(logs + _gumbel(bits, PTX))


@jit(varying=("top_k", "seed", "offset"))
def _chunk_stats_kernel(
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
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A chunk is `CHUNK` blocks. `tops` is [rows, chunks * CHUNK], and `summaries` [rows, chunks, SUMMARY]."""
    if PDL:
        pdl_start()
    chunks, program = tl.cdiv(V, CHUNK * BLOCK), tl.program_id(0).to(tl.int64)
    row, blocks = tl.program_id(0) // chunks, tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)[:, None]
    ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    s = _of_row(temperature, top_k, top_p, min_p, seed, offset, strides, row, V)
    keys = load_keys(logits, row, ids, ids < V)
    top = tl.max(keys, 1)
    tl.store(tops + program * CHUNK + tl.arange(0, CHUNK), top)
    if (s.top_k == 0) & (s.temperature > 0):
        best = tl.max(top)
        logs = _log_weight(keys, best, _rate_of(s.temperature))
        score, token = first_best(_score_keys(logs, blocks, s.seed, s.offset, PTX), ids)
        mass = tl.full((), 0, tl.float32)
        if s.top_p < 1:
            mass = tl.sum(tl.exp2(logs))
        summary = summaries + program * SUMMARY
        tl.store(summary, best)
        tl.store(summary + 1, mass.to(tl.int32, bitcast=True))
        tl.store(summary + 2, score)
        tl.store(summary + 3, token)


@jit()
def _read_summaries(
    summaries: tl.tensor, chunks: tl.tensor, best: tl.tensor, rate: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tuple:
    """A row's mass, and each chunk's best score and its token. A summary is relative to its chunk's best logit."""
    summary, inside = summaries + tl.arange(0, CHUNKS) * SUMMARY, tl.arange(0, CHUNKS) < chunks
    shift = _log_weight(tl.load(summary, mask=inside, other=LAST), best, rate)
    masses = tl.load(summary + 1, mask=inside, other=0).to(tl.float32, bitcast=True)
    scores = key_value(tl.load(summary + 2, mask=inside, other=0))
    tokens = tl.load(summary + 3, mask=inside, other=NO_ID)
    return tl.sum(masses * tl.exp2(shift)), (sort_key(scores + shift), tokens)


@jit()
def _load_tops(row: Row, start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    block = start + tl.arange(0, COUNT)
    return tl.load(row.tops + block, mask=block < row.blocks, other=LAST)


@jit()
def _list_blocks(row: Row, least: tl.tensor, TOPS: tl.constexpr) -> tl.tensor:
    """List the blocks that hold a key of `least` or more, and count them."""
    tl.debug_barrier()  # the list is shared by the program's threads
    count = tl.full((), 0, tl.int32)
    for start in range(0, row.blocks, TOPS):
        block = start + tl.arange(0, TOPS)
        live = (_load_tops(row, start, TOPS) >= least) & (block < row.blocks)
        tl.store(row.listed + count + tl.cumsum(live.to(tl.int32)) - 1, block, mask=live)
        count += tl.sum(live.to(tl.int32))
    tl.debug_barrier()
    return count


@jit()
def _load_listed(row: Row, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The keys, ids and numbers of `TILE` listed blocks."""
    place = start + tl.arange(0, TILE)[:, None]
    blocks = tl.load(row.listed + place, mask=place < count, other=row.blocks)
    ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return load_keys(row.logits, row.index, ids, ids < row.size), ids, blocks


@jit()
def _admitted(keys: tl.tensor, ids: tl.tensor, bound: tl.tuple) -> tl.tensor:
    return keys >= bound[0] + (ids > bound[1]).to(tl.int32)


@jit()
def _kth_key(
    row: Row,
    count: tl.tensor,
    k: tl.tensor,
    slack: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    TILE: tl.constexpr,
    OF_TOPS: tl.constexpr,
) -> tl.tuple:
    """Bisect for the k-th largest key of the listed tokens, or of the tops. It is at most `high`.

    Returns the key, never under `low`, and how many reach it (NO_ID if that was never counted). If that is more than
    `k + slack`, the key is exact and the third result is the number that exceed it. Otherwise it may be too low.
    """
    reaching, exceeding = tl.full((), NO_ID, tl.int32), tl.full((), 0, tl.int32)
    while (low < high) & (reaching - slack > k):
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        counts = tl.zeros((TILE,) if OF_TOPS else (TILE, BLOCK), tl.int32)
        above, below = counts + high, counts + low
        for start in range(0, count, TILE):
            keys = _load_tops(row, start, TILE) if OF_TOPS else _load_listed(row, start, count, TILE)[0]
            reaches = keys >= middle
            counts += reaches.to(tl.int32)
            above = tl.where(reaches, tl.minimum(above, keys), above)
            below = tl.where(reaches, below, tl.maximum(below, keys))
        # Moving to the nearest key, not to the middle, ends the search as soon as only one value is left.
        found = tl.sum(counts)
        if found >= k:
            low, reaching = tl.min(above), found
        else:
            high, exceeding = tl.max(below), found
    return low, reaching, exceeding


@jit()
def _nth_id(row: Row, count: tl.tensor, key: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The id of the n-th listed token that has this key, or of the last if there are fewer, or -1."""
    token, start = tl.full((), -1, tl.int32), tl.full((), 0, tl.int32)
    while (start < count) & (n > 0):
        keys, ids, _ = _load_listed(row, start, count, TILE)
        equal = (keys == key).to(tl.int32)
        in_block = tl.sum(equal, 1)
        rank = (tl.cumsum(in_block) - in_block)[:, None] + tl.cumsum(equal, 1)
        token = tl.maximum(token, tl.max(tl.where((keys == key) & (rank <= n), ids, -1)))
        n, start = n - tl.sum(in_block), start + TILE
    return token


@jit()
def _mass(
    row: Row, count: tl.tensor, bound: tl.tuple, best: tl.tensor, rate: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The total weight that `bound` admits."""
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for start in range(0, count, TILE):
        keys, ids, _ = _load_listed(row, start, count, TILE)
        total += tl.where(_admitted(keys, ids, bound), tl.exp2(_log_weight(keys, best, rate)), 0.0)
    return tl.sum(total)


@jit()
def _better(
    keys: tl.tensor, ids: tl.tensor, later_keys: tl.tensor, later_ids: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's best of two tiles, where the second has the higher ids."""
    return tl.maximum(keys, later_keys), tl.where(later_keys > keys, later_ids, ids)


@jit()
def _winner(
    row: Row,
    count: tl.tensor,
    bound: tl.tuple,
    best: tl.tensor,
    rate: tl.tensor,
    s: Settings,
    TILE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The token with the best score among those that `bound` admits."""
    scores, tokens = tl.full((TILE, BLOCK), LAST, tl.int32), tl.zeros((TILE, BLOCK), tl.int32)
    for start in range(0, count, TILE):
        keys, ids, blocks = _load_listed(row, start, count, TILE)
        drawn = _score_keys(_log_weight(keys, best, rate), blocks, s.seed, s.offset, PTX)
        scores, tokens = _better(scores, tokens, tl.where(_admitted(keys, ids, bound), drawn, LAST), ids)
    return first_best(scores, tokens)[1]


@jit()
def _renew_leaders(
    row: Row,
    leaders: tl.tuple,
    bound: tl.tuple,
    best: tl.tensor,
    rate: tl.tensor,
    s: Settings,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """`_winner` for a long list, from the score and token that won each chunk under an earlier bound.

    No chunk can do better now, so only the leading one is scored again, until its winner is one that `bound` admits.
    """
    scores, tokens = leaders
    token = first_best(scores, tokens)[1]
    while not _admitted(load_keys(row.logits, row.index, token, token < row.size), token, bound):
        blocks = token // (CHUNK * BLOCK) * CHUNK + tl.arange(0, CHUNK)[:, None]
        ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        keys = load_keys(row.logits, row.index, ids, ids < row.size)
        drawn = _score_keys(_log_weight(keys, best, rate), blocks, s.seed, s.offset, PTX)
        score, found = first_best(tl.where(_admitted(keys, ids, bound), drawn, LAST), ids)
        scores, tokens = tl.where(tokens == token, score, scores), tl.where(tokens == token, found, tokens)
        token = first_best(scores, tokens)[1]
    return token, (scores, tokens)


@jit()
def _min_p_key(min_p: tl.tensor, best: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """The lowest key that min-p keeps."""
    least = tl.log2(tl.minimum(min_p, 1.0))
    key = tl.maximum(sort_key(key_value(best) + least / rate), LOWEST_FINITE)
    key += (_log_weight(key, best, rate) < least).to(tl.int32)  # the sum may have been rounded down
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
    rate = _rate_of(s.temperature)
    least = _min_p_key(s.min_p, best, rate)
    # A min-p above 1 keeps only the best token, as a top-p of 0 does.
    most = tl.where(s.min_p > 1, 0.0, tl.where(s.top_p < 1, s.top_p * total, float("inf")))
    in_doubt = (s.top_p < 1) | (s.min_p > 0)
    while in_doubt:
        key = load_keys(row.logits, row.index, token, token < row.size)
        bound = tl.maximum(key, least), tl.where(key < least, NO_ID, token - 1)
        in_doubt = key < least
        if in_doubt | (most < float("inf")):
            listed = _list_blocks(row, bound[0], T.tops) if count is None else count
            if key >= least:
                ahead = _mass(row, listed, bound, best, rate, T.wide if count is None else T.narrow)
                in_doubt = (ahead > 0) & (ahead >= most)
            if in_doubt:
                if leaders is not None and listed > T.long_list:
                    token, leaders = _renew_leaders(row, leaders, bound, best, rate, s, T.chunk, PTX)
                else:
                    token = _winner(row, listed, bound, best, rate, s, T.narrow, PTX)
    return token


@jit()
def _among_top_k(row: Row, s: Settings, best: tl.tensor, T: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = T.narrow
    k, rate, key = s.top_k, _rate_of(s.temperature), tl.full((), LOWEST_FINITE, tl.int32)
    # If k blocks reach a key, so do k tokens. Blocks that fit into the same tiles cost nothing more.
    room = tl.cdiv(k + k // 4, TILE) * TILE
    if room < row.blocks:
        key = _kth_key(row, row.blocks, k, room - k, key, best, T.tops, True)[0]
    count = _list_blocks(row, key, T.tops)
    key, reaching, exceeding = _kth_key(row, count, k, 0, key, best, TILE, False)
    last = tl.full((), NO_ID, tl.int32)
    if reaching > k:
        last = _nth_id(row, count, key, k - exceeding, TILE)
    total = tl.full((), 0, tl.float32)
    if s.top_p < 1:
        total = _mass(row, count, (key, last), best, rate, TILE)
    token = _winner(row, count, (key, last), best, rate, s, TILE, PTX)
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
    s = _of_row(temperature, top_k, top_p, min_p, seed, offset, strides, index, V)
    best = tl.full((), LAST, tl.int32)
    for start in range(0, blocks, T.tops):
        best = tl.maximum(best, tl.max(_load_tops(row, start, T.tops)))

    if (s.temperature > 0) & (s.top_k != 1) & (best >= LOWEST_FINITE) & (best < INFINITE):
        if s.top_k > 0:
            token = _among_top_k(row, s, best, T, PTX)
        else:
            summaries += index * chunks * SUMMARY
            total, leaders = _read_summaries(summaries, chunks, best, _rate_of(s.temperature), CHUNKS)
            token = _settle(row, s, first_best(leaders[0], leaders[1])[1], total, None, leaders, best, T, PTX)
    else:
        token = _nth_id(row, _list_blocks(row, best, T.tops), best, tl.full((), 1, tl.int32), T.narrow)
    tl.store(address(out, 0, 0, index), token)


@triton_kernel("sampling.sample", formats=SIGNATURES, features={"pdl"}, tags={"determinism", "portability"})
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
        _chunk_stats_kernel[(M * chunks,)](*shared, t.chunk, ptx, num_warps=t.stats_warps, **chain.next())
        _draw_kernel[(M,)](
            *(*shared, listed, view(out), max(next_power_of_2(chunks), 64), t, ptx), num_warps=t.warps, **chain.next()
        )
    return out
