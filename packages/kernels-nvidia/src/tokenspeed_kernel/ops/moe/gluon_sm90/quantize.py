"""Rounding a large batch's tokens to block FP8, while the sort before it still runs."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude, scale_for
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, tl, view

_TOKENS = 32


@jit()
def block_scale(values: tl.tensor) -> tl.tensor:
    return scale_for(tl.max(finite_magnitude(values), 1), 448.0, False)[0]


@jit(varying=("tokens",))
def _quantize_kernel(
    x: View,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    BLOCKS: tl.constexpr = (HIDDEN + 127) // 128
    token = (tl.program_id(0) // BLOCKS * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    block = tl.program_id(0) % BLOCKS
    columns = block * 128 + tl.arange(0, 128)[None, :]
    inside = (token[:, None] < tokens) & (columns < HIDDEN)
    values = tl.load(address(x, 0, token[:, None], columns), mask=inside, other=0.0).to(tl.float32)
    scale = block_scale(values)
    tl.store(scales + token * BLOCKS + block, scale, mask=token < tokens)
    tl.store(codes + token[:, None] * HIDDEN + columns, values * (1 / scale)[:, None], mask=inside)
    # The next kernel waits for this one alone, so this one must not end before the sort.
    if PDL and tl.program_id(0) == 0:
        tl.extra.cuda.gdc_wait()


def new_blocks(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales. Allocate them before the sort, or they could get the memory of its scratch."""
    scales = x.new_empty((len(x), ceil_div(x.shape[1], 128)), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales


def quantize_beside_sort(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, chain: Chain) -> None:
    """It reads x without waiting. The sort lets it start only once all the kernels before the sort have ended."""
    programs = ceil_div(len(x), _TOKENS) * scales.shape[1]
    _quantize_kernel[(programs,)](view(x), codes, scales, len(x), x.shape[1], _TOKENS, **chain.next())
