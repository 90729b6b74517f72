"""The mainloop for 16-bit activations and 4-bit weights, which are wgmma's first operand, in registers.

A thread holds that operand's columns in pairs of neighbours, and a byte of the weights is such a pair. So it can read
its own bytes from shared memory, and the weights stay as a checkpoint has them. With few tokens the time goes into
issuing instructions. The producer then reorders the activations, so that a thread can take whole words instead.

Rows of scales are too short or too odd for TMA, so the producer loads them itself. It also decodes them, which the four
threads that share a row would otherwise each do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.gemm.gluon_sm90.dequant import as_factors, as_offsets, dequantize, regained
from tokenspeed_kernel.ops.sm90.language import async_copy, async_load, for_storing, hopper, store_rows, tma, tma_load
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    hold,
    new_pipeline,
    producer_acquire_tma,
    producer_commit,
)
from tokenspeed_kernel.ops.triton_support import View, address
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. A slot has a step of the activations, and of both warp groups' rows of the others."""

    pipeline: Pipeline
    x: Any
    w: Any
    factors: Any
    offsets: Any


class Gathered(NamedTuple):
    """Activations that the producer's threads copy: the addresses of the first step, and which rows exist."""

    starts: Any
    used: Any


class Tiled(NamedTuple):
    """Activations that TMA copies."""

    tiles: Any
    first_row: Any


