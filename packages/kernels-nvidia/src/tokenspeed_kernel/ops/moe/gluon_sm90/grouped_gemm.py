"""The grouped GEMM of one projection, for sorted rows in block FP8 or 16 bits, with one program for each SM.

A tile is 128 rows by two pieces of 128 weight rows. For gate and up these are the same columns of each, so a thread has
both halves of an activation, and a tile makes one whole block of an FP8 result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.gluon_sm90.configs import LARGEST
from tokenspeed_kernel.ops.gemm.gluon_sm90.mainloop import (
    Staged,
    accumulate_tile,
    copy_scales,
    copy_step,
    hand_over,
    multiply_tile,
    new_staged,
    pass_tile,
)
from tokenspeed_kernel.ops.moe.gluon_sm90.quantize import block_scale
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection, source_rows
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, read_tile
from tokenspeed_kernel.ops.sm90.language import (
    GROUP_ROWS,
    async_load,
    cache_lines,
    column_numbers,
    for_storing,
    hopper,
    lanes,
    reciprocal,
    row_numbers,
    store_rows,
    tiles_of,
    tma,
)
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, pdl_start, tl, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class _Gating(NamedTuple):
    alpha: float
    limit: float
    beta: float
    is_clipped: bool


@jit()
def _token_rows(x: View, tokens: gl.tensor, row: gl.tensor, count: gl.tensor, STEP: gl.constexpr) -> gl.tuple:
    """The first step's addresses for 64 sorted rows, and which of them are among the first `count`."""
    rows, columns = cache_lines(64, STEP)
    return address(x, 0, gl.load(tokens + row + rows, mask=rows < count, other=0), 0) + columns, rows < count


@jit()
def _scale_sources(x_scales: gl.tensor, w_scales: View, tokens: gl.tensor, tile: gl.tuple, F: gl.constexpr) -> gl.tuple:
    """Rows past the count and columns past the end are not stored, so any scale does for them."""
    expert, row, count, n = tile
    BLOCKS: gl.constexpr = (F.N + 127) // 128
    own, across = lanes(64), (F.K + 127) // 128
    upper = source_rows(row + gl.minimum(own, count - 1), own >= 0, tokens, F).to(gl.int64)
    lower = source_rows(row + gl.minimum(own + 64, count - 1), own >= 0, tokens, F).to(gl.int64)
    blocks = n // 128 + BLOCKS * lanes(2) if F.gated else gl.minimum(n // 128 + lanes(2), BLOCKS - 1)
    return x_scales + upper * across, x_scales + lower * across, address(w_scales, expert, blocks, 0)


