"""Small conversions that kernels of several families need."""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support.library import jit, tl


@jit()
def number(value: tl.tensor, offset: tl.tensor = 0) -> tl.tensor:
    """An argument that is either a number, or a pointer to numbers."""
    given = value + tl.full((), 0, tl.int32)  # a tensor, also in the interpreter
    return tl.load(given + offset) if given.dtype.is_ptr() else given


@jit()
def sort_key(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float32 does, with both zeros equal. A warp reduces integers in one instruction."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit()
def key_value(key: tl.tensor) -> tl.tensor:
    """The inverse of `sort_key`."""
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
