"""One projection of every expert, for sorted rows and block FP8 on both sides, with one program for each SM.

A tile is 128 rows by two pieces of 128 weight rows. For gate and up these are the same columns of each, so a thread has
both halves of an activation, and a tile makes one whole block of the FP8 result.
"""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.ops.gemm.gluon.sweep import Scales, Staged, copy_tile, multiply_tile, new_staged, pass_tile
from tokenspeed_kernel.ops.gemm.gluon.tiling import LARGEST
from tokenspeed_kernel.ops.hopper_support.language import (
    GROUP_ROWS,
    column_numbers,
    hopper,
    row_numbers,
    store_rows,
    tiles_of,
    tma,
    zero_sums,
)
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, read_tile
from tokenspeed_kernel.ops.moe.triton.tile import Projection, source_rows
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude, scale_for
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, pdl_start, tl, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _pieces(item: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """An item's tile of rows, and the first weight row of each piece. Neighbours share their rows or their expert."""
    WIDTH: gl.constexpr = 128 if F.gated else 256
    across = (F.N + WIDTH - 1) // WIDTH
    left = item % across * WIDTH
    return item // across, left, left + (F.N if F.gated else 128)


@jit()
def _copy(
    staged: Staged,
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    table: gl.tensor,
    items: gl.tensor,
    F: gl.constexpr,
    T: gl.constexpr,
) -> None:
    step = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile, left, right = _pieces(item, F)
        expert, row, count = read_tile(table, tile)
        if count > 0:
            step = copy_tile(staged, step, x, w, (row, expert, left, right), F.K, T)


@jit()
def _with_bias(sums: gl.tensor, bias: View | None, expert: gl.tensor, first: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if bias is not None:
        rows = gl.minimum(first + column_numbers(sums), F.N * (2 if F.gated else 1) - 1)
        sums += gl.load(address(bias, 0, expert, rows)).to(gl.float32)[None, :]
    return sums


@jit()
def _activate(gate: gl.tensor, up: gl.tensor, activation: gl.tuple) -> gl.tensor:
    alpha, limit, beta = activation
    gate = gl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate / (1 + gl.exp(-alpha * gate)) * (up + beta)


@jit()
def _store(out: gl.tensor, values: gl.tensor, row: gl.tensor, count: gl.tensor, n: gl.tensor, F: gl.constexpr) -> None:
    RUN: gl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    wide: gl.constexpr = gl.BlockedLayout([1, RUN], [RUN // 4, 128 // RUN], [4, 1], [1, 0])
    result = gl.convert_layout(values.to(out.dtype.element_ty), wide)
    store_rows(out + row.to(gl.int64) * F.N + n, F.N, result, count, F.N - n if F.N % 128 else None)


@jit()
def _multiply(
    staged: Staged,
    operands: gl.tuple,
    bias: View | None,
    out_scales: gl.tensor | None,
    F: gl.constexpr,
    T: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    x_scales, w_scales, out, table, tokens, items, activation = operands
    BLOCKS: gl.constexpr = (F.N + 127) // 128
    own, step = row_numbers(zero_sums(128, 32)), 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile, n, right_n = _pieces(item, F)
        expert, row, count = read_tile(table, tile)
        if count > 64 * GROUP:
            row, count = row + 64 * GROUP, count - 64 * GROUP
            # Rows past the count and columns past the end are not stored, so any scale does for them.
            rows = row + gl.minimum(own, count - 1)
            scales = Scales(
                x_scales + source_rows(rows, own >= 0, tokens, F).to(gl.int64) * ((F.K + 127) // 128),
                address(w_scales, expert, n // 128, 0),
                address(w_scales, expert, n // 128 + BLOCKS if F.gated else gl.minimum(right_n // 128, BLOCKS - 1), 0),
                1,
                1,
            )
            left, right, step = multiply_tile(staged, step, scales, F.K, T, GROUP)
            left = _with_bias(left, bias, expert, n, F)
            if out_scales is not None:
                values = _activate(left, _with_bias(right, bias, expert, right_n, F), activation)
                if F.N % 128:
                    values = gl.where(column_numbers(values)[None, :] < F.N - n, values, 0.0)
                scale, _ = scale_for(gl.max(finite_magnitude(values), 1), 448.0, False)
                gl.store(out_scales + (row + own).to(gl.int64) * BLOCKS + n // 128, scale, mask=own < count)
                _store(out, values * (1 / scale)[:, None], row, count, n, F)
            else:
                _store(out, left, row, count, n, F)
                if F.N > 128 and right_n < F.N:  # Triton 3.6 aborts on a branch that it finds to be dead later.
                    _store(out, _with_bias(right, bias, expert, right_n, F), row, count, right_n, F)
        elif count > 0:
            step = pass_tile(staged, step, F.K)


@jit(varying=("items",))
def _project_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    x_scales: gl.tensor,
    w_scales: View,
    bias: View | None,
    out: gl.tensor,
    out_scales: gl.tensor | None,
    table: gl.tensor,
    tokens: gl.tensor,
    items: gl.tensor,
    activation: gl.tuple,
    F: gl.constexpr,
    T: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    staged = new_staged(x, w, T, STAGES)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    operands = x_scales, w_scales, out, table, tokens, items, activation
    gl.warp_specialize(
        [
            (_multiply, (staged, operands, bias, out_scales, F, T, 0)),
            (_multiply, (staged, operands, bias, out_scales, F, T, 1)),
            (_copy, (staged, x, w, table, items, F, T)),
        ],
        [4, 1],
        [240, 24],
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
    """As the portable `project_fp8`, but x has its rows sorted already. For gate and up, its scales are by token."""
    assert p.scales is not None
    form, platform = p.form, chain.platform
    out = x.new_empty((len(x), form.N), dtype=x.dtype if form.gated else dtype)
    out_scales = x.new_empty((len(x), ceil_div(form.N, 128)), dtype=torch.float32) if form.gated else None
    items = schedule.tiles * ceil_div(form.N, 128 if form.gated else 256)
    _project_kernel[(min(items, platform.sm_count),)](
        *(tiles_of(x, GROUP_ROWS, 128), tiles_of(p.weight, 1, 128, 128), x_scales, view(p.scales)),
        *(None if p.bias is None else view(p.bias), out, out_scales, schedule.table, schedule.tokens, items),
        *(tuple(map(float, attrs.astuple(layer.activation))), form, LARGEST, LARGEST.stages(platform)),
        num_warps=4,
        **chain.next(),
    )
    return out, out_scales