@jit()
def _copy(
    staged: Staged,
    queue: WorkQueue,
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    x_scales: gl.tensor | None,
    w_scales: View | None,
    schedule: gl.tuple,
    F: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Hopper's TMA reads only rows that lie evenly apart, so for gate and up the threads gather the tokens."""
    STEP: gl.constexpr = w.block_shape[2]
    WIDTH: gl.constexpr = 128 if F.gated else 256
    table, tokens, items = schedule
    step, posted, across = 0, 0, (F.N + WIDTH - 1) // WIDTH
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        # Neighbours share their rows or their expert.
        expert, row, count = read_tile(table, item // across)
        n = item % across * WIDTH
        if count > 0:
            if F.gated:
                upper, upper_used = _token_rows(x, tokens, row, count, STEP)
                lower, lower_used = _token_rows(x, tokens, row + 64, count - 64, STEP)
            if x_scales is not None and w_scales is not None:
                scales = _scale_sources(x_scales, w_scales, tokens, (expert, row, count, n), F)
            post(queue, posted, (expert, row, count, n // 128))
            for k in range(0, F.K, STEP):
                if F.gated:
                    slot = copy_step(staged, step, None, w, (row, expert, n, n + F.N), k, T)
                    inside = k + cache_lines(64, STEP)[1] < F.K if F.K % STEP else True
                    async_load(staged.a.index(2 * slot), upper + k, mask=upper_used & inside, cache_modifier=".cg")
                    async_load(staged.a.index(2 * slot + 1), lower + k, mask=lower_used & inside, cache_modifier=".cg")
                else:
                    slot = copy_step(staged, step, x, w, (row, expert, n, n + 128), k, T)
                if x_scales is not None and w_scales is not None:
                    copy_scales(staged, slot, scales, (k // 128, k // 128 * w_scales.column_stride), T)
                hand_over(staged, slot)
                step += 1
            posted += 1
    post(queue, posted, (0,))


@jit()
def _with_bias(acc: gl.tensor, bias: View | None, expert: gl.tensor, first: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if bias is not None:
        rows = gl.minimum(first + column_numbers(acc), F.N * (2 if F.gated else 1) - 1)
        acc += gl.load(address(bias, 0, expert, rows)).to(gl.float32)[None, :]
    return acc


@jit()
def _activate(gate: gl.tensor, up: gl.tensor, A: gl.constexpr) -> gl.tensor:
    """No MMA overlaps it, so it is compiled for its numbers, and divides by a reciprocal."""
    if A.is_clipped:
        gate = gl.minimum(gate, A.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -A.limit, A.limit, propagate_nan=tl.PropagateNan.ALL)
    if A.beta != 0:
        up += A.beta
    return gate * reciprocal(1 + gl.exp2(gate * (A.alpha * -1.4426950408889634))) * up


@jit()
def _quantize(
    values: gl.tensor, scales: gl.tensor, row: gl.tensor, count: gl.tensor, n: gl.tensor, F: gl.constexpr
) -> gl.tensor:
    """Store each row's scale for this block, and divide by it."""
    if F.N % 128:
        values = gl.where(column_numbers(values)[None, :] < F.N - n, values, 0.0)
    own, scale = row_numbers(values), block_scale(values)
    gl.store(scales + (row + own).to(gl.int64) * ((F.N + 127) // 128) + n // 128, scale, mask=own < count)
    return values * (1 / scale)[:, None]


@jit()
def _store(out: gl.tensor, values: gl.tensor, row: gl.tensor, count: gl.tensor, n: gl.tensor, F: gl.constexpr) -> None:
    result = for_storing(values.to(out.dtype.element_ty))
    store_rows(out + row.to(gl.int64) * F.N + n, F.N, result, count, F.N - n if F.N % 128 else None)


@jit()
def _multiply(
    staged: Staged,
    queue: WorkQueue,
    out: gl.tensor,
    out_scales: gl.tensor | None,
    bias: View | None,
    A: gl.constexpr,
    F: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    item, step = 0, 0
    posted = read(queue, item)
    while number(posted, 2) > 0:
        expert, n = number(posted, 0), 128 * number(posted, 3)
        row, count = number(posted, 1) + 64 * GROUP, number(posted, 2) - 64 * GROUP
        if GROUP == 0 or count > 0:
            if staged.a.dtype.is_fp8():
                left, right, step = multiply_tile(staged, step, F.K, GROUP, SCALED=True, EARLY=True)
            else:
                left, right, step = accumulate_tile(staged, step, F.K, GROUP)
            left = _with_bias(left, bias, expert, n, F)
            if F.gated:
                values = _activate(left, _with_bias(right, bias, expert, n + F.N, F), A)
                if out_scales is not None:
                    values = _quantize(values, out_scales, row, count, n, F)
                _store(out, values, row, count, n, F)
            else:
                _store(out, left, row, count, n, F)
                if F.N > 128 and n + 128 < F.N:  # Triton 3.6 aborts on a branch that it finds to be dead later.
                    _store(out, _with_bias(right, bias, expert, n + 128, F), row, count, n + 128, F)
        else:
            step = pass_tile(staged, step, F.K)
        item += 1
        posted = read(queue, item)


@jit(varying=("items",))
def _project_kernel(
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    x_scales: gl.tensor | None,
    w_scales: View | None,
    bias: View | None,
    out: gl.tensor,
    out_scales: gl.tensor | None,
    table: gl.tensor,
    tokens: gl.tensor,
    items: gl.tensor,
    A: gl.constexpr,
    F: gl.constexpr,
    T: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    staged, queue = new_staged(w, T, STAGES, 128), new_work_queue(2)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    gl.warp_specialize(
        [
            (_multiply, (staged, queue, out, out_scales, bias, A, F, 0)),
            (_multiply, (staged, queue, out, out_scales, bias, A, F, 1)),
            (_copy, (staged, queue, x, w, x_scales, w_scales, (table, tokens, items), F, T)),
        ],
        [4, 4],
        [224, 56],
    )


def project(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    p: Projection,
    layer: Layer,
    schedule: Schedule,
    dtype: torch.dtype,
    chain: Chain,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As the portable `project_fp8`, for FP8 with `x_scales` and for 16 bits without."""
    form, platform, step = p.form, chain.platform, 128 // x.itemsize
    out = x.new_empty((len(schedule.index), form.N), dtype=x.dtype if form.gated else dtype)
    quantizes = form.gated and x_scales is not None
    out_scales = x.new_empty((len(out), ceil_div(form.N, 128)), dtype=torch.float32) if quantizes else None
    items = schedule.tiles * ceil_div(form.N, 128 if form.gated else 256)
    alpha, limit, beta = layer.activation.numbers
    _project_kernel[(min(items, platform.sm_count),)](
        *(view(x) if form.gated else tiles_of(x, GROUP_ROWS, step), tiles_of(p.weight, 1, 128, step), x_scales),
        *(None if each is None else view(each) for each in (p.scales, p.bias)),
        *(out, out_scales, schedule.table, schedule.tokens, items),
        _Gating(alpha, limit, beta, limit < math.inf) if form.gated else None,
        *(form, LARGEST, LARGEST.stages(platform)),
        num_warps=4,
        **chain.next(),
    )
    return out, out_scales
