"""Reordering K, so that 4-bit weights reach the matrix instruction without moving between threads.

A sum does not care about the order of its terms if both operands agree. NVIDIA's instructions deal each row to four
threads. In the orders here, a thread's share of 128 columns is 32 neighbours: one 16-byte load, under one scale. The
two values in each of its registers are codes 16 bits apart, which are widened together.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, tl, view

_ROWS = 16


@jit()
def reorder(tile: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """`ORDER` is "mma" for `mma.sync`, "wgmma" for Hopper's instruction, or "natural"."""
    # thread, 32-bit word, half of the word, code
    parts = tile.reshape(tile.shape[0], tile.shape[1] // 128, 4, 4, 2, 4)
    if ORDER == "mma":  # a thread takes 8 columns in turn
        return parts.permute(0, 1, 3, 2, 5, 4).reshape(tile.shape)
    elif ORDER == "wgmma":  # a thread takes 2
        return parts.permute(0, 1, 3, 5, 2, 4).reshape(tile.shape)
    else:
        return tile


@jit()
def wgmma_source(place: tl.tensor) -> tl.tensor:
    """The column that `reorder` brings to each place, for a kernel that writes its result `prepare`d."""
    return place // 128 * 128 + place // 2 % 4 * 32 + place // 32 % 4 * 8 + place % 2 * 4 + place // 8 % 4


class Prepared(NamedTuple):
    """A tile's activations in the order for wgmma. The rows after its own are whatever follows them, or zeros."""

    tiles: Any  # what `for_wgmma` gave
    first_row: Any


@jit(varying=("M",))
def _prepare_kernel(
    x: View,
    out: View,
    index: tl.tensor | None,
    M: tl.tensor,
    K: tl.tensor,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    m = tl.program_id(0) // tl.cdiv(K, 128) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(0) % tl.cdiv(K, 128) * 128 + tl.arange(0, 128)[None, :]
    values = reorder(tl.load(address(x, 0, m, k), mask=(m < M) & (k < K), other=0.0), "wgmma")
    if index is None:
        tl.store(address(out, 0, m, k), values, mask=m < M)
    else:
        for copy in tl.range(COPIES, loop_unroll_factor=min(COPIES, 8)):
            row = tl.load(index + m * COPIES + copy, mask=m < M, other=-1)
            tl.store(address(out, 0, row, k), values, mask=row >= 0)


def prepare(x: torch.Tensor, chain: Chain, index: torch.Tensor | None = None) -> torch.Tensor:
    """wgmma takes the activations straight from shared memory, so they are reordered ahead, and padded to 128 columns.

    `index` has as many entries for each row of x: the rows of the result that get a copy of it, or -1.
    """
    (M, K), blocks = x.shape, ceil_div(x.shape[1], 128)
    out = x.new_empty((M if index is None else len(index), blocks * 128))
    grid = (ceil_div(M, _ROWS) * blocks,)
    _prepare_kernel[grid](view(x), view(out), index, M, K, len(out) // M, _ROWS, **chain.next())
    return out


def for_wgmma(prepared: torch.Tensor, tokens: int, block_k: int) -> Any:
    """A TMA descriptor. From Triton 3.7 on, a tile that came by cp.async costs a memory fence before each wgmma."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(prepared, list(prepared.shape), [prepared.shape[1], 1], [tokens, block_k])
