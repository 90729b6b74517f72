"""Turning a byte of 4-bit weights into the two neighbours that a register of wgmma's first operand holds."""

from __future__ import annotations

from tokenspeed_kernel.ops.gemm.triton.dequant import dequantize_e4m3, dequantize_ue8m0
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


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
        ) if scales.shape[1] > 0 else dequantize_ue8m0(scales)


@jit()
def as_offsets(zeros: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Stored zero points as `dequantize` takes them."""
    return ((-128.0 if dtype == gl.bfloat16 else -1024.0) - zeros.to(gl.float32)).to(dtype)


@jit()
def regained(sums: gl.tensor, WEIGHTS: gl.constexpr) -> gl.tensor:
    """NVFP4's factors hold as much of 2^126 as they have room for, which saves a multiplication for each register."""
    return sums * 2.0**8 if WEIGHTS == "nvfp4" else sums


@jit()
def dequantize(pairs: gl.tensor, factors: gl.tensor, offsets: gl.tensor, WEIGHTS: gl.constexpr) -> gl.tensor:
    """Neighbours have the same byte in `pairs`, which is uint32, and the same factor and offset.

    An integer goes into the low bits of a power of two, which its offset takes away again. An E2M1 code's bits go to the
    low end of bfloat16's exponent and the top of its mantissa, where they read as its value over 2^126. One product
    puts both magnitudes there. The low sign comes from a shift, and the high one is carried up through a run of ones.
    """
    PAIR: gl.constexpr = "bf16x2" if factors.dtype == gl.bfloat16 else "f16x2"
    if WEIGHTS == "int4":
        UNSCALED: gl.constexpr = f"""
            mul.lo.u32 v, $1, 0x1001;
            lop3.b32 v, v, 0x000F000F, {0x43004300 if PAIR == "bf16x2" else 0x64006400}, 0xEA;
            add.rn.{PAIR} v, v, $4;"""
    else:
        UNSCALED: gl.constexpr = f"""
            mad.lo.u32 v, $1, 0x40040, 0x7E000000;
            mul.lo.u32 t, $1, 0x1000;
            lop3.b32 v, v, t, 0x81C081C0, 0xA8;
            mov.b32 t, 0x7E807E80;
            {"mul.rn.bf16x2 v, v, t;" if WEIGHTS == "mxfp4" else ""}"""
    return gl.inline_asm_elementwise(
        f"""{{
            .reg .b32 v, t;{UNSCALED}
            mul.rn.{PAIR} $0, v, $3;
        }}""",
        "=r,r,r,r,r",
        [pairs, factors, offsets],
        factors.dtype,
        True,
        2,
    )
