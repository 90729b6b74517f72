"""The loop over K for 16-bit activations, and INT4, INT8 or FP8 weights with a float scale for each group of columns.

A weight is dequantized in registers to the activations' dtype. An integer becomes a float by way of the low bits of a
power of two, which is then subtracted along with the zero point. That is exact, and faster than a conversion. The
product with the scale is rounded. A row that has only one scale keeps its exact values, and its sum is scaled instead.

The tiles, and the orders of K, are those of the microscaled formats of the same width: see `dequant.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.triton.configs import Operands
from tokenspeed_kernel.ops.gemm.triton.dequant import dequantize_e4m3, reorder
from tokenspeed_kernel.ops.gemm.triton.mainloop import load_activations
from tokenspeed_kernel.ops.triton_support import jit, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import exact_bfloat16


class Rows(NamedTuple):
    """Pointers to the starts of a tile's rows, in the weights' bytes, their scales or their zero points."""

    starts: Any
    stride: Any


def tiled_as(name: str, K: int, dtype: torch.dtype) -> Operands:
    """What the choosers of microscaled tiles take for such weights. No tile has been timed on them."""
    return Operands("nvfp4" if name == "int4" else "mxfp8", K, dtype)


@jit()
def _load_groups(rows: Rows, k: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The entries for the step from `k`: one for each run of columns that no group's edge can cross.

    They are loaded in the step that uses them, mostly from L1. If the loop carried them over from the step before,
    Triton would take the dequantized weights through shared memory.
    """
    RUN: tl.constexpr = min(GROUP & -GROUP, BLOCK_K)
    columns = k + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
    return tl.load(rows.starts[:, None] + (tl.minimum(columns, K - 1) // GROUP).to(tl.int64) * rows.stride)


@jit()
def _load_codes(rows: Rows, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, PACK: tl.constexpr) -> tl.tensor:
    step, columns = k // BLOCK_K, tl.arange(0, BLOCK_K // PACK)[None, :]
    at = rows.starts[:, None] + columns.to(tl.int64) * rows.stride
    at += tl.cast(step, tl.int64) * (BLOCK_K // PACK) * rows.stride
    inside = columns < (K + PACK - 1) // PACK - step * (BLOCK_K // PACK)
    return tl.load(at) if K % BLOCK_K == 0 else tl.load(at, mask=inside, other=0)


@jit()
def _spread(groups: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    RUNS: tl.constexpr = groups.shape[1]
    return groups[:, :, None].broadcast_to(ROWS, RUNS, COLUMNS // RUNS).reshape(ROWS, COLUMNS)


@jit()
def _less_zeros(codes: tl.tensor, zeros: tl.tensor, SIGNED: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Codes less their zero points, as float32. `SIGNED` ones are the bytes of int8."""
    if SIGNED and PTX:  # Triton would take the bytes apart one by one.
        counts = tl.inline_asm_elementwise(
            """{
            .reg .b32 v;
            xor.b32 v, $4, 0x80808080;
            prmt.b32 $0, v, 0x4B000000, 0x7440;
            prmt.b32 $1, v, 0x4B000000, 0x7441;
            prmt.b32 $2, v, 0x4B000000, 0x7442;
            prmt.b32 $3, v, 0x4B000000, 0x7443;
            }""",
            "=r,=r,=r,=r,r",
            [codes],
            dtype=tl.uint32,
            is_pure=True,
            pack=4,
        )
    else:
        counts = codes.to(tl.uint32) ^ (0x4B000080 if SIGNED else 0x4B000000)
    offsets = zeros.to(tl.float32) + (8388736.0 if SIGNED else 8388608.0)
    return counts.to(tl.float32, bitcast=True) - _spread(offsets, codes.shape[1])


@jit()
def _scaled(values: tl.tensor, scales: tl.tensor | None, dtype: tl.constexpr) -> tl.tensor:
    if scales is None:
        return exact_bfloat16(values) if dtype == tl.bfloat16 else values.to(dtype)
    else:
        return (values * _spread(scales.to(tl.float32), values.shape[1])).to(dtype)


@jit()
def _dequantize_int4(
    fours: tl.tensor, scales: tl.tensor, zeros: tl.tensor, PLACE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Code number `PLACE` of the four in each uint16, less its zero point, times its 16-bit scale."""
    BF16: tl.constexpr = scales.dtype == tl.bfloat16
    if PTX:
        PAIR: tl.constexpr = "bf16x2" if BF16 else "f16x2"
        # Two values to a register. The lop3 is `v & mask | power`. The product with 1 and the sum with -0 are exact.
        return tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 v, one, zero;
            mov.b32 one, {0x3F803F80 if BF16 else 0x3C003C00};
            mov.b32 zero, 0x80008000;
            shr.b32 v, $1, {4 * PLACE};
            lop3.b32 v, v, 0x000F000F, {0x43004300 if BF16 else 0x64006400}, 0xEA;
            fma.rn.{PAIR} v, v, one, $2;
            fma.rn.{PAIR} $0, v, $3, zero;
            }}""",
            "=r,r,r,r",
            [fours, ((-128.0 if BF16 else -1024.0) - zeros.to(tl.float32)).to(scales.dtype), scales],
            dtype=scales.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        values = (fours >> 4 * PLACE & 0xF).to(tl.float32) - zeros.to(tl.float32)
        return (values * scales.to(tl.float32)).to(scales.dtype)


@jit()
def _int4_place(
    fours: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor,
    PLACE: tl.constexpr,
    dtype: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    # A scale may round to bfloat16, but could lie below the range of float16.
    if PTX > 0 and (dtype == tl.bfloat16 or (dtype == tl.float16 and (scales is None or scales.dtype == dtype))):
        factors = tl.full((fours.shape[0], 1), 1.0, dtype) if scales is None else scales.to(tl.float32).to(dtype)
        return _dequantize_int4(fours, _spread(factors, fours.shape[1]), _spread(zeros, fours.shape[1]), PLACE, PTX)
    else:
        return _scaled(_less_zeros(fours >> 4 * PLACE & 0xF, zeros, False, PTX), scales, dtype)


@jit()
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor,
    FORMAT: tl.constexpr,
    dtype: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    if FORMAT == "fp8":
        return _scaled(dequantize_e4m3(codes, tl.float32, PTX), scales, dtype)
    elif FORMAT == "int8":
        return _scaled(_less_zeros(codes, zeros, True, PTX), scales, dtype)
    else:
        low, high = codes.to(tl.uint16).reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
        fours = low | high << 8
        even = tl.join(
            _int4_place(fours, scales, zeros, 0, dtype, PTX), _int4_place(fours, scales, zeros, 2, dtype, PTX)
        )
        odd = tl.join(
            _int4_place(fours, scales, zeros, 1, dtype, PTX), _int4_place(fours, scales, zeros, 3, dtype, PTX)
        )
        return tl.join(even, odd).reshape(codes.shape[0], 2 * codes.shape[1])


@jit()
def mainloop_scaled(
    x: tl.tuple,
    w: Rows,
    scales: Rows,
    zeros: Rows | None,
    start: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    T: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """As `mainloop_microscaled`. `w` points to uint8, and INT4's `GROUP` is a multiple of 4 unless it covers K."""
    ORDER: tl.constexpr = T.order
    BLOCK_K: tl.constexpr = T.block_k
    TOKENS: tl.constexpr = T.tokens
    GROUPED: tl.constexpr = GROUP < K
    acc = tl.zeros((w.starts.shape[0], TOKENS), tl.float32)
    for k in range(start, end, BLOCK_K):
        scale = _load_groups(scales, k, K, GROUP, BLOCK_K) if GROUPED else None
        if zeros is None:
            zero = tl.full((w.starts.shape[0], 1), 8 if FORMAT == "int4" else 0, tl.int8)
        else:  # A row's only group is given a size that whole steps divide.
            zero = _load_groups(zeros, k, K, GROUP if GROUPED else K * BLOCK_K, BLOCK_K)
        a = x.tiles.load([x.first_row, k]) if ORDER == "wgmma" else reorder(load_activations(x, k, K, BLOCK_K), ORDER)
        codes = _load_codes(w, k, K, BLOCK_K, 2 if FORMAT == "int4" else 1)
        b = reorder(_dequantize(codes, scale, zero, FORMAT, a.dtype, PTX), ORDER)
        acc = tl.dot(b, a.T, acc, input_precision="ieee")
        if PTX and T.drain:  # Any other use of the accumulator makes Triton wait for the dot.
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
    return (acc if GROUPED else acc * tl.load(scales.starts).to(tl.float32)[:, None]).T
