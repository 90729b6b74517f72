"""The mainloop for 16-bit activations and 4-bit weights, which are wgmma's first operand, in registers.

A thread holds that operand's columns in pairs of neighbours, and a byte of the weights is such a pair. So it reads its
own bytes from shared memory, and neither the weights nor the activations need another order than they have. A step has
several chunks, and each is dequantized while the one before is multiplied.

Rows of scales are too short or too odd for TMA, so the producer loads them itself. It also decodes them, which the four
threads that share a row would otherwise each do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.gemm.gluon_sm90.dequant import as_factors, as_offsets, dequantize, regained
from tokenspeed_kernel.ops.sm90.language import (
    async_copy,
    async_load,
    cache_lines,
    column_numbers,
    for_storing,
    hopper,
    store_rows,
    tma,
    tma_load,
)
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    hold,
    new_pipeline,
    producer_acquire_tma,
    producer_commit,
)
from tokenspeed_kernel.ops.triton_support import View, address, prefetch
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Staged(NamedTuple):
    """Shared memory. A slot has a tile of `x` for each 64 columns, and every warp group's rows of the others."""

    pipeline: Pipeline
    x: Any
    w: Any
    factors: Any
    offsets: Any


class Gathered(NamedTuple):
    """Activations that the producer's threads copy: the addresses of the first 64 columns, and which rows exist."""

    starts: Any
    used: Any


class Tiled(NamedTuple):
    """Activations that TMA copies."""

    tiles: Any
    first_row: Any


