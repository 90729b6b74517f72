"""Dequantizing 4-bit and 8-bit weights to bfloat16, in registers and exactly.

A code's exponent and mantissa bits go to the low end of a 16-bit float's exponent and the top of its mantissa. That
reads as the right value times a fixed power of two, subnormals included, which one multiplication then removes. It
needs no table and no narrow type, so every GPU can do it.

K is then reordered, so that 4-bit weights reach the matrix instruction without moving between threads. A sum does not
care about the order of its terms if both operands agree. NVIDIA's instructions deal each row to four threads. In the
orders here, a thread's share of 128 columns is 32 neighbours: one 16-byte load, under one scale. The two values in each
of its registers are codes 16 bits apart, which are dequantized together.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, tl, view
from tokenspeed_kernel.ops.triton_support.e4m3 import decode, exact_bfloat16


class PackedRows(NamedTuple):
    """Pointers to the rows of a tile. Scale g of a row lies at `g // 4 * quad_stride + g % 4 * scale_stride`."""

    codes: Any
    code_stride: Any
    scales: Any
    scale_stride: Any
    quad_stride: Any


@jit()
def scale_rows(
    scales: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, rows: tl.tensor, SWIZZLED: tl.constexpr
) -> tl.tuple:
    """The last three fields of `PackedRows`."""
    rows = rows.to(tl.int64)
    if SWIZZLED:  # 512 bytes hold 4 scales of 128 rows, with rows that are 32 apart side by side
        return scales + rows // 128 * 128 * row_stride + rows % 32 * 16 + rows % 128 // 32 * 4, 1, 512
    else:
        return scales + rows * row_stride, stride, 4 * tl.cast(stride, tl.int64)


@jit()
def _from_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit()
def dequantize_e4m3(codes: tl.tensor, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Bytes of float8_e4m3fn as a wider type. `PTX` is the NVIDIA architecture, such as 90, or else 0."""
    if PTX >= 89:
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        # Straight to bfloat16 would compile to the slow F2F instruction, once for each value.
        return halves if dtype == tl.float16 else halves.to(tl.float32).to(dtype)
    else:
        return decode(codes, dtype)


@jit()
def dequantize_ue8m0(codes: tl.tensor) -> tl.tensor:
    """A byte is bfloat16's exponent field, except that 0 is a subnormal and 255 is NaN: both set one more bit."""
    bits = codes.to(tl.int32)
    return (bits << 7 | tl.where(((bits + 1) & 0xFE) == 0, 0x40, 0)).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit()
def _dequantize_e2m1(fours: tl.tensor, scales: tl.tensor, PLACE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Code number `PLACE` of the four in each uint16, times its scale."""
    if PTX:
        # Two values to a register, straight to bfloat16. The product copies a code to bits 6 and 12, and the mask keeps
        # the magnitude of one copy and the sign of the other. `fix` is 2^126, which would overflow most scales.
        return tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 v, fix, zero;
            mov.b32 fix, 0x7E807E80;
            mov.b32 zero, 0x80008000;
            shr.b32 v, $1, {PLACE // 2 * 8};
            and.b32 v, v, {0x000F000F << PLACE % 2 * 4};
            mul.lo.u32 v, v, {0x1040 >> PLACE % 2 * 4};
            and.b32 v, v, 0x81C081C0;
            fma.rn.bf16x2 v, v, fix, zero;
            fma.rn.bf16x2 $0, v, $2, zero;
            }}""",
            "=r,r,r",
            [fours, scales],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        code = fours.to(tl.int32) >> 4 * PLACE & 0xF
        return exact_bfloat16(_from_float16((code & 7) << 9 | (code & 8) << 12) * 2.0**14 * scales.to(tl.float32))


@jit()
def load_scales(
    rows: PackedRows, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """The scale bytes of the `BLOCK_K` values from `k`, which is a multiple of that. Those past `K` are 0."""
    BLOCK: tl.constexpr = 16 if FORMAT == "nvfp4" else 32
    tl.static_assert(BLOCK_K % (4 * BLOCK) == 0, "a step must hold whole quads of scales")
    step, groups = k // BLOCK_K, tl.arange(0, BLOCK_K // BLOCK)[None, :]
    quads, places = (groups // 4).to(tl.int64), (groups % 4).to(tl.int64)
    at = rows.scales[:, None] + quads * rows.quad_stride + places * rows.scale_stride
    at += tl.cast(step, tl.int64) * (BLOCK_K // BLOCK // 4) * rows.quad_stride
    return tl.load(at, mask=groups < K // BLOCK - step * (BLOCK_K // BLOCK), other=0)


@jit()
def load_microscaled(
    rows: PackedRows,
    scale_bytes: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The values that go with `load_scales`, as bfloat16 [rows, BLOCK_K]. Those from `K` on are zero."""
    PACK: tl.constexpr = 1 if FORMAT == "mxfp8" else 2
    step, columns = k // BLOCK_K, tl.arange(0, BLOCK_K // PACK)[None, :]
    at = rows.codes[:, None] + columns.to(tl.int64) * rows.code_stride
    at += tl.cast(step, tl.int64) * (BLOCK_K // PACK) * rows.code_stride
    inside = columns < K // PACK - step * (BLOCK_K // PACK)
    codes = tl.load(at) if K % BLOCK_K == 0 else tl.load(at, mask=inside, other=0)

    scales = dequantize_e4m3(scale_bytes, tl.bfloat16, PTX) if FORMAT == "nvfp4" else dequantize_ue8m0(scale_bytes)
    ROWS: tl.constexpr = codes.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    PER_SCALE: tl.constexpr = BLOCK_K // GROUPS // (1 if FORMAT == "mxfp8" else 4)
    scales = scales[:, :, None].broadcast_to(ROWS, GROUPS, PER_SCALE).reshape(ROWS, GROUPS * PER_SCALE)
    if FORMAT == "mxfp8":
        return dequantize_e4m3(codes, tl.bfloat16, PTX) * scales
    else:
        low, high = codes.to(tl.uint16).reshape(ROWS, BLOCK_K // 4, 2).split()
        fours = low | high << 8
        even = tl.join(_dequantize_e2m1(fours, scales, 0, PTX), _dequantize_e2m1(fours, scales, 2, PTX))
        odd = tl.join(_dequantize_e2m1(fours, scales, 1, PTX), _dequantize_e2m1(fours, scales, 3, PTX))
        return tl.join(even, odd).reshape(ROWS, BLOCK_K)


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
