"""The first launch of `sample`, and the only one that reads every logit.

It leaves the largest key of each block of 32 tokens, so that the second reads only the blocks that can matter. For a
row without top-k it also leaves each chunk's mass and its best score, since the row's winner is the best of those.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.sampling.triton.noise import BLOCK, log_weight, rate_of, score_keys
from tokenspeed_kernel.ops.sampling.triton.order import LAST, NO_ID, first_best, load_keys
from tokenspeed_kernel.ops.sampling.triton.settings import Settings, of_row
from tokenspeed_kernel.ops.triton_support import View, jit, pdl_start, tl
from tokenspeed_kernel.ops.triton_support.values import key_value, sort_key

SUMMARY = tl and tl.constexpr(4)  # int32 for each chunk: its best key, its mass, its best score and that score's token


@jit(varying=("top_k", "seed", "offset"))
def survey_kernel(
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
    s = of_row(temperature, top_k, top_p, min_p, seed, offset, strides, row, V)
    keys = load_keys(logits, row, ids, ids < V)
    top = tl.max(keys, 1)
    tl.store(tops + program * CHUNK + tl.arange(0, CHUNK), top)
    if (s.top_k == 0) & (s.temperature > 0):
        best = tl.max(top)
        logs = log_weight(keys, best, rate_of(s.temperature))
        score, token = first_best(score_keys(logs, blocks, s.seed, s.offset, PTX), ids)
        mass = tl.full((), 0, tl.float32)
        if s.top_p < 1:
            mass = tl.sum(tl.exp2(logs))
        summary = summaries + program * SUMMARY
        tl.store(summary, best)
        tl.store(summary + 1, mass.to(tl.int32, bitcast=True))
        tl.store(summary + 2, score)
        tl.store(summary + 3, token)


@jit()
def read_summaries(
    summaries: tl.tensor, chunks: tl.tensor, best: tl.tensor, rate: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tuple:
    """A row's mass, and each chunk's best score and its token. A summary is relative to its chunk's best logit."""
    summary, inside = summaries + tl.arange(0, CHUNKS) * SUMMARY, tl.arange(0, CHUNKS) < chunks
    shift = log_weight(tl.load(summary, mask=inside, other=LAST), best, rate)
    masses = tl.load(summary + 1, mask=inside, other=0).to(tl.float32, bitcast=True)
    scores = key_value(tl.load(summary + 2, mask=inside, other=0))
    tokens = tl.load(summary + 3, mask=inside, other=NO_ID)
    return tl.sum(masses * tl.exp2(shift)), (sort_key(scores + shift), tokens)
