"""The inner loop of the FP8 products: one warp copies operands ahead by TMA, and warp groups multiply them.

Hopper's FP8 instruction keeps about 14 bits of its running sum, so each 128 values of K are added to float32 sums in
registers. While one group does that, the other has the tensor cores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.hopper_support.language import hopper, pinned, tma, tma_load, zero_sums
from tokenspeed_kernel.ops.hopper_support.ring import Ring, claim_for_tma, hold, new_ring, release, take
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. A slot of the ring has a tile of `a` for each group, and one of `b` for each piece."""

    ring: Ring
    a: Any
    b: Any


class Scales(NamedTuple):
    """The addresses of the first block's scales, for a group's rows and its two pieces, and the strides along K."""

    rows: Any
    left: Any
    right: Any
    a_stride: Any
    b_stride: Any


@jit()
def new_staged(a: tma.tensor_descriptor, b: tma.tensor_descriptor, T: gl.constexpr, STAGES: gl.constexpr) -> Staged:
    """`b` has three axes, of which a tile takes one place on the first."""
    return Staged(
        new_ring(STAGES, T.groups),
        gl.allocate_shared_memory(a.dtype, [STAGES * T.groups, 64, 128], a.layout),
        gl.allocate_shared_memory(b.dtype, [STAGES * T.pieces, 1, T.width, 128], b.layout),
    )


@jit()
def copy_tile(
    staged: Staged,
    step: gl.tensor,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    corner: gl.tuple,
    K: gl.tensor,
    T: gl.constexpr,
) -> gl.tensor:
    """Returns the next step. `corner` is the first row of a, the matrix of b, and the first row of each piece there."""
    m, matrix, left, right = corner
    for k in range(0, K, 128):
        slot, full = claim_for_tma(staged.ring, step, 128 * (64 * T.groups + T.pieces * T.width))
        for group in gl.static_range(gl.constexpr(T.groups)):
            tma_load(a, [m + 64 * group, k], full, staged.a.index(slot * T.groups + group))
        tma_load(b, [matrix, left, k], full, staged.b.index(slot * T.pieces))
        if T.pieces == 2:
            tma_load(b, [matrix, right, k], full, staged.b.index(2 * slot + 1))
        step += 1
    return step


@jit()
def _product(x: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor, zeros: gl.tensor) -> gl.tensor:
    columns = w.reshape([w.shape[1], 128]).permute((1, 0))
    pending = hopper.warpgroup_mma(x, columns, zeros, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@jit()
def multiply_tile(
    staged: Staged, step: gl.tensor, scales: Scales | None, K: gl.tensor, T: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """A group's sums for its two pieces, and the next step. With one piece, the second sums are 0."""
    zeros, blocks = zero_sums(T.width, 32), gl.cdiv(K, 128)
    gl.assume(blocks > 0)
    if scales is not None:
        next_rows, next_left, next_right = gl.load(scales.rows), gl.load(scales.left), gl.load(scales.right)
    left, right = zeros, zeros
    for block in range(blocks):
        by_left, by_right = 1.0, 1.0
        if scales is not None:
            by_left, by_right = (next_rows * next_left)[:, None], (next_rows * next_right)[:, None]
            # A step ahead, which hides their way from L2.
            coming = gl.cast(gl.minimum(block + 1, blocks - 1), gl.int64)
            next_rows = gl.load(scales.rows + coming * scales.a_stride)
            next_left = gl.load(scales.left + coming * scales.b_stride)
            next_right = gl.load(scales.right + coming * scales.b_stride)
        slot = take(staged.ring, step)
        x = staged.a.index(slot * T.groups + GROUP)
        if T.pieces == 2:
            right = pinned(right + _product(x, staged.b.index(2 * slot + 1), zeros) * by_right)
            hold(staged.ring, step)  # There are no registers for the next product until this one is added.
        last = _product(x, staged.b.index(T.pieces * slot), zeros)
        release(staged.ring, step)
        left += last * by_left
        step += 1
    return left, right, step


@jit()
def pass_tile(staged: Staged, step: gl.tensor, K: gl.tensor) -> gl.tensor:
    """In place of `multiply_tile`, for a group without rows."""
    for _k in range(0, K, 128):
        take(staged.ring, step)
        release(staged.ring, step)
        step += 1
    return step
