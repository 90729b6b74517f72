"""Reordering K, so that 4-bit weights reach the matrix instruction without moving between threads.

A sum does not care about the order of its terms if both operands agree. NVIDIA's instructions deal each row to four
threads. In the orders here, a thread's share of 128 columns is 32 neighbours: one 16-byte load, under one scale. The
two values in each of its registers are codes 16 bits apart, which are widened together.
"""

from __future__ import annotations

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


@jit(varying=("M",))
def _prepare_kernel(x: View, out: View, M: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, PDL: tl.constexpr) -> None:
    if PDL:
        pdl_start()
    m = tl.program_id(0) // tl.cdiv(K, 128) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(0) % tl.cdiv(K, 128) * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(address(x, 0, m, k), mask=(m < M) & (k < K), other=0.0)
    tl.store(address(out, 0, m, k), reorder(values, "wgmma"), mask=m < M)


def prepare(x: torch.Tensor, order: str, chain: Chain) -> torch.Tensor:
    """The activations as a product in this order reads them.

    wgmma takes them straight from shared memory, so they are reordered ahead, and padded with zeros to 128 columns.
    """
    if order != "wgmma":
        return x
    (M, K), blocks = x.shape, ceil_div(x.shape[1], 128)
    out = x.new_empty((M, blocks * 128))
    _prepare_kernel[(ceil_div(M, _ROWS) * blocks,)](view(x), view(out), M, K, _ROWS, **chain.next())
    return out