@jit()
def new_staged(w: tma.tensor_descriptor, dtype: gl.constexpr, L: gl.constexpr) -> Staged:
    """`L` is a `Loop`. A slot is full after TMA, the producer's own stores, and any cp.async of its 128 threads."""
    STAGES: gl.constexpr = L.stages
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    factors = gl.allocate_shared_memory(dtype, [STAGES, 2 * L.rows, L.step // L.run], plain)
    return Staged(
        new_pipeline(STAGES, 2, 130 if L.copy == "cp.async" else 2),
        gl.allocate_shared_memory(dtype, [STAGES, L.tokens, L.step], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(w.dtype, [STAGES] + w.block_shape, w.layout),  # noqa: RUF005
        factors,
        gl.allocate_shared_memory(dtype, factors.shape, plain) if L.has_zeros else factors,
    )


@jit()
def _places(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@jit()
def token_places(L: gl.constexpr) -> gl.tuple:
    """The rows and the columns of a step's activations, as the producer's threads share them out."""
    DOWN: gl.constexpr = min(L.tokens // 4, 4)  # A row takes a thread two registers, so the warps take different ones.
    return _places(L.tokens, L.step, gl.BlockedLayout([1, 8], [4, 8], [DOWN, 4 // DOWN], [1, 0]))


@jit()
def scale_places(L: gl.constexpr) -> gl.tuple:
    """The same for the rows and the runs of its scales."""
    ACROSS: gl.constexpr = L.step // L.run // L.vector
    return _places(2 * L.rows, L.step // L.run, gl.BlockedLayout([1, L.vector], [32 // ACROSS, ACROSS], [4, 1], [1, 0]))


@jit()
def gathered(x: View, rows: gl.tensor, used: gl.tensor, L: gl.constexpr) -> Gathered:
    """`rows` and `used` are laid out as `token_places` has its rows."""
    return Gathered(address(x, 0, rows, 0) + token_places(L)[1], used)


@jit()
def _reordered(tile: gl.tensor) -> gl.tensor:
    """Of each 32 columns, a thread's four registers then hold 8 neighbours, in pairs that are 4 apart."""
    return tile.reshape([tile.shape[0], tile.shape[1] // 32, 4, 2, 4]).permute(0, 1, 4, 2, 3).reshape(tile.shape)


@jit()
def _load_groups(rows: gl.tuple, block: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Step number `block` of the scales or zero points, given what `scale_rows` made. Past K they are 0."""
    starts, stride, quad_stride = rows
    runs = block * (L.step // L.run) + scale_places(L)[1]
    groups = runs.to(gl.uint32) // (L.group // L.run)
    if L.swizzled:
        at = starts + (groups // 4).to(gl.int64) * quad_stride + (groups % 4).to(gl.int64)
    else:
        at = starts + groups.to(gl.int64) * stride
    return gl.load(at, mask=runs < (L.K + L.run - 1) // L.run, other=0)


@jit()
def copy_steps(
    staged: Staged,
    step: gl.tensor,
    x: gl.tuple,
    w: tma.tensor_descriptor,
    corner: gl.tuple,
    scales: gl.tuple,
    zeros: gl.tuple | None,
    span: gl.tuple,
    L: gl.constexpr,
) -> gl.tensor:
    """Returns the next step. x is `Tiled` or `Gathered`, `corner` the weights' place but for K, and `span` in steps."""
    BYTES: gl.constexpr = L.step * (L.rows + (2 * L.tokens if L.copy == "tma" else 0))
    for block in range(span[0], span[1]):
        k = block * L.step
        if L.copy != "tma":
            inside = x.used & (token_places(L)[1] < L.K - k) if L.K % L.step else x.used
        # These loads land while it waits for the slot.
        if L.copy == "reorder":
            values = gl.load(x.starts + k, mask=inside, other=0.0)
        scale = _load_groups(scales, block, L)
        if zeros is not None:
            zero = _load_groups(zeros, block, L)

        slot, full = producer_acquire_tma(staged.pipeline, step, BYTES)
        tma_load(w, corner + (block * staged.w.shape[-1],), full, staged.w.index(slot))  # noqa: RUF005
        if L.copy == "tma":
            tma_load(x.tiles, [x.first_row, k], full, staged.x.index(slot))
        elif L.copy == "cp.async":
            async_load(staged.x.index(slot), x.starts + k, mask=inside, cache_modifier=".cg")
            async_copy.mbarrier_arrive(full, increment_count=False)
        else:
            staged.x.index(slot).store(_reordered(values))
            hopper.fence_async_shared()
        staged.factors.index(slot).store(as_factors(scale, staged.x.dtype, gl.constexpr(L.weights)))
        if zeros is not None:
            staged.offsets.index(slot).store(as_offsets(zero, staged.x.dtype))
        producer_commit(staged.pipeline, step)
        step += 1
    return step


@jit()
def _spread(
    tile: gl.shared_memory_descriptor, like: gl.tensor, FIRST: gl.constexpr, L: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """A warp group's entries for the chunk from column `FIRST` on, repeated to fill `like`. The tile covers a step."""
    COVERS: gl.constexpr = L.step // tile.shape[1]
    COUNT: gl.constexpr = max(L.chunk // COVERS, 1)
    runs = like.reshape([like.shape[0], COUNT, like.shape[1] // COUNT])
    own = tile.slice(GROUP * like.shape[0], like.shape[0]).slice(FIRST // COVERS, COUNT, 1)
    spread = own.load(gl.SliceLayout(2, runs.type.layout))[:, :, None].broadcast_to(runs.shape).reshape(like.shape)
    return gl.convert_layout(spread, like.type.layout, assert_trivial=True)


@jit()
def _operand(
    staged: Staged, slot: gl.tensor, acc: gl.tensor, FIRST: gl.constexpr, L: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """The chunk of weights from column `FIRST` on, in the order of the activations."""
    ROWS: gl.constexpr = L.rows
    WEIGHTS: gl.constexpr = L.weights
    operand = gl.full([ROWS, L.chunk], 0.0, staged.x.dtype, gl.DotOperandLayout(0, acc.type.layout, 2))
    like = operand
    if L.copy == "reorder":  # the first of each word's four registers
        like = operand.reshape([ROWS, L.chunk // 32, 2, 2, 8]).permute(0, 1, 4, 2, 3).split()[0].split()[0]
        like = like.reshape([ROWS, L.chunk // 4])
    codes = _spread(staged.w.index(slot).reshape([2 * ROWS, staged.w.shape[-1]]), like, FIRST, L, GROUP).to(gl.uint32)
    factors = _spread(staged.factors.index(slot), like, FIRST, L, GROUP)
    if L.has_zeros:
        offsets = _spread(staged.offsets.index(slot), like, FIRST, L, GROUP)
    else:
        offsets = as_offsets(like + 8, like.dtype)
    if L.copy == "reorder":
        even = gl.join(dequantize(codes, factors, offsets, WEIGHTS, 0), dequantize(codes, factors, offsets, WEIGHTS, 2))
        odd = gl.join(dequantize(codes, factors, offsets, WEIGHTS, 1), dequantize(codes, factors, offsets, WEIGHTS, 3))
        values = gl.join(even, odd).reshape([ROWS, L.chunk // 32, 8, 4]).permute(0, 1, 3, 2).reshape(operand.shape)
        return gl.convert_layout(values, operand.type.layout, assert_trivial=True)
    else:
        return dequantize(codes, factors, offsets, WEIGHTS, None)


@jit()
def _first_chunk(staged: Staged, step: gl.tensor, acc: gl.tensor, L: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    slot = consumer_wait(staged.pipeline, step)
    return slot, _operand(staged, slot, acc, 0, L, GROUP)


@jit()
def _start_step(
    staged: Staged, first_chunk: gl.tuple, acc: gl.tensor, COLUMNS: gl.constexpr, L: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """Multiply so many columns. A chunk is dequantized while the one before is multiplied, and two are left running."""
    CHUNK: gl.constexpr = L.chunk
    slot, weights = first_chunk
    x = staged.x.index(slot).slice(0, acc.shape[1])
    pending = hopper.warpgroup_mma(weights, x.slice(0, CHUNK, 1).permute((1, 0)), acc, is_async=True)
    for first in gl.static_range(CHUNK, COLUMNS, CHUNK):
        if first > CHUNK:
            pending = hopper.warpgroup_mma_wait(1, deps=[pending])
        weights = _operand(staged, slot, acc, first, L, GROUP)
        pending = hopper.warpgroup_mma(weights, x.slice(first, CHUNK, 1).permute((1, 0)), pending, is_async=True)
    return pending


@jit()
def _end_step(staged: Staged, step: gl.tensor, pending: gl.tensor) -> gl.tuple:
    """If a wgmma outlasted its turn of the loop, ptxas would wait after every one."""
    acc = hopper.warpgroup_mma_wait(0, deps=[pending])
    consumer_release(staged.pipeline, step)
    return acc, step + 1


@jit()
def multiply(
    staged: Staged,
    step: gl.tensor,
    steps: gl.tensor,
    LAST: gl.constexpr,
    L: gl.constexpr,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
) -> gl.tuple:
    """A warp group's sums of [weight rows, the first `TOKENS`], and the next step. The last has `LAST` columns."""
    STEP: gl.constexpr = L.step
    acc = gl.full([L.rows, TOKENS], 0.0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16]))
    if L.tokens > 32:  # No other program fills the gap between two steps, so each starts before the last has ended.
        slot, weights = _first_chunk(staged, step, acc, L, GROUP)
        for _step in range(steps - 1):
            pending = hopper.warpgroup_mma_wait(1, deps=[_start_step(staged, (slot, weights), acc, STEP, L, GROUP)])
            slot, weights = _first_chunk(staged, step + 1, acc, L, GROUP)
            # Otherwise ptxas waits first, and dequantizes into the registers that the wgmma has given back.
            weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, False, 2)
            hold(staged.pipeline, step)
            acc, step = _end_step(staged, step, pending)
        acc, step = _end_step(staged, step, _start_step(staged, (slot, weights), acc, LAST, L, GROUP))
    else:
        for _step in range(steps - 1 if LAST < STEP else steps):
            pending = _start_step(staged, _first_chunk(staged, step, acc, L, GROUP), acc, STEP, L, GROUP)
            acc, step = _end_step(staged, step, pending)
        if LAST < STEP:
            pending = _start_step(staged, _first_chunk(staged, step, acc, L, GROUP), acc, LAST, L, GROUP)
            acc, step = _end_step(staged, step, pending)
    return regained(acc, gl.constexpr(L.weights)), step


@jit()
def in_pieces(sums: gl.tensor) -> gl.tuple:
    """The transpose, cut along the tokens so that a piece takes little shared memory on its way out."""
    ROWS: gl.constexpr = sums.shape[0]
    HALF: gl.constexpr = sums.shape[1] // 2
    if ROWS * HALF < 4096:
        return (sums.permute(1, 0),)
    else:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
        low, high = sums.reshape([ROWS, 2, HALF]).permute(0, 2, 1).split()
        low = gl.convert_layout(low, layout, assert_trivial=True)
        return in_pieces(low) + in_pieces(gl.convert_layout(high, layout, assert_trivial=True))


@jit()
def store_piece(first: gl.tensor, stride: gl.tensor, values: gl.tensor, count: gl.tensor, width: gl.tensor) -> None:
    """As it lies, a piece has 8 neighbours in a row. That is a whole sector of float32, and will do for few tokens."""
    result = values.to(first.dtype.element_ty)
    if result.dtype != gl.float32 and values.shape[0] >= 32:
        result = for_storing(result)
    store_rows(first, stride, result, count, width)
