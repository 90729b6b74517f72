"""A warp group's running softmax, in base 2."""

from __future__ import annotations

from tokenspeed_kernel.ops.sm90.language import column_numbers, row_numbers
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def start(scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each row's largest score and total weight. The first is finite, so a row without keys never meets inf - inf."""
    total = (row_numbers(scores) * 0).to(gl.float32)
    return total - 3e38, total


@jit()
def _thread_in_row() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, %laneid;", "=r", [], gl.int32, True, 1) & 3


@jit()
def _columns_before(end: gl.tensor) -> gl.tensor:
    """wgmma gives a thread two of every eight columns of a row. This has a bit for each of those, in their order."""
    own = 2 * _thread_in_row()
    end = gl.maximum(end, 0)
    count = (end >> 3) * 2 + gl.minimum(gl.maximum((end & 7) - own, 0), 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@jit()
def columns_between(first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """A mask for `keep`, of up to 128 columns. It differs among the threads that share a row."""
    return _columns_before(end) & ~_columns_before(first)


@jit()
def without(masks: gl.tensor, hidden: gl.tensor) -> gl.tensor:
    """`hidden` has a mask for each of a row's four threads, and every thread holds all four."""
    own = gl.where(gl.arange(0, 4, hidden.type.layout) == _thread_in_row(), hidden, 0)
    return masks & ~gl.sum(own, 0)


@jit()
def keep(scores: gl.tensor, masks: gl.tensor) -> gl.tensor:
    column = column_numbers(scores)
    bits = 1 << (column >> 3) * 2 + (column & 1)
    return gl.where(masks[:, None] & bits[None, :] != 0, scores, float("-inf"))


@jit()
def hide(scores: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Each row keeps its columns from `first` up to `end`."""
    return keep(scores, columns_between(first, end))


@jit()
def advance(scores: gl.tensor, scale: gl.tensor, peak: gl.tensor, total: gl.tensor) -> gl.tuple:
    """The weights of these scores, the factor for the accumulator, and the new peak and total. `scale` is positive."""
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, kept = gl.exp2(scores * scale - higher[:, None]), gl.exp2(peak - higher)
    return weights, kept, higher, total * kept + gl.sum(weights, 1)


@jit()
def _by_thread(weights: gl.tensor) -> gl.tensor:
    """The sums of a row's columns in each of its four threads, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape(64, weights.shape[1] // 8, 4, 2), 1), 2)


@jit()
def row_max(scores: gl.tensor) -> gl.tensor:
    """In several short chains. In one, each comparison would wait for the last."""
    largest = gl.max(gl.max(scores.reshape(64, scores.shape[1] // 16, 16), 1), 1)
    return gl.convert_layout(largest, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@jit()
def _any_in_warp(sums: gl.tensor, LIMIT: gl.constexpr) -> gl.tensor:
    """Whether a warp has a sum above LIMIT. A reduction in Gluon would join all four warps, through shared memory.

    So the vote leaves the tensor as a predicate, in a PTX scope that the first statement opens and the second closes.
    """
    vote: gl.constexpr = "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $4, above;"
    gl.inline_asm_elementwise(vote, "=r,=r,f,f,f,f", [sums, gl.to_tensor(LIMIT)], gl.int32, False, 2)
    result: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(result, "=r", [], gl.int32, False, 1) != 0


@jit()
def weigh(scores: gl.tensor, scale: gl.tensor, peak: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """The weights in pairs, and their sums `_by_thread`. Across a loop, LLVM would take 16-bit values apart."""
    weights = gl.exp2(scores * scale - peak[:, None])
    cvt: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    even, odd = weights.reshape(64, weights.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise(cvt, "=r,f,f", [even, odd], gl.int32, False, 1), _by_thread(weights)


@jit()
def unpaired(pairs: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The weights of `weigh`, `as_operand`."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).reshape(64, 2 * pairs.shape[1])
    return as_operand(halves.to(DTYPE, bitcast=True), acc, DTYPE)


@jit()
def advance_lazily(scores: gl.tensor, scale: gl.tensor, state: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """The weights of these scores, and the new accumulator, peaks and totals `_by_thread`.

    A peak need not be a row's largest score, if no weight overflows. So a warp tries the peaks that it has, and looks
    for the maxima only if a thread's weights add up to more than 1024.
    """
    acc, peak, totals = state
    weights, sums = weigh(scores, scale, peak, DTYPE)
    if _any_in_warp(sums, 1024.0):
        higher = gl.maximum(peak, row_max(scores * scale))
        weights, sums = weigh(scores, scale, higher, DTYPE)
        kept = gl.exp2(peak - higher)
        acc, peak, totals = times_rows(acc, kept), higher, times_rows(totals, kept)
    return weights, acc, peak, totals + sums


@jit()
def as_operand(weights: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The weights as wgmma takes them from registers. Each stays in its thread."""
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@jit()
def _by_row(factors: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@jit()
def times_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * _by_row(factors, acc)
