"""The weighted sum of each token's expert rows, in float32 and in the order of its choices."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, tl, view, waves

_BLOCK = 1024


@jit()
def _combine_kernel(
    rows: tl.tensor,
    weights: View,
    index: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    blocks = tl.cdiv(HIDDEN, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(index + token * TOP_K + choice).to(tl.int64)
        weight = tl.where(row >= 0, tl.load(address(weights, 0, token, choice)).to(tl.float32), 0.0)
        values = tl.load(rows + row * HIDDEN + columns, mask=(row >= 0) & (columns < HIDDEN), other=0.0)
        sums += weight * values.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, sums, mask=columns < HIDDEN)


def combine(rows: torch.Tensor, weights: torch.Tensor, index: torch.Tensor, chain: Chain) -> torch.Tensor:
    (tokens, top_k), hidden = weights.shape, rows.shape[1]
    out = rows.new_empty((tokens, hidden))
    _combine_kernel[(tokens * ceil_div(hidden, _BLOCK),)](
        rows, view(weights), index, out, hidden, top_k, _BLOCK, num_warps=waves(4, chain.platform), **chain.next()
    )
    return out
