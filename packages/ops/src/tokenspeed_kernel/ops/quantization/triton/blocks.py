"""Quantizing blocks that are held in registers. Each function returns the stored elements and the scale bytes.

A tile is float32 [rows, groups, elements]. The FP4 formats take a tuple of tiles, each with 8 elements of every block.
One thread then holds a whole block, works out its scale once and exchanges nothing.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.quantization.triton.codes import as_bits, as_float, e2m1_word, e4m3
from tokenspeed_kernel.ops.quantization.triton.rounding import clamped_quotient
from tokenspeed_kernel.ops.triton_support import jit, tl


@jit()
def _largest(pieces: list[tl.tensor]) -> tuple[tl.tensor, tl.tensor]:
    """The bits of each block's largest magnitude, and whether it is finite. As integers, inf and NaN come last."""
    size = tl.abs(pieces[0])
    for index in tl.static_range(1, len(pieces)):
        size = tl.maximum(size, tl.abs(pieces[index]), propagate_nan=tl.PropagateNan.ALL)
    largest = tl.max(as_bits(size), 2)
    return largest, largest < 0x7F800000


@jit()
def _ue8m0(largest: tl.tensor, CARRY: tl.constexpr, TOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale byte that puts `largest` in the octave of 2^TOP, or below if CARRY carries, and its reciprocal."""
    exponent = tl.maximum((largest + CARRY) >> 23, TOP) - TOP
    return exponent, as_float((254 - exponent) << 23)[:, :, None]


@jit()
def _joined(words: list[tl.tensor]) -> tl.tensor:
    """Two or four words of [rows, groups], in order along a new last axis."""
    if len(words) == 2:
        joined = tl.join(words[0], words[1])
    else:
        joined = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
    return tl.reshape(joined, (joined.shape[0], joined.shape[1], len(words)))


@jit()
def mxfp8(x: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest((x,))
    scales, factor = _ue8m0(largest, 0x1FFFFF, 8)  # a significand above 1.75 carries: 448 is 1.75 * 2^8
    scaled = tl.where(finite[:, :, None], x * factor, 0.0)
    if NATIVE:
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = (e4m3(tl.abs(scaled))[0] | (as_bits(scaled) >> 24 & 128)).to(tl.uint8)
    return codes, tl.where(finite, scales, 255)


@jit()
def mxfp4(pieces: list[tl.tensor]) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest(pieces)
    scales, factor = _ue8m0(largest, 0x200000, 2)  # a significand of 1.75 or more carries
    words = [tl.where(finite, e2m1_word(tl.abs(piece), factor, piece), 0) for piece in pieces]
    return _joined(words), tl.where(finite, scales, 255)


@jit()
def nvfp4(pieces: list[tl.tensor], global_scale: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest(pieces)
    valid = tl.where(finite, global_scale, -1.0) >= 0
    wanted = clamped_quotient(as_float(largest), 6.0 * tl.abs(global_scale), 448.0, FAST)
    scales, rounded = e4m3(tl.where(largest > 0, wanted, 0.0))
    step = rounded * global_scale
    usable = valid & (step > 0)
    step = tl.where(usable, step, 1.0)[:, :, None]
    low = e2m1_word(clamped_quotient(tl.abs(pieces[0]), step, 6.0, FAST), 1.0, pieces[0])
    high = e2m1_word(clamped_quotient(tl.abs(pieces[1]), step, 6.0, FAST), 1.0, pieces[1])
    return _joined((tl.where(usable, low, 0), tl.where(usable, high, 0))), tl.where(valid, scales, 127)
