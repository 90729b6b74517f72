"""Rotating the pairs of channels of some heads of one token."""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import View, address, jit, tl


@jit()
def rotated(
    x: View,
    table: View,
    table_rows: tl.tensor,
    positions: View,
    token: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    NEOX: tl.constexpr,
) -> tl.tuple:
    """The rotary span in float32, with its channels' numbers and which of them exist. NaN if the table is too short."""
    PAIRS: tl.constexpr = SPAN.end // 2
    HALF: tl.constexpr = SPAN.width // 2
    position = tl.load(address(positions, 0, 0, token))
    pair, channel = tl.arange(0, HALF)[None, :], tl.arange(0, SPAN.width)[None, :]
    is_pair = (head < HEADS) & (pair < PAIRS)
    if NEOX:
        inside, channel = (head < HEADS) & (channel % HALF < PAIRS), channel % HALF + channel // HALF * PAIRS
        a = tl.load(address(x, token, head, pair), mask=is_pair).to(tl.float32)
        b = tl.load(address(x, token, head, pair + PAIRS), mask=is_pair).to(tl.float32)
    else:
        inside = (head < HEADS) & (channel < SPAN.end)
        both = tl.load(address(x, token, head, channel), mask=inside).to(tl.float32)
        a, b = both.reshape(head.shape[0], HALF, 2).split()
    known = is_pair & (position >= 0) & (position < table_rows)
    cos = tl.load(address(table, head, position, pair), mask=known, other=float("nan")).to(tl.float32)
    sin = tl.load(address(table, head, position, pair + PAIRS), mask=known, other=float("nan")).to(tl.float32)
    # Spelt out, so that the compiler cannot fuse another product in another variant of the kernel.
    joined = tl.join(tl.fma(a, cos, -(b * sin)), tl.fma(b, cos, a * sin))
    return (joined.permute(0, 2, 1) if NEOX else joined).reshape(head.shape[0], SPAN.width), channel, inside
