"""`argmax`: the best of each chunk of a row, and then the best of those.

Here and in `sample` the larger logit ranks first, NaN last, and of equal logits the lower id.
"""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.sampling.formats import SIGNATURES
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    Chain,
    View,
    address,
    jit,
    launching,
    pdl_start,
    replayed,
    tl,
    triton_kernel,
    view,
)
from tokenspeed_kernel.ops.triton_support.values import sort_key
from tokenspeed_kernel.platform import platform_for_device

LAST = tl and tl.constexpr(-0x7FFFFFFF)  # the key of NaN, and of a token that does not exist
NO_ID = tl and tl.constexpr(0x7FFFFFFF)
_CHUNK = 4096


@jit()
def load_keys(logits: View, row: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(address(logits, 0, row, ids), mask=inside, other=float("nan")).to(tl.float32)
    return tl.where(x == x, sort_key(x), LAST)


@jit()
def first_best(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest key of a tile, and the lowest id that has it."""
    best = tl.max(keys)
    return best, tl.min(tl.where(keys == best, ids, NO_ID))


@jit()
def _chunk_kernel(
    logits: View, V: tl.tensor, winners: tl.tensor | None, out: View, CHUNK: tl.constexpr, PDL: tl.constexpr
) -> None:
    if PDL:
        pdl_start()
    chunks = tl.cdiv(V, CHUNK)
    row, ids = tl.program_id(0) // chunks, tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    key, token = first_best(load_keys(logits, row, ids, ids < V), ids)
    if winners is None:
        tl.store(address(out, 0, 0, row), token)
    else:
        tl.store(winners + 2 * tl.program_id(0).to(tl.int64), key)
        tl.store(winners + 2 * tl.program_id(0).to(tl.int64) + 1, token)


@jit(varying=("chunks",))
def _row_kernel(winners: tl.tensor, chunks: tl.tensor, out: View, CHUNKS: tl.constexpr, PDL: tl.constexpr) -> None:
    if PDL:
        pdl_start()
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    at = winners + 2 * (row.to(tl.int64) * chunks + chunk)
    keys, ids = tl.load(at, mask=chunk < chunks, other=LAST), tl.load(at + 1, mask=chunk < chunks, other=NO_ID)
    tl.store(address(out, 0, 0, row), first_best(keys, ids)[1])


@triton_kernel("sampling.argmax", formats=SIGNATURES, features={"pdl"}, tags={"determinism", "portability"})
@replayed()
def argmax(logits: torch.Tensor, *, out: torch.Tensor, enable_pdl: bool = False) -> torch.Tensor:
    M, V = logits.shape
    chunks, chain = ceil_div(V, _CHUNK), Chain(platform_for_device(logits.device), enable_pdl)
    winners = logits.new_empty((M, chunks, 2), dtype=torch.int32) if chunks > 1 else None
    with launching(logits):
        _chunk_kernel[(M * chunks,)](view(logits), V, winners, view(out), _CHUNK, **chain.next())
        if winners is not None:
            _row_kernel[(M,)](winners, chunks, view(out), max(next_power_of_2(chunks), 64), num_warps=1, **chain.next())
    return out
