"""The scoreboard's norm and activation rows: those of a Llama-3-8B layer, in a decode step and in a prefill.

FlashInfer uses programmatic dependent launch by default where the GPU has it, as our norm does. Our
activation asks for it.
"""

from __future__ import annotations

from functools import partial

import torch

from scoreboard_row import DEVICE, SELECTED_TARGET, Call, Operands, Row
from tokenspeed_kernel import rmsnorm, silu_and_mul
from tokenspeed_kernel.ops.activation import formats as activation
from tokenspeed_kernel.ops.layernorm import formats as layernorm
from tokenspeed_kernel.platform import load_library

BF16 = torch.bfloat16
HIDDEN, INNER, EPS = 4096, 14336, 1e-6
BATCHES = (16, 8192)
TARGET = 1.0
# Both sides round once from float32, so only a rare value differs, and by one step of at most 2^-7.
AGREEMENT = 0.004


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=BF16)


def norm(tokens: int, width: int) -> Operands:
    return {"x": _normal(tokens, width), "residual": _normal(tokens, width), "weight": _normal(width), "eps": EPS}


def gate(tokens: int, width: int) -> Operands:
    return {"x": _normal(tokens, 2 * width)}


def _in_place(x: Operands, override: str | None) -> Operands:
    return {**x, "out": x["x"], "residual_out": x["residual"], "override": override}


def fused_add_rmsnorm(x: Operands) -> Call:
    return partial(load_library("flashinfer").fused_add_rmsnorm, x["x"], x["residual"], x["weight"], x["eps"])


def flashinfer_silu_and_mul(x: Operands) -> Call:
    return partial(load_library("flashinfer").silu_and_mul, x["x"])


_row = partial(Row, selected_target=SELECTED_TARGET, own_target=TARGET, agreement=AGREEMENT, needs=("flashinfer",))


def norm_row(tokens: int, width: int) -> Row:
    return _row(
        name=f"add-rmsnorm {tokens}x{width}",
        op="layernorm.rmsnorm",
        signature=layernorm.signature(BF16),
        shape={"M": tokens, "K": width, "residual": True},
        operands=partial(norm, tokens, width),
        ours=rmsnorm,
        arguments=_in_place,
        written=("x", "residual"),
        peers={"FlashInfer": fused_add_rmsnorm},
    )


def gate_row(tokens: int, width: int) -> Row:
    return _row(
        name=f"silu-mul {tokens}x{width}",
        op="activation.silu_and_mul",
        signature=activation.signature(BF16),
        shape={"M": tokens, "K": width},
        operands=partial(gate, tokens, width),
        ours=partial(silu_and_mul, enable_pdl=True),
        peers={"FlashInfer": flashinfer_silu_and_mul},
    )


def rows() -> list[Row]:
    return [row for tokens in BATCHES for row in (norm_row(tokens, HIDDEN), gate_row(tokens, INNER))]
