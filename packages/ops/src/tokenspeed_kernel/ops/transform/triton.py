"""The fast Walsh-Hadamard transform: one round of sums and differences for each bit of the length."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization.triton.epilogue import row_kernel
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import (
    Chain,
    View,
    address,
    jit,
    launching,
    pdl_start,
    tl,
    view,
)
from tokenspeed_kernel.platform import platform_for_device

_TILE = 1024
_LONGEST = 4096
_SIZES = frozenset(1 << bits for bits in range(25))  # up to two passes


@jit(varying=("lines",))
def _hadamard_kernel(
    x: View,
    out: View,
    scale: tl.tensor,
    lines: tl.tensor,
    PER_ROW: tl.constexpr,
    LINES: tl.constexpr,
    BITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Transform the last axis of [rows, PER_ROW, 2^BITS]."""
    if PDL:
        pdl_start()
    SIZE: tl.constexpr = 1 << BITS
    line, k = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, SIZE)[None, :]
    values = tl.load(address(x, line // PER_ROW, line % PER_ROW, k), mask=line < lines, other=0.0).to(tl.float32)
    for bit in tl.static_range(BITS):
        a, b = values.reshape(LINES * SIZE >> (bit + 1), 2, 1 << bit).permute(0, 2, 1).split()
        values = tl.join(a + b, a - b).permute(0, 2, 1).reshape(LINES, SIZE)
    tl.store(address(out, line // PER_ROW, line % PER_ROW, k), values * scale, mask=line < lines)


def _transform(x: torch.Tensor, out: torch.Tensor, scale: float, chain: Chain) -> None:
    rows, per_row, size = x.shape
    lines = max(_TILE // size, 1)
    _hadamard_kernel[(ceil_div(rows * per_row, lines),)](
        *(view(x), view(out), float(scale), rows * per_row, per_row, lines, size.bit_length() - 1),
        num_warps=4,
        **chain.next(),
    )


@row_kernel("transform.hadamard_transform", traits={"last_dim": _SIZES})
def hadamard_transform(x: torch.Tensor, *, scale: float, out: torch.Tensor, enable_pdl: bool = False) -> torch.Tensor:
    chain = Chain(platform_for_device(x.device), enable_pdl)
    with launching(x):
        if x.shape[1] <= _LONGEST:
            _transform(x[:, None], out[:, None], scale, chain)
        else:  # a long row is a matrix, transformed along one axis and then the other
            matrix = x.unflatten(1, (-1, _LONGEST))
            half_done = matrix.new_empty(matrix.shape, dtype=torch.float32)
            _transform(matrix, half_done, 1.0, chain)
            _transform(half_done.mT, out.unflatten(1, (-1, _LONGEST)).mT, scale, chain)
    return out
