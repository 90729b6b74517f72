"""Scores whose largest is a fair draw: each token's log weight plus Gumbel noise, all to base 2."""

from __future__ import annotations

from tokenspeed_kernel.ops.sampling.triton.order import LOWEST_FINITE
from tokenspeed_kernel.ops.triton_support import jit, tl
from tokenspeed_kernel.ops.triton_support.values import key_value, sort_key

BLOCK = tl and tl.constexpr(32)  # tokens: one cache line of float32


@jit()
def rate_of(temperature: tl.tensor) -> tl.tensor:
    """What turns a difference of logits into a log weight. It is never 0 or inf, whose products could be NaN."""
    return tl.minimum(tl.maximum(1.4426950408889634 / temperature, 1.2e-38), 3e38)


@jit()
def log_weight(keys: tl.tensor, best: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return tl.where(keys >= LOWEST_FINITE, (key_value(keys) - key_value(best)) * rate, float("-inf"))


@jit()
def _log2(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """One instruction on NVIDIA, where `tl.log2` is a polynomial."""
    if PTX:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@jit()
def _gumbel(bits: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """-log2(E) for E = -log(1 - u). A rare token wins by a tiny u, so there a series keeps all of its digits."""
    small = bits >> 28 == 0
    u = (tl.where(small, bits, bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32  # or 1 - u
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -_log2(tl.where(small, series, _log2(tl.maximum(u, 2.0**-24), PTX) * -0.6931471805599453), PTX)


@jit()
def score_keys(logs: tl.tensor, blocks: tl.tensor, seed: tl.tensor, offset: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The scores of the tokens of `blocks`, a column of block numbers, as sort keys."""
    counter = blocks * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[None, :]
    zero = tl.zeros_like(counter)
    words = tl.philox(seed, counter, zero, zero + offset.to(tl.int32), zero + (offset >> 32).to(tl.int32))
    bits = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3])).reshape(logs.shape)
    return sort_key(logs + _gumbel(bits, PTX))
