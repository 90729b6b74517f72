"""Turning 4-bit weights into the pairs of 16-bit floats that the registers of wgmma's first operand hold."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.triton.dequant import dequantize_e4m3
from tokenspeed_kernel.ops.triton_support.gluon import constexpr_function, gl, jit


@jit()
def as_factors(scales: gl.tensor, dtype: gl.constexpr, WEIGHTS: gl.constexpr) -> gl.tensor:
    """Stored scales as `dequantize` takes them."""
    if WEIGHTS == "int4":
        return scales.to(gl.float32).to(dtype)
    elif WEIGHTS == "nvfp4":
        return (dequantize_e4m3(scales, gl.float32, 90) * 2.0**118).to(dtype)
    else:
        # A byte is bfloat16's exponent field. The maximum mends 0, which is a subnormal, and the fma makes 255 a NaN.
        return gl.inline_asm_elementwise(
            """{
            .reg .b32 v, t;
            prmt.b32 v, $1, 0, 0x4140;
            mul.lo.u32 v, v, 128;
            mov.b32 t, 0x00400040;
            max.u16x2 v, v, t;
            mov.b32 t, 0;
            fma.rn.bf16x2 $0, v, t, v;
            }""",
            "=r,r",
            [scales],
            gl.bfloat16,
            True,
            2,
        )


@jit()
def as_offsets(zeros: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Stored zero points as `dequantize` takes them."""
    return ((-128.0 if dtype == gl.bfloat16 else -1024.0) - zeros.to(gl.float32)).to(dtype)


@jit()
def regained(sums: gl.tensor, WEIGHTS: gl.constexpr) -> gl.tensor:
    """NVFP4's factors hold as much of 2^126 as they have room for, which saves a multiplication for each register."""
    return sums * 2.0**8 if WEIGHTS == "nvfp4" else sums


@constexpr_function
def _program(weights: str, is_bf16: bool, place: int | None) -> str:
    """PTX that makes $0 from the codes in $1, the factors in $3 and the offsets in $4.

    An integer goes into the low bits of a power of two, which its offset takes away again. An E2M1 code's bits go to
    the low end of bfloat16's exponent and the top of its mantissa, where they read as its value over 2^126. A product
    puts the magnitudes there. A high nibble's sign is carried on through a run of ones, and a low one's takes a shift.
    """
    pair = "bf16x2" if is_bf16 else "f16x2"
    if weights == "int4":
        lines = [
            "mul.lo.u32 v, $1, 0x1001" if place is None else f"shr.b32 v, $1, {4 * place}",
            f"lop3.b32 v, v, 0x000F000F, {0x43004300 if is_bf16 else 0x64006400}, 0xEA",  # v & mask | power
            f"add.rn.{pair} v, v, $4",
        ]
    else:
        factor, ones = (0x40040, 0x7E000000) if place is None else (4, 0x7E007E00) if place % 2 else (64, 0)
        lines = [
            "mov.b32 t, $1" if place is None else f"prmt.b32 t, $1, 0, {0x4341 if place // 2 else 0x4240}",
            f"mad.lo.u32 v, t, {factor}, {ones}",
            f"mul.lo.u32 t, t, {0 if place in (1, 3) else 0x1000}",
            "lop3.b32 v, v, t, 0x81C081C0, 0xA8",  # (v | t) & mask
        ]
        if weights == "mxfp4":
            lines += ["mov.b32 t, 0x7E807E80", "mul.rn.bf16x2 v, v, t"]
    return ";\n".join(["{\n.reg .b32 v, t", *lines, f"mul.rn.{pair} $0, v, $3", "}"])


@jit()
def dequantize(
    codes: gl.tensor, factors: gl.tensor, offsets: gl.tensor, WEIGHTS: gl.constexpr, PLACE: gl.constexpr
) -> gl.tensor:
    """Two neighbours have the same uint32 in `codes`, and the same factor and offset.

    They get code number `PLACE` of each of its halves. With a `PLACE` of None it is one byte, and they get its two.
    """
    text: gl.constexpr = _program(WEIGHTS, factors.dtype == gl.bfloat16, PLACE)
    return gl.inline_asm_elementwise(text, "=r,r,r,r,r", [codes, factors, offsets], factors.dtype, True, 2)
