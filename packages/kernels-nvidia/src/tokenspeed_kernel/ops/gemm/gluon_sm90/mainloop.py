"""The mainloop of the large GEMMs: operands are copied ahead by TMA, and two warp groups multiply them.

Hopper's FP8 instruction keeps about 14 bits of its running sum, so each 128 values of K are added to a float32
accumulator in registers. While one group does that, the other has the tensor cores. Block scales come through the same
pipeline: read from L2 by the groups, they would stall every step. Sums of INT8 are exact, and need no such care.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.sm90.language import (
    async_copy,
    async_load,
    hopper,
    pinned,
    tma,
    tma_load,
    zero_sums,
)
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    hold,
    new_pipeline,
    producer_acquire_tma,
)
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. A pipeline slot has a tile of `a` for each 64 rows, one of `b` for each piece, and scales."""

    pipeline: Pipeline
    a: Any
    b: Any
    row_scales: Any
    piece_scales: Any


@jit()
def new_staged(b: tma.tensor_descriptor, T: gl.constexpr, STAGES: gl.constexpr, THREADS: gl.constexpr) -> Staged:
    """`b` has three axes, of which a tile takes one place on the first. So many THREADS call `hand_over`."""
    STEP: gl.constexpr = b.block_shape[2]
    JOINED: gl.constexpr = 1 if b.dtype.primitive_bitwidth == 8 else T.pieces  # 16-bit pieces share one wgmma
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, b.dtype.primitive_bitwidth)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Staged(
        new_pipeline(STAGES, T.groups, 1 + THREADS),
        gl.allocate_shared_memory(b.dtype, [STAGES * T.groups, 64, STEP], swizzled),
        gl.allocate_shared_memory(b.dtype, [STAGES * T.pieces // JOINED, 1, JOINED * T.width, STEP], b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES * T.groups, 64], plain),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2], plain),
    )


@jit()
def copy_step(
    staged: Staged,
    step: gl.tensor,
    a: tma.tensor_descriptor | None,
    b: tma.tensor_descriptor,
    corner: gl.tuple,
    k: gl.tensor,
    T: gl.constexpr,
) -> gl.tensor:
    """Returns the slot. `corner` is the first row of a, the matrix of b, and the first row of each piece there."""
    m, matrix, left, right = corner
    slot, full = producer_acquire_tma(
        staged.pipeline, step, 128 * ((0 if a is None else 64 * T.groups) + T.pieces * T.width)
    )
    for piece in gl.static_range(gl.constexpr(T.pieces)):
        if staged.b.shape[2] == T.width:
            tile = staged.b.index(slot * T.pieces + piece)
        else:
            tile = staged.b.index(slot).slice(piece * T.width, T.width, 1)
        tma_load(b, [matrix, left if piece == 0 else right, k], full, tile)
    if a is not None:
        for group in gl.static_range(gl.constexpr(T.groups)):
            tma_load(a, [m + 64 * group, k], full, staged.a.index(slot * T.groups + group))
    return slot


@jit()
def copy_scales(staged: Staged, slot: gl.tensor, sources: gl.tuple, offsets: gl.tuple, T: gl.constexpr) -> None:
    """`sources` has the first block's addresses: for each 64 rows, and for the two pieces."""
    for group in gl.static_range(gl.constexpr(T.groups)):
        async_load(staged.row_scales.index(slot * T.groups + group), sources[group] + offsets[0])
    async_load(staged.piece_scales.index(slot), sources[2] + offsets[1])


@jit()
def hand_over(staged: Staged, slot: gl.tensor) -> None:
    """Each thread arrives at the slot once its own copies have landed."""
    async_copy.mbarrier_arrive(staged.pipeline.full.index(slot), increment_count=False)


@jit()
def _columns(staged: Staged, tile: gl.tensor) -> gl.shared_memory_descriptor:
    return staged.b.index(tile).reshape([staged.b.shape[2], staged.b.shape[3]]).permute((1, 0))


@jit()
def _factors(staged: Staged, slot: gl.tensor, rows: gl.tensor, acc: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    by_row = staged.row_scales.index(rows).load(gl.SliceLayout(1, acc.type.layout))
    both: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    by_piece, piece = staged.piece_scales.index(slot).load(both), gl.arange(0, 2, both)
    left, right = gl.sum(gl.where(piece == 0, by_piece, -0.0), 0), gl.sum(gl.where(piece == 1, by_piece, -0.0), 0)
    return (by_row * left)[:, None], (by_row * right)[:, None]


@jit()
def _mma(staged: Staged, rows: gl.tensor, piece: gl.tensor, zeros: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma(staged.a.index(rows), _columns(staged, piece), zeros, use_acc=False, is_async=True)


@jit()
def zeros_for(dtype: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """`zero_sums` for one-byte operands of this type."""
    return zero_sums(COLUMNS, 32).to(gl.int32 if dtype.is_int() else gl.float32)


@jit()
def _accumulate(staged: Staged, rows: gl.tensor, piece: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma(staged.a.index(rows), _columns(staged, piece), acc, is_async=True)


@jit()
def multiply_piece(
    staged: Staged, step: gl.tensor, K: gl.tensor, T: gl.constexpr, GROUP: gl.constexpr, SCALED: gl.constexpr
) -> gl.tuple:
    """A group's accumulator for a tile of one piece, and the next step.

    In a tile of 64 rows the groups take the steps in turn, and the result is the sum of theirs.
    """
    zeros, end = zeros_for(staged.a.dtype, T.width), step + gl.cdiv(K, 128)
    acc = zeros
    if T.groups == 1:
        step += (step + GROUP) % 2
    # The step is not the loop's counter. Triton 3.6 forgets to carry a value that only an inner loop's bounds use.
    for _step in range(step, end, 2 // T.groups):
        slot = consumer_wait(staged.pipeline, step)
        rows = slot * T.groups + GROUP % T.groups
        if staged.a.dtype.is_fp8():
            pending = _mma(staged, rows, slot, zeros)
            factors = _factors(staged, slot, rows, zeros)[0] if SCALED else 1.0
            partial = hopper.warpgroup_mma_wait(0, deps=[pending])
            consumer_release(staged.pipeline, step)
            acc += partial * factors
        else:
            acc = hopper.warpgroup_mma_wait(0, deps=[_accumulate(staged, rows, slot, acc)])
            consumer_release(staged.pipeline, step)
        step += 2 // T.groups
    return acc.to(gl.float32), end


@jit()
def multiply_tile(
    staged: Staged, step: gl.tensor, K: gl.tensor, GROUP: gl.constexpr, SCALED: gl.constexpr, EARLY: gl.constexpr
) -> gl.tuple:
    """A group's accumulator for both pieces of the largest tile, and the next step.

    With `EARLY` it waits for each step while the one before is multiplied, which takes more registers.
    """
    zeros, end = zero_sums(128, 32), step + gl.cdiv(K, 128)
    gl.assume(end > step)
    left, right = zeros, zeros
    slot = consumer_wait(staged.pipeline, step) if EARLY else step
    for _step in range(step, end):
        if not EARLY:
            slot = consumer_wait(staged.pipeline, step)
        pending = _mma(staged, 2 * slot + GROUP, 2 * slot + 1, zeros)
        by_left, by_right = 1.0, 1.0
        if SCALED:
            hold(staged.pipeline, step)  # Otherwise the wait for the scales lands among the wgmmas, and delays them.
            by_left, by_right = _factors(staged, slot, 2 * slot + GROUP, zeros)
        right = pinned(right + hopper.warpgroup_mma_wait(0, deps=[pending]) * by_right)
        hold(staged.pipeline, step)  # There are no registers for the next partial result until this one is added.
        pending = _mma(staged, 2 * slot + GROUP, 2 * slot, zeros)
        if EARLY:
            slot = consumer_wait(staged.pipeline, gl.minimum(step + 1, end - 1))
        partial = hopper.warpgroup_mma_wait(0, deps=[pending])
        consumer_release(staged.pipeline, step)
        left += partial * by_left
        step += 1
    return left, right, end


@jit()
def accumulate_integers(staged: Staged, step: gl.tensor, K: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """`multiply_tile` for INT8. Triton has no wgmma of integers that is as wide as both pieces."""
    left, right = zeros_for(gl.int8, 128), zeros_for(gl.int8, 128)
    for _k in range(0, K, 128):
        slot = consumer_wait(staged.pipeline, step)
        first = _accumulate(staged, 2 * slot + GROUP, 2 * slot, left)
        second = _accumulate(staged, 2 * slot + GROUP, 2 * slot + 1, right)
        left, right = hopper.warpgroup_mma_wait(0, deps=[first, second])
        consumer_release(staged.pipeline, step)
        step += 1
    return left.to(gl.float32), right.to(gl.float32), step


@jit()
def accumulate_tile(staged: Staged, step: gl.tensor, K: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """`multiply_tile` for the largest tile of 16-bit operands, whose accumulator stays with the tensor cores."""
    acc = zero_sums(256, 16)
    for _k in range(0, K, 64):
        slot = consumer_wait(staged.pipeline, step)
        acc = hopper.warpgroup_mma_wait(0, deps=[_accumulate(staged, 2 * slot + GROUP, slot, acc)])
        consumer_release(staged.pipeline, step)
        step += 1
    left, right = acc.reshape([64, 2, 128]).permute(0, 2, 1).split()
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    left = gl.convert_layout(left, layout, assert_trivial=True)
    return left, gl.convert_layout(right, layout, assert_trivial=True), step


@jit()
def pass_tile(staged: Staged, step: gl.tensor, K: gl.tensor) -> gl.tensor:
    """In place of `multiply_tile`, for a group without rows."""
    for _k in range(0, K, staged.a.shape[2]):
        consumer_wait(staged.pipeline, step)
        consumer_release(staged.pipeline, step)
        step += 1
    return step
