"""The passes that one program makes over the blocks of a row that can still matter.

A `bound` is a key and an id. It admits the tokens that rank no lower than a token with that key and id would.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.sampling.triton.noise import BLOCK, log_weight, score_keys
from tokenspeed_kernel.ops.sampling.triton.order import LAST, NO_ID, better, first_best, load_keys
from tokenspeed_kernel.ops.sampling.triton.settings import Settings
from tokenspeed_kernel.ops.triton_support import jit, tl


class Row(NamedTuple):
    logits: Any
    index: Any
    size: Any
    tops: Any  # the largest key of each block
    blocks: Any  # how many there are, with the padding of the last chunk
    listed: Any  # scratch: the numbers of some blocks, ascending


@jit()
def load_tops(row: Row, start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    block = start + tl.arange(0, COUNT)
    return tl.load(row.tops + block, mask=block < row.blocks, other=LAST)


@jit()
def list_blocks(row: Row, least: tl.tensor, TOPS: tl.constexpr) -> tl.tensor:
    """List the blocks that hold a key of `least` or more, and count them."""
    tl.debug_barrier()  # the list is shared by the program's threads
    count = tl.full((), 0, tl.int32)
    for start in range(0, row.blocks, TOPS):
        block = start + tl.arange(0, TOPS)
        live = (load_tops(row, start, TOPS) >= least) & (block < row.blocks)
        tl.store(row.listed + count + tl.cumsum(live.to(tl.int32)) - 1, block, mask=live)
        count += tl.sum(live.to(tl.int32))
    tl.debug_barrier()
    return count


@jit()
def load_listed(row: Row, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The keys, ids and numbers of `TILE` listed blocks."""
    place = start + tl.arange(0, TILE)[:, None]
    blocks = tl.load(row.listed + place, mask=place < count, other=row.blocks)
    ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return load_keys(row.logits, row.index, ids, ids < row.size), ids, blocks


@jit()
def _admitted(keys: tl.tensor, ids: tl.tensor, bound: tl.tuple) -> tl.tensor:
    return keys >= bound[0] + (ids > bound[1]).to(tl.int32)


@jit()
def kth_key(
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
            keys = load_tops(row, start, TILE) if OF_TOPS else load_listed(row, start, count, TILE)[0]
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
def nth_id(row: Row, count: tl.tensor, key: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The id of the n-th listed token that has this key, or of the last if there are fewer, or -1."""
    token, start = tl.full((), -1, tl.int32), tl.full((), 0, tl.int32)
    while (start < count) & (n > 0):
        keys, ids, _ = load_listed(row, start, count, TILE)
        equal = (keys == key).to(tl.int32)
        in_block = tl.sum(equal, 1)
        rank = (tl.cumsum(in_block) - in_block)[:, None] + tl.cumsum(equal, 1)
        token = tl.maximum(token, tl.max(tl.where((keys == key) & (rank <= n), ids, -1)))
        n, start = n - tl.sum(in_block), start + TILE
    return token


@jit()
def mass(
    row: Row, count: tl.tensor, bound: tl.tuple, best: tl.tensor, rate: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The total weight that `bound` admits."""
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for start in range(0, count, TILE):
        keys, ids, _ = load_listed(row, start, count, TILE)
        total += tl.where(_admitted(keys, ids, bound), tl.exp2(log_weight(keys, best, rate)), 0.0)
    return tl.sum(total)


@jit()
def winner(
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
        keys, ids, blocks = load_listed(row, start, count, TILE)
        drawn = score_keys(log_weight(keys, best, rate), blocks, s.seed, s.offset, PTX)
        scores, tokens = better(scores, tokens, tl.where(_admitted(keys, ids, bound), drawn, LAST), ids)
    return first_best(scores, tokens)[1]


@jit()
def renew_leaders(
    row: Row,
    leaders: tl.tuple,
    bound: tl.tuple,
    best: tl.tensor,
    rate: tl.tensor,
    s: Settings,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """`winner` for a long list, from the score and token that won each chunk under an earlier bound.

    No chunk can do better now, so only the leading one is scored again, until its winner is one that `bound` admits.
    """
    scores, tokens = leaders
    token = first_best(scores, tokens)[1]
    while not _admitted(load_keys(row.logits, row.index, token, token < row.size), token, bound):
        blocks = token // (CHUNK * BLOCK) * CHUNK + tl.arange(0, CHUNK)[:, None]
        ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        keys = load_keys(row.logits, row.index, ids, ids < row.size)
        drawn = score_keys(log_weight(keys, best, rate), blocks, s.seed, s.offset, PTX)
        score, found = first_best(tl.where(_admitted(keys, ids, bound), drawn, LAST), ids)
        scores, tokens = tl.where(tokens == token, score, scores), tl.where(tokens == token, found, tokens)
        token = first_best(scores, tokens)[1]
    return token, (scores, tokens)
