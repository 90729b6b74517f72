"""The mainloop for 16-bit activations and 4-bit weights, which are wgmma's first operand, in registers.

A thread holds that operand's columns in pairs of neighbours, and a byte of the weights is such a pair. So it reads its
own bytes from shared memory, and neither the weights nor the activations need another order than they have. Each step
is dequantized while the one before is multiplied. The scales are loaded a step before that, straight into registers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.gemm.triton.dequant import _dequantize_e2m1, dequantize_ue8m0, dequantize_e4m3
from tokenspeed_kernel.ops.gemm.triton.scaled import _dequantize_int4 as dequantize_int4
from tokenspeed_kernel.ops.sm90.language import hopper, tma, tma_load
from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    hold,
    new_pipeline,
    producer_acquire_tma,
)
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Form(NamedTuple):
    """What a compiled loop is specific to."""

    weights: str  # "int4", "mxfp4" or "nvfp4"
    group: int  # the columns that share a scale
    ptx: int


class Staged(NamedTuple):
    """Shared memory. A slot has 64 columns: of the activations, and of each warp group's rows of weights."""

    pipeline: Pipeline
    x: Any
    w: Any


class Groups(NamedTuple):
    """Pointers to the rows of scales or zero points. Entry g lies at `g // 4 * quad_stride + g % 4 * stride`."""

    starts: Any
    stride: Any
    quad_stride: Any


@jit()
def new_staged(x: tma.tensor_descriptor, w: tma.tensor_descriptor, STAGES: gl.constexpr) -> Staged:
    return Staged(
        new_pipeline(STAGES, 2),
        gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], 64], x.layout),
        gl.allocate_shared_memory(w.dtype, [2 * STAGES, w.block_shape[0], 32], w.layout),
    )


@jit()
def copy_step(
    staged: Staged,
    step: gl.tensor,
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
) -> None:
    ROWS: gl.constexpr = staged.w.shape[1]
    slot, full = producer_acquire_tma(staged.pipeline, step, 128 * staged.x.shape[1] + 64 * ROWS)
    tma_load(x, [m, k], full, staged.x.index(slot))
    for group in gl.static_range(2):
        tma_load(w, [n + group * ROWS, k // 2], full, staged.w.index(2 * slot + group))


@jit()
def zero_sums(staged: Staged) -> gl.tensor:
    """A warp group's accumulator: [weight rows, tokens]."""
    TOKENS: gl.constexpr = staged.x.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    return gl.full([staged.w.shape[1], TOKENS], 0.0, gl.float32, layout)


@jit()
def _operand(staged: Staged) -> gl.tensor:
    """Only its layout is used."""
    return gl.full([staged.w.shape[1], 64], 0, gl.int16, gl.DotOperandLayout(0, zero_sums(staged).type.layout, 2))


@jit()
def _in_runs(tile: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """A step's columns, in runs that no group's edge can cross."""
    RUN: gl.constexpr = min(F.group & -F.group, 64)
    return tile.reshape([tile.shape[0], 64 // RUN, RUN])


@jit()
def scale_places(staged: Staged, F: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the first column of each run, in the threads that need its scale."""
    runs = _in_runs(_operand(staged), F)
    layout: gl.constexpr = gl.SliceLayout(2, runs.type.layout)
    rows = gl.arange(0, runs.shape[0], gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, runs.shape[1], gl.SliceLayout(0, layout))[None, :] * runs.shape[2]


@jit()
def _load_groups(staged: Staged, rows: Groups, k: gl.tensor, K: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Past K they repeat the last group. TMA fills both operands with zeros there."""
    group = gl.minimum(k + scale_places(staged, F)[1], K - 1).to(gl.uint32) // F.group
    return gl.load(rows.starts + (group // 4).to(gl.int64) * rows.quad_stride + (group % 4).to(gl.int64) * rows.stride)


@jit()
def _load_factors(
    staged: Staged, scales: Groups, zeros: Groups | None, k: gl.tensor, K: gl.tensor, F: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    scale = _load_groups(staged, scales, k, K, F)
    if zeros is None:
        return scale, gl.full(scale.shape, 8, gl.int8, scale.type.layout)
    else:
        return scale, _load_groups(staged, zeros, k, K, F)


@jit()
def _dequantize(staged: Staged, tile: gl.tensor, factors: gl.tuple, F: gl.constexpr) -> gl.tensor:
    like = _operand(staged)
    pairs = staged.w.index(tile).load(like.reshape([like.shape[0], 32, 2]).split()[0].type.layout).to(gl.uint16)
    codes = gl.convert_layout(gl.join(pairs, pairs >> 4).reshape(like.shape), like.type.layout, assert_trivial=True)
    codes = _in_runs(codes, F)
    scale, zero = factors
    PTX: gl.constexpr = F.ptx
    if F.weights == "int4":
        values = dequantize_int4(codes, scale.to(gl.float32).to(staged.x.dtype)[:, :, None], zero[:, :, None], 0, PTX)
    else:
        scale = dequantize_e4m3(scale, gl.bfloat16, PTX) if F.weights == "nvfp4" else dequantize_ue8m0(scale)
        values = _dequantize_e2m1(codes, scale[:, :, None], 0, PTX)
    return gl.convert_layout(values.reshape(like.shape), like.type.layout, assert_trivial=True)


@jit()
def multiply(
    staged: Staged,
    step: gl.tensor,
    scales: Groups,
    zeros: Groups | None,
    span: gl.tuple,
    F: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """A warp group's accumulator, and the next step. `span` is the first column, a later end, and K."""
    start, end, K = span
    acc, slot = zero_sums(staged), consumer_wait(staged.pipeline, step)
    weights = _dequantize(staged, 2 * slot + GROUP, _load_factors(staged, scales, zeros, start, K, F), F)
    factors = _load_factors(staged, scales, zeros, start + 64, K, F)
    for k in range(start + 64, end, 64):
        pending = hopper.warpgroup_mma(weights, staged.x.index(slot).permute((1, 0)), acc, is_async=True)
        slot = consumer_wait(staged.pipeline, step + 1)
        following = _dequantize(staged, 2 * slot + GROUP, factors, F)
        factors = _load_factors(staged, scales, zeros, k + 64, K, F)
        # Otherwise ptxas waits first, and dequantizes into the registers that the wgmma has given back.
        following = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [following], following.dtype, False, 2)
        hold(staged.pipeline, step)
        acc, _ = hopper.warpgroup_mma_wait(0, deps=[pending, weights])
        weights = following
        consumer_release(staged.pipeline, step)
        step += 1
    pending = hopper.warpgroup_mma(weights, staged.x.index(slot).permute((1, 0)), acc, is_async=True)
    acc, _ = hopper.warpgroup_mma_wait(0, deps=[pending, weights])
    consumer_release(staged.pipeline, step)
    return acc, step + 1
