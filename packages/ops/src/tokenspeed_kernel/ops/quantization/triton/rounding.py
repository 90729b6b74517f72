"""The arithmetic that the quantizers share. Divisions round correctly, so results match torch's bit for bit.

E2M1 and E4M3 are rounded without a conversion instruction, which most GPUs lack. A float32 of 2^22 counts in halves.
So adding a small number to it rounds that number to nearest even, and leaves the count in the low bits.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import INTERPRETED, jit, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import for_rounding

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit()
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@jit()
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@jit()
def e2m1_word(size: tl.tensor, factor: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """Packs the codes of `size * factor`, with the signs of `signed`, from [rows, groups, 8] into [rows, groups].

    `factor` must be a power of two, and the product below 7.
    """
    # The code grows with the magnitude along three lines, each half as steep as the one before.
    below_2, below_4 = size * factor + 4194304.0, size * (factor * 0.5) + 4194305.0
    rounded = tl.minimum(tl.minimum(as_bits(below_2), as_bits(below_4)), as_bits(size * (factor * 0.25) + 4194306.0))
    shifts = (4 * tl.arange(0, 8)).to(tl.uint32)
    word = tl.sum((rounded << shifts) + ((as_bits(signed) & 0x80000000) >> (28 - shifts)), 2)
    return word - 0x72800000  # the bits of 2^22, which the first three shifts leave in the word


@jit()
def e4m3(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The code of a magnitude of at most 448, and the number that it stands for."""
    octave = tl.maximum(as_bits(size) & 0x7F800000, 121 << 23)  # below 2^-6 the steps stop shrinking
    counter = as_float(octave + (20 << 23))  # counts in eighths of the octave
    rounded = size + counter
    return (as_bits(rounded) & 31) + (octave >> 20) - (121 << 3), rounded - counter


@jit()
def finite_magnitude(x: tl.tensor) -> tl.tensor:
    """|x|, or 0 for inf and NaN: one bad value must not spoil the scale of its neighbours."""
    magnitude = tl.abs(x)
    return tl.where(magnitude < float("inf"), magnitude, 0.0)


@jit()
def scale_for(amax: tl.tensor, FP8_MAX: tl.constexpr, UE8M0: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The float32 scale, and what to store for it."""
    scale = tl.math.div_rn(tl.maximum(amax, 1e-10), FP8_MAX)
    stored = scale
    if UE8M0:  # any mantissa bit carries into the exponent, which rounds up to a power of two
        stored = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scale = (stored << 23).to(tl.float32, bitcast=True)
    return scale, stored


@jit()
def divide(x: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Exact division leaves its fast path for a zero, so the lanes that are masked off divide something else."""
    return tl.math.div_rn(tl.where(inside, x, 1.0), scale)


@jit()
def saturate(x: tl.tensor, FP8_MAX: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)


@jit()
def storable(x: tl.tensor, target: tl.tensor, FP8_MAX: tl.constexpr) -> tl.tensor:
    """Float32 values, saturated, for a store through `target`. If that takes e4m3fn as bytes, they are rounded here."""
    values = saturate(x, FP8_MAX)
    if target.dtype.element_ty == tl.uint8:
        codes = e4m3(tl.abs(values))[0] | (as_bits(values) >> 24 & 0x80)
        values = tl.where(values == values, codes, 0x7F).to(tl.uint8)
    else:
        values = for_rounding(values)
    return values


@jit()
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once. The interpreter's `fma` rounds twice, so there the sum is rounded to odd in float64."""
    if _INTERPRETED:
        product = a.to(tl.float64) * b
        total = product + c
        lost, bits = c - total + product, total.to(tl.int64, bitcast=True)
        bits = tl.where(lost == 0, bits, tl.where(lost * total < 0, bits - 1, bits) | 1)
        result = bits.to(tl.float64, bitcast=True).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@jit()
def clamped_quotient(size: tl.tensor, scale: tl.tensor, LIMIT: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """min(size / scale, LIMIT), for rounding to 4 significant bits or fewer: it is exact wherever that can tell.

    FAST needs a scale between 2^-90 and 2^90. Its reciprocal and one correction (Markstein's) then take the place of
    a division, in three instructions for each element.
    """
    if FAST:
        size, reciprocal = tl.minimum(size, scale * LIMIT), tl.math.div_rn(1.0, scale)
        estimate = size * reciprocal
        quotient = _fma(_fma(estimate, scale * -1.0, size), reciprocal, estimate)
    else:
        quotient = tl.minimum(tl.math.div_rn(size, scale), LIMIT)
    return quotient
