"""Copying each token's FP8 row to its sorted places. Hopper's TMA reads only rows that lie evenly apart."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.moe.triton.schedule import Schedule
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, jit, pdl_start, tl

_WORDS = 512


@jit()
def _spread_kernel(
    x: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    token, words = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + words, mask=words < WIDTH)
    for choice in tl.static_range(TOP_K):
        row = tl.load(index + token * TOP_K + choice).to(tl.int64)
        tl.store(out + row * WIDTH + words, values, mask=(row >= 0) & (words < WIDTH))


def spread(x: torch.Tensor, schedule: Schedule, chain: Chain) -> torch.Tensor:
    """x is contiguous. The rows that absent experts leave over at the end stay unwritten."""
    out, words = x.new_empty((len(schedule.index), x.shape[1])), x.shape[1] // 4
    _spread_kernel[len(x), ceil_div(words, _WORDS)](
        x.view(torch.int32), out.view(torch.int32), schedule.index, words, len(out) // len(x), _WORDS, **chain.next()
    )
    return out
