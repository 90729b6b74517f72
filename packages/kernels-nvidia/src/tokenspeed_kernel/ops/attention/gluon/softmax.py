"""A warp group's running softmax, in base 2."""

from __future__ import annotations

from tokenspeed_kernel.ops.hopper_support.language import column_numbers, row_numbers
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def start(scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each row's largest score and total weight. The first is finite, so a row without keys never meets inf - inf."""
    total = (row_numbers(scores) * 0).to(gl.float32)
    return total - 3e38, total


@jit()
def hide(scores: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Each row keeps its columns from `first` up to `end`."""
    # As unsigned numbers, the columns before a row's range come after it: one comparison tests both ends.
    counts = gl.maximum(end - first, 0).to(gl.uint32)
    seen = (column_numbers(scores)[None, :] - first[:, None]).to(gl.uint32) < counts[:, None]
    return gl.where(seen, scores, float("-inf"))


@jit()
def advance(scores: gl.tensor, scale: gl.tensor, peak: gl.tensor, total: gl.tensor) -> gl.tuple:
    """The weights of these scores, the factor for the earlier sums, and the new peak and total. `scale` is positive."""
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, kept = gl.exp2(scores * scale - higher[:, None]), gl.exp2(peak - higher)
    return weights, kept, higher, total * kept + gl.sum(weights, 1)


@jit()
def as_operand(weights: gl.tensor, sums: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The weights as wgmma takes them from registers. Each stays in its thread."""
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@jit()
def times_rows(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
