"""The scoreboard's `mm` rows: layers of Llama-3-8B (dense, per channel, 4-bit) and of DeepSeek-V3 (per block)."""

from __future__ import annotations

from functools import partial

import torch

from scoreboard_row import DEVICE, SELECTED_TARGET, Operands, Row, unplanned
from tokenspeed_kernel import mm
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, dequantize, swizzle
from tokenspeed_kernel.platform import load_library

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
BATCHES = (1, 16, 128, 4096)
LLAMA, DEEPSEEK = ((6144, 4096), (4096, 14336)), ((4096, 7168), (7168, 2048))
DECODE_ROWS = 16  # Above this M, bf16 is left to cuBLAS.


def _normal(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, columns, device=DEVICE, dtype=BF16).to(dtype)


def _scales(rows: int, columns: int) -> torch.Tensor:
    return torch.rand(rows, columns, device=DEVICE)


def dense(M: int, N: int, K: int) -> Operands:
    return {"A": _normal(M, K, BF16), "B": _normal(N, K, BF16)}


def per_channel(M: int, N: int, K: int) -> Operands:
    return {"A": _normal(M, K, FP8), "B": _normal(N, K, FP8).T, "A_scales": _scales(M, 1), "B_scales": _scales(1, N)}


def per_block(M: int, N: int, K: int) -> Operands:
    """A's scales lie as DeepGEMM wants them, which is also how `mm` lays them out when it quantizes A."""
    return {
        "A": _normal(M, K, FP8),
        "B": _normal(N, K, FP8),
        "A_scales": to_column_major(_scales(M, K // 128)),
        "B_scales": _scales(N // 128, K // 128),
        "block_size": [128, 128],
    }


def four_bit(name: str, M: int, N: int, K: int) -> Operands:
    """Random codes and scales near 1. `B` is the same weights in bf16, which holds them exactly."""
    form, (low, high) = FORMATS[name], {"mxfp4": (125, 129), "nvfp4": (0x28, 0x48)}[name]
    codes = torch.randint(256, (N, K // 2), device=DEVICE, dtype=torch.uint8)
    scales = torch.randint(low, high, (N, K // form.block), device=DEVICE, dtype=torch.uint8).view(form.scale_dtype)
    packed = {"B": codes, "B_scales": scales} if name == "mxfp4" else {"B": codes.T, "B_scales": swizzle(scales).T}
    return {"A": _normal(M, K, BF16), "B": dequantize(codes, scales).to(BF16), "packed": packed}


def _packed(operands: Operands, override: str | None) -> Operands:
    return {"A": operands["A"], **operands["packed"], "override": override}


def cublas(x: Operands) -> torch.Tensor:
    return torch.nn.functional.linear(x["A"], x["B"])


def scaled_mm(x: Operands) -> torch.Tensor:
    return torch._scaled_mm(x["A"], x["B"], x["A_scales"], x["B_scales"], out_dtype=BF16)


def deep_gemm(x: Operands, compiled_dims: str) -> torch.Tensor:
    out: torch.Tensor = x["A"].new_empty((len(x["A"]), len(x["B"])), dtype=BF16)
    a, b = (x["A"], x["A_scales"]), (x["B"], x["B_scales"])
    load_library("deep_gemm").fp8_gemm_nt(a, b, out, compiled_dims=compiled_dims)
    return out


def _four_bit_rows() -> list[Row]:
    """bf16 activations on 4-bit weights, against the same product with the weights in bf16."""
    N, K = 4096, 14336
    return [
        Row(
            name=f"mm bf16-{name} {M}x{N}x{K}",
            op="gemm.mm",
            signature=formats.microscaled(name, BF16),
            shape={"M": M, "N": N, "K": K},
            operands=partial(four_bit, name, M, N, K),
            ours=mm,
            arguments=_packed,
            peers={"cuBLAS bf16": unplanned(cublas)},
            selected_target=None,
            agreement=0.01,
            in_mean=False,
        )
        for name in ("mxfp4", "nvfp4")
        for M in (1, 16, 4096)
    ]


def mm_row(form: str, M: int, N: int, K: int, target: float | None = None) -> Row:
    # DeepGEMM's own builds fix N and K at compile time and SGLang's do not. The faster of the two counts.
    block_peers = {
        "DeepGEMM": unplanned(partial(deep_gemm, compiled_dims="nk")),
        "DeepGEMM-dyn": unplanned(partial(deep_gemm, compiled_dims="")),
    }
    signature, operands, peers = {
        "bf16": (formats.dense(BF16), dense, {"cuBLAS": unplanned(cublas)}),
        "fp8-channel": (formats.per_channel(FP8), per_channel, {"torch": unplanned(scaled_mm)}),
        "fp8-block": (formats.per_block(FP8), per_block, block_peers),
    }[form]
    return Row(
        name=f"mm {form} {M}x{N}x{K}",
        op="gemm.mm",
        signature=signature,
        shape={"M": M, "N": N, "K": K},
        operands=partial(operands, M, N, K),
        ours=mm,
        peers=peers,
        selected_target=SELECTED_TARGET,
        own_target=target,
        counts_as=1.0 if form == "bf16" and M > DECODE_ROWS else None,
        needs=("deep_gemm",) if peers is block_peers else (),
    )


def rows() -> list[Row]:
    return [
        mm_row(form, M, N, K, target)
        for form, weights, targets in (
            ("bf16", LLAMA, (1.0, 1.0, None, None)),
            ("fp8-channel", LLAMA, (1.8, 1.8, 1.2, 0.95)),
            ("fp8-block", DEEPSEEK, (1.15, 1.15, 1.0, 0.9)),
        )
        for N, K in weights
        for M, target in zip(BATCHES, targets, strict=True)
    ] + _four_bit_rows()
