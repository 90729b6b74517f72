"""What the projection kernels share: which rows a program takes, and what follows its sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.triton.dequant import wgmma_source
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.triton_support import View, address, jit, tl

_SCALE_NAMES = {"fp8": "scale_inv", "mxfp4": "scale", "nvfp4": "scale"}


class Form(NamedTuple):
    """What a compiled projection is specific to."""

    gated: bool  # gate and up with their activation, or else down
    interleaved: bool
    N: int  # the columns of the result
    K: int
    experts: int
    top_k: int
    prepared: bool = False  # the result is written as `order.prepare` would leave it


class Projection(NamedTuple):
    """One projection of this rank's experts, which are the first axis of each tensor."""

    form: Form
    weight: torch.Tensor
    scales: torch.Tensor | None
    factors: torch.Tensor | None  # NVFP4's second scale: for gate and for up, or for down
    bias: torch.Tensor | None

    @classmethod
    def of(cls, w: Any, layer: Layer, gated: bool) -> Projection:
        name, N, K = ("w13_weight", layer.inner, layer.hidden) if gated else ("w2_weight", layer.hidden, layer.inner)
        kind, experts = layer.weight_dtype, layer.local_experts
        return cls(
            Form(gated, gated and layer.interleaved, N, K, experts, layer.routing.top_k),
            weight=getattr(w, name),
            scales=None if kind == "unquant" else getattr(w, f"{name}_{_SCALE_NAMES[kind]}"),
            factors=getattr(w, f"{name}_scale_2").reshape(experts, -1) if kind == "nvfp4" else None,
            bias=getattr(w, f"{name}_bias", None),
        )


@jit()
def source_rows(rows: tl.tensor, used: tl.tensor, tokens: tl.tensor | None, F: tl.constexpr) -> tl.tensor:
    """The rows of the input that routed rows read: their tokens' for gate and up, their own for down."""
    if not F.gated:
        return rows
    elif tokens is None:
        return rows // F.top_k
    else:
        return tl.load(tokens + rows, mask=used, other=0)


@jit()
def weight_rows(first_column: tl.tensor, places: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The stored row at each place of a tile, and 1 where that is an up row.

    Gate and up rows alternate in eights, which puts both halves of an activation in one thread's registers. Columns
    past the end repeat the last one, so that no load needs a mask for them.
    """
    if F.gated:
        column, half = first_column + places // 16 * 8 + places % 8, places // 8 % 2
        column = tl.minimum(wgmma_source(column) if F.prepared else column, F.N - 1)
        return 2 * column + half if F.interleaved else column + half * F.N, half
    else:
        return tl.minimum(first_column + places, F.N - 1), places * 0


@jit()
def fp8_block(row: tl.tensor, half: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The row of scales for a stored row of FP8 weights. Concatenated up rows start a new block."""
    return row // 128 if F.interleaved else (row - half * F.N) // 128 + half * ((F.N + 127) // 128)


@jit()
def finish(
    sums: tl.tensor, bias: View | None, expert: tl.tensor, rows: tl.tensor, activation: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Add the bias to [tokens, weight rows], and turn each pair of gate and up into one column."""
    if bias is not None:
        sums += tl.load(address(bias, 0, expert, rows)).to(tl.float32)[None, :]
    if F.gated:
        alpha, limit, beta = activation
        TOKENS: tl.constexpr = sums.shape[0]
        COLUMNS: tl.constexpr = sums.shape[1] // 2
        gate, up = sums.reshape(TOKENS, COLUMNS // 8, 2, 8).permute(0, 1, 3, 2).reshape(TOKENS, COLUMNS, 2).split()
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        return gate / (1 + tl.exp(-alpha * gate)) * (up + beta)
    else:
        return sums


@jit()
def store(
    out: tl.tensor, values: tl.tensor, rows: tl.tensor, used: tl.tensor, first_column: tl.tensor, N: tl.constexpr
) -> None:
    columns = first_column + tl.arange(0, values.shape[1])[None, :]
    tl.store(out + rows[:, None].to(tl.int64) * N + columns, values, mask=used[:, None] & (columns < N))
