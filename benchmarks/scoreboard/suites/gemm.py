"""The scoreboard's `mm` rows: layers of Llama-3-8B (dense, per channel, 4-bit) and of DeepSeek-V3 (per block)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import attrs
import torch

from scoreboard.peers.gemm import PEERS
from scoreboard.peers.marlin import INT4_GROUP
from scoreboard.row import DEVICE, Operands, Row
from tokenspeed_kernel import mm, prepare_weight
from tokenspeed_kernel.ops.gemm import formats, scaled_formats
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, swizzle
from tokenspeed_kernel.signature import FormatSignature

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
LLAMA, DEEPSEEK = ((6144, 4096), (4096, 14336)), ((7168, 2048), (4096, 7168))
FP8_BATCHES, FEW_BATCHES = (1, 16, 32, 64, 128, 256, 512, 1024, 4096), (1, 16, 64, 256, 4096)
# Some peers round partial sums to bf16, and Hopper's FP8 tensor cores keep only 14 bits of theirs.
TOLERANCE = 0.03


def _normal(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, columns, device=DEVICE, dtype=BF16).to(dtype)


def _scales(rows: int, columns: int) -> torch.Tensor:
    return torch.rand(rows, columns, device=DEVICE)


def dense(M: int, N: int, K: int) -> Operands:
    return {"A": _normal(M, K, BF16), "B": _normal(N, K, BF16)}


def per_channel(M: int, N: int, K: int) -> Operands:
    return {"A": _normal(M, K, FP8), "B": _normal(N, K, FP8).T, "A_scales": _scales(M, 1), "B_scales": _scales(1, N)}


def int8(M: int, N: int, K: int) -> Operands:
    A, B = (torch.randint(-127, 128, (rows, K), device=DEVICE, dtype=torch.int8) for rows in (M, N))
    return {"A": A, "B": B.T, "A_scales": _scales(M, 1) / 64, "B_scales": _scales(1, N) / 64}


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
    """Random codes and scales, in the layout and range of a checkpoint. Each contender repacks them as it likes."""
    form, (low, high) = FORMATS[name], {"mxfp4": (118, 122), "nvfp4": (0x28, 0x48)}[name]
    codes = torch.randint(256, (N, K // 2), device=DEVICE, dtype=torch.uint8)
    scales = torch.randint(low, high, (N, K // form.block), device=DEVICE, dtype=torch.uint8).view(form.scale_dtype)
    operands = {"A": _normal(M, K, BF16), "codes": codes, "scales": scales}
    return operands | {"alpha": torch.ones(1, device=DEVICE)} if name == "nvfp4" else operands


def _four_bit_arguments(name: str, x: Operands, override: str | None) -> Operands:
    B, B_scales = (x["codes"], x["scales"]) if name == "mxfp4" else (x["codes"].T, swizzle(x["scales"]).T)
    options = {"scale_layout": "linear"} if name == "mxfp4" else {"scale_layout": "swizzled", "alpha": x["alpha"]}
    return {"A": x["A"], "B": B, "B_scales": B_scales, **options, "override": override}


def int4(M: int, N: int, K: int) -> Operands:
    """Symmetric, with a bf16 scale for each group."""
    codes = torch.randint(256, (N, K // 2), device=DEVICE, dtype=torch.uint8)
    return {"A": _normal(M, K, BF16), "codes": codes, "scales": (0.01 + 0.01 * _scales(N, K // INT4_GROUP)).to(BF16)}


def _int4_arguments(x: Operands, override: str | None) -> Operands:
    group = {"weights": {"num_bits": 4, "type": "int", "group_size": INT4_GROUP}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    shape = torch.tensor([len(x["codes"]), x["A"].shape[1]])
    layer = {"weight_packed": x["codes"].view(torch.int32), "weight_scale": x["scales"], "weight_shape": shape}
    return {"A": x["A"], "B": prepare_weight(layer, config), "override": override}


_ARGUMENTS: dict[str, Callable[[Operands, str | None], Operands]] = {
    "int8": lambda x, override: {**x, "b_layout": "KN", "override": override},
    "int4": _int4_arguments,
    **{name: partial(_four_bit_arguments, name) for name in ("mxfp4", "nvfp4")},
}


def mm_row(form: str, M: int, N: int, K: int) -> Row:
    forms: dict[str, tuple[FormatSignature, Callable[[int, int, int], Operands]]] = {
        "bf16": (formats.dense(BF16), dense),
        "fp8-channel": (formats.per_channel(FP8), per_channel),
        "fp8-block": (formats.per_block(FP8), per_block),
        "int8": (scaled_formats.W8A8, int8),
        "int4": (scaled_formats.weight_only("int4", BF16, BF16), int4),
        "mxfp4": (formats.microscaled("mxfp4", BF16), partial(four_bit, "mxfp4")),
        "nvfp4": (formats.microscaled("nvfp4", BF16), partial(four_bit, "nvfp4")),
    }
    signature, operands = forms[form]
    row = Row(
        name=f"mm {form} {M}x{N}x{K}",
        op="gemm.mm",
        signature=signature,
        shape={"M": M, "N": N, "K": K} | ({"alpha": 1} if form == "nvfp4" else {}),
        operands=partial(operands, M, N, K),
        ours=mm,
        peers=PEERS[form],
        tolerance=TOLERANCE,
    )
    return attrs.evolve(row, arguments=_ARGUMENTS.get(form, row.arguments))


def rows() -> list[Row]:
    return [
        mm_row(form, M, N, K)
        for form, weights, batches in (
            ("bf16", LLAMA, (1, 16, 128, 4096)),
            ("fp8-channel", LLAMA, FP8_BATCHES),
            ("fp8-block", DEEPSEEK, FP8_BATCHES),
            ("int8", LLAMA, FEW_BATCHES),
            ("int4", LLAMA[1:], FEW_BATCHES),
            ("mxfp4", LLAMA[1:], FEW_BATCHES),
            ("nvfp4", LLAMA[1:], FEW_BATCHES),
        )
        for N, K in weights
        for M in batches
    ]