@jit()
def new_staged(w: tma.tensor_descriptor, dtype: gl.constexpr, L: gl.constexpr, GATHERS: gl.constexpr) -> Staged:
    STAGES: gl.constexpr = L.stages
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    factors = gl.allocate_shared_memory(dtype, [STAGES, L.groups * L.rows, L.step // L.run], plain)
    return Staged(
        new_pipeline(STAGES, L.groups, 130 if GATHERS else 2),
        gl.allocate_shared_memory(dtype, [STAGES * L.step // 64, L.tokens, 64], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(w.dtype, [STAGES] + w.block_shape, w.layout),  # noqa: RUF005
        factors,
        gl.allocate_shared_memory(dtype, factors.shape, plain) if L.has_zeros else factors,
    )


@jit()
def gathered(x: View, rows: gl.tensor, used: gl.tensor) -> Gathered:
    """`rows` and `used` are laid out as `cache_lines` has its rows."""
    return Gathered(address(x, 0, rows, 0) + cache_lines(rows.shape[0], 64)[1], used)


@jit()
def scale_places(L: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and the runs of a step, as the producer's threads share them out."""
    RUNS: gl.constexpr = L.step // L.run
    ACROSS: gl.constexpr = RUNS // L.vector
    layout: gl.constexpr = gl.BlockedLayout([1, L.vector], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    rows = gl.arange(0, L.groups * L.rows, gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, RUNS, gl.SliceLayout(0, layout))[None, :]


@jit()
def _load_groups(rows: gl.tuple, block: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Step number `block` of scales or zero points, from what `scale_rows` gave. Past K they are 0."""
    starts, stride, quad_stride = rows
    runs = (block * (L.step // L.run) + scale_places(L)[1]).to(gl.uint32)
    groups = runs if L.run == L.group else runs // (L.group // L.run)
    if L.swizzled:
        at = starts + (groups // 4).to(gl.int64) * quad_stride + (groups % 4).to(gl.int64)
    else:
        at = starts + groups.to(gl.int64) * stride
    return gl.load(at, mask=runs < (L.K + L.run - 1) // L.run, other=0)


@jit()
def _prefetch_groups(rows: gl.tuple, block: gl.tensor, L: gl.constexpr) -> None:
    starts, stride, quad_stride = rows
    runs = block * (L.step // L.run)
    if L.swizzled:
        runs += gl.arange(0, max(L.step // L.run // 4, 1), gl.SliceLayout(0, starts.type.layout))[None, :] * 4
    groups = (gl.minimum(runs, (L.K - 1) // L.run) // (L.group // L.run)).to(gl.int64)
    prefetch(starts + (groups // 4 * quad_stride if L.swizzled else groups * stride))


@jit()
def copy_steps(
    staged: Staged,
    step: gl.tensor,
    x: Gathered | Tiled,
    w: tma.tensor_descriptor,
    corner: gl.tuple,
    scales: gl.tuple,
    zeros: gl.tuple | None,
    span: gl.tuple,
    L: gl.constexpr,
    GATHERS: gl.constexpr,
) -> gl.tensor:
    """Returns the next step. `corner` is the weights' place but for K, and `span` the range of steps along K."""
    PIECES: gl.constexpr = L.step // 64
    BYTES: gl.constexpr = L.step // 2 * L.groups * L.rows + (0 if GATHERS else 2 * L.step * L.tokens)
    for ahead in gl.static_range(1, gl.constexpr(max(L.look, 1))):
        _prefetch_groups(scales, gl.minimum(span[0] + ahead, span[1] - 1), L)
    for block in range(span[0], span[1]):
        scale = _load_groups(scales, block, L)  # These land while it waits for the slot.
        if zeros is not None:
            zero = _load_groups(zeros, block, L)
        if L.look:
            _prefetch_groups(scales, gl.minimum(block + L.look, span[1] - 1), L)
        slot, full = producer_acquire_tma(staged.pipeline, step, BYTES)
        tma_load(w, corner + (block * staged.w.shape[-1],), full, staged.w.index(slot))  # noqa: RUF005
        for piece in gl.static_range(PIECES):
            tile, k = staged.x.index(slot * PIECES + piece), block * L.step + 64 * piece
            if GATHERS:
                inside = x.used & (cache_lines(L.tokens, 64)[1] < L.K - k) if L.K % L.step else x.used
                async_load(tile, x.starts + k, mask=inside, cache_modifier=".cg")
            else:
                tma_load(x.tiles, [x.first_row, k], full, tile)
        if GATHERS:
            async_copy.mbarrier_arrive(full, increment_count=False)
        staged.factors.index(slot).store(as_factors(scale, staged.x.dtype, gl.constexpr(L.weights)))
        if zeros is not None:
            staged.offsets.index(slot).store(as_offsets(zero, staged.x.dtype))
        producer_commit(staged.pipeline, step)
        step += 1
    return step


@jit()
def _spread(tile: gl.shared_memory_descriptor, like: gl.tensor, FIRST: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    """For each of a chunk's columns from `FIRST` on, the entry that covers it, in a tile that covers a step."""
    COVERS: gl.constexpr = L.step // tile.shape[1]
    COUNT: gl.constexpr = max(like.shape[1] // COVERS, 1)
    runs = like.reshape([like.shape[0], COUNT, like.shape[1] // COUNT])
    entries = tile.slice(FIRST // COVERS, COUNT, 1).load(gl.SliceLayout(2, runs.type.layout))
    spread = entries[:, :, None].broadcast_to(runs.shape).reshape(like.shape)
    return gl.convert_layout(spread, like.type.layout, assert_trivial=True)


@jit()
def _operand(
    staged: Staged, slot: gl.tensor, like: gl.tensor, FIRST: gl.constexpr, L: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    ROWS: gl.constexpr = L.rows
    w = staged.w.index(slot).reshape([L.groups * ROWS, staged.w.shape[-1]]).slice(GROUP * ROWS, ROWS)
    pairs = _spread(w, like, FIRST, L).to(gl.uint32)
    if L.words:
        selectors = (column_numbers(like) // 2 % 4 + 0x4440)[None, :]
        pairs = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [pairs, selectors], gl.uint32, True, 1)
    factors = _spread(staged.factors.index(slot).slice(GROUP * ROWS, ROWS), like, FIRST, L)
    if L.has_zeros:
        offsets = _spread(staged.offsets.index(slot).slice(GROUP * ROWS, ROWS), like, FIRST, L)
    else:
        offsets = as_offsets(like + 8, like.dtype)
    return dequantize(pairs, factors, offsets, gl.constexpr(L.weights))


@jit()
def multiply(
    staged: Staged, step: gl.tensor, steps: gl.tensor, L: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr
) -> gl.tuple:
    """A warp group's sums of [weight rows, the first `TOKENS`], and the next step.

    No wgmma outlasts its step, since ptxas would then wait after every one. With `L.early`, the next step's first chunk
    is dequantized before that wait.
    """
    CHUNK: gl.constexpr = L.chunk
    acc = gl.full([L.rows, TOKENS], 0.0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16]))
    like = gl.full([L.rows, CHUNK], 0.0, staged.x.dtype, gl.DotOperandLayout(0, acc.type.layout, 2))
    slot, weights, last = step, like, step + steps - 1
    if L.early:
        slot = consumer_wait(staged.pipeline, step)
        weights = _operand(staged, slot, like, 0, L, GROUP)
    gl.assume(steps > 0)
    for _step in range(steps):
        if not L.early:
            slot = consumer_wait(staged.pipeline, step)
        for first in gl.static_range(0, gl.constexpr(L.step), CHUNK):
            if first > 0 or not L.early:
                weights = _operand(staged, slot, like, first, L, GROUP)
            x = staged.x.index(slot * (L.step // 64) + first // 64).slice(0, TOKENS).slice(first % 64, CHUNK, 1)
            acc = hopper.warpgroup_mma(weights, x.permute((1, 0)), acc, is_async=True)
            if first > 0 and (L.early or first + CHUNK < L.step):
                acc = hopper.warpgroup_mma_wait(1, deps=[acc])
        if L.early:
            slot = consumer_wait(staged.pipeline, gl.minimum(step + 1, last))
            weights = _operand(staged, slot, like, 0, L, GROUP)
            # Otherwise ptxas waits first, and dequantizes into the registers that the wgmma has given back.
            weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, False, 2)
            hold(staged.pipeline, step)
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        consumer_release(staged.pipeline, step)
        step += 1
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
        low, high = gl.convert_layout(low, layout, assert_trivial=True), gl.convert_layout(high, layout, True)
        return in_pieces(low) + in_pieces(high)


@jit()
def store_piece(first: gl.tensor, stride: gl.tensor, values: gl.tensor, count: gl.tensor, width: gl.tensor) -> None:
    """As it lies, a piece has 8 neighbours in a row. That is a whole sector of float32, and will do for a few tokens."""
    result = values.to(first.dtype.element_ty)
    if result.dtype != gl.float32 and values.shape[0] >= 32:
        result = for_storing(result)
    store_rows(first, stride, result, count, width)
