"""Rounding to E2M1 and E4M3 without a conversion instruction, which most GPUs lack.

A float32 of 2^22 counts in halves. So adding a small number to it rounds that number to nearest even, and leaves the
count in the low bits.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import jit, tl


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
