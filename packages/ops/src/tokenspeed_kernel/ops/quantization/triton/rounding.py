"""The arithmetic that the quantizers share. Divisions round correctly, so results match torch's bit for bit."""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import jit, tl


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
