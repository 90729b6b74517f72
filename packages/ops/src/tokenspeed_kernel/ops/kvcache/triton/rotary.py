"""Rotating a token's heads, for the kernels that do so on their way into a cache."""

from __future__ import annotations

from tokenspeed_kernel.ops.kvcache.triton.store import get
from tokenspeed_kernel.ops.triton_support import View, address, jit, tl


@jit()
def rotated(
    x: View,
    tables: tl.tuple,
    table_rows: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    NEOX: tl.constexpr,
) -> tl.tuple:
    """The rotary span in float32, as one or two parts in the form that `get` gives. NaN if the tables are too short.

    `tables` are the cosines and the sines.
    """
    PAIRS: tl.constexpr = SPAN.end // 2
    pair = tl.arange(0, SPAN.width // 2)[None, :]
    is_pair = (head < HEADS) & (pair < PAIRS)
    if NEOX:
        a = tl.load(address(x, token, head, pair), mask=is_pair).to(tl.float32)
        b = tl.load(address(x, token, head, pair + PAIRS), mask=is_pair).to(tl.float32)
    else:
        both, channel, inside = get(x, token, head, HEADS, SPAN)
        a, b = both.to(tl.float32).reshape(head.shape[0], SPAN.width // 2, 2).split()
    known = is_pair & (position >= 0) & (position < table_rows)
    cos = tl.load(address(tables[0], head, position, pair), mask=known, other=float("nan")).to(tl.float32)
    sin = tl.load(address(tables[1], head, position, pair), mask=known, other=float("nan")).to(tl.float32)
    tl.debug_barrier()  # in place, another thread may store what this one loads
    # Spelt out, so that the compiler cannot fuse another product in another variant of the kernel.
    a, b = tl.fma(a, cos, -(b * sin)), tl.fma(b, cos, a * sin)
    if NEOX:
        return (a, pair, is_pair), (b, pair + PAIRS, is_pair)
    else:
        return ((tl.interleave(a, b), channel, inside),)
