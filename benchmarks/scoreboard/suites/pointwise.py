"""The scoreboard's norm and activation rows: those of a Llama-3-8B layer, in a decode step and in a prefill.

FlashInfer uses programmatic dependent launch by default where the GPU has it, as our norm does. Our
activation asks for it.
"""

from __future__ import annotations

from functools import partial

import torch

from scoreboard.peers.loader import ops, package
from scoreboard.row import DEVICE, Call, Operands, Row, unplanned
from tokenspeed_kernel import rmsnorm, silu_and_mul
from tokenspeed_kernel.ops.activation import formats as activation
from tokenspeed_kernel.ops.layernorm import formats as layernorm

BF16 = torch.bfloat16
HIDDEN, INNER, EPS = 4096, 14336, 1e-6
BATCHES = (16, 8192)
TOLERANCE = 0.01  # Ours and FlashInfer round to bf16 once, and vLLM after each step.


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=BF16)


def norm(tokens: int, width: int) -> Operands:
    return {"x": _normal(tokens, width), "residual": _normal(tokens, width), "weight": _normal(width), "eps": EPS}


def gate(tokens: int, width: int) -> Operands:
    return {"x": _normal(tokens, 2 * width)}


def _in_place(x: Operands, override: str | None) -> Operands:
    return {**x, "out": x["x"], "residual_out": x["residual"], "override": override}


def flashinfer_add_rmsnorm(x: Operands) -> Call:
    return partial(package("flashinfer").fused_add_rmsnorm, x["x"], x["residual"], x["weight"], x["eps"])


def flashinfer_silu_and_mul(x: Operands) -> Call:
    return partial(package("flashinfer").silu_and_mul, x["x"])


def vllm_add_rmsnorm(x: Operands) -> Call:
    return partial(ops("_C").fused_add_rms_norm, x["x"], x["residual"], x["weight"], x["eps"])


def vllm_silu_and_mul(x: Operands) -> torch.Tensor:
    out: torch.Tensor = x["x"].new_empty((len(x["x"]), x["x"].shape[1] // 2))
    ops("_C").silu_and_mul(out, x["x"])
    return out


_row = partial(Row, tolerance=TOLERANCE)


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
        peers={"FlashInfer": flashinfer_add_rmsnorm, "vLLM": vllm_add_rmsnorm},
    )


def gate_row(tokens: int, width: int) -> Row:
    return _row(
        name=f"silu-mul {tokens}x{width}",
        op="activation.silu_and_mul",
        signature=activation.signature(BF16),
        shape={"M": tokens, "K": width},
        operands=partial(gate, tokens, width),
        ours=partial(silu_and_mul, enable_pdl=True),
        peers={"FlashInfer": flashinfer_silu_and_mul, "vLLM": unplanned(vllm_silu_and_mul)},
    )


def rows() -> list[Row]:
    return [row(tokens, width) for row, width in ((norm_row, HIDDEN), (gate_row, INNER)) for tokens in BATCHES]
