"""The grouped GEMM of one projection of 4-bit experts, on the mainloop of `mm`. Its programs stay on their SMs."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import Tile, loop_for
from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_mainloop import (
    Staged,
    Tiled,
    copy_steps,
    gathered,
    in_pieces,
    multiply,
    new_staged,
    prefetch_scales,
    scale_places,
    store_piece,
    token_places,
)
from tokenspeed_kernel.ops.gemm.triton.dequant import scale_rows
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.gather import gather
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection, activated, scale_row, source_rows, weight_rows
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, find_tile
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.sm90.gathering import for_gathering
from tokenspeed_kernel.ops.sm90.language import described, hopper, lanes, tiles_of, tma
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, pdl_start, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _rows_of_scales(first_column: gl.tensor, places: gl.tensor, F: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    rows, half = weight_rows(first_column, places, F)
    return scale_row(rows, half, F) if L.weights == "int4" else rows


@jit()
def _copy(
    staged: Staged,
    queue: WorkQueue,
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    ids: View,
    index: gl.tensor | None,
    table: gl.tensor | None,
    tokens: gl.tensor | None,
    first_expert: gl.tensor,
    items: gl.tensor,
    EXPERT_STRIDE: gl.constexpr,
    F: gl.constexpr,
    L: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = 2 * L.rows // (2 if F.gated else 1)
    ACROSS: gl.constexpr = (F.N + WIDTH - 1) // WIDTH
    STEPS: gl.constexpr = (L.K + L.step - 1) // L.step
    step, posted = 0, 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        expert, row, count = find_tile(item // ACROSS, ids, index, table, first_expert, F.experts, F.top_k)
        n = item % ACROSS * WIDTH
        if count > 0:
            own_scales, span = scales + expert.to(gl.int64) * EXPERT_STRIDE, (n * 0, n * 0 + STEPS)
            rows = _rows_of_scales(n, lanes(2 * L.rows), F, L)
            prefetch_scales(scale_rows(own_scales, L.scale_row_stride, 1, rows, False), span, L)
            rows = _rows_of_scales(n, scale_places(L)[0], F, L)
            at_scales = scale_rows(own_scales, L.scale_row_stride, 1, rows, False)
            at_zeros = (
                None if zeros is None else scale_rows(address(zeros, expert, 0, 0), zeros.row_stride, 1, rows, False)
            )
            if L.copy != "tma":
                own = token_places(L)[0]
                source = gathered(x, source_rows(row + own, own < count, tokens, F), own < count, L)
            else:
                source = Tiled(x, row)
            post(queue, posted, (expert, row, count, n // 32))
            corner = (expert, n // 8, n * 0, n * 0) if F.gated else (expert, n)
            step = copy_steps(staged, step, source, w, corner, at_scales, at_zeros, span, L)
            posted += 1
    post(queue, posted, (0,))


@jit()
def _tile(
    staged: Staged,
    step: gl.tensor,
    posted: gl.tensor,
    out: gl.tensor,
    factors: View | None,
    bias: View | None,
    activation: gl.tuple,
    F: gl.constexpr,
    L: gl.constexpr,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
) -> gl.tensor:
    """Multiply and store a tile that has no more rows than `TOKENS`. Returns the next step."""
    expert, row, count = number(posted, 0), number(posted, 1), number(posted, 2)
    n = 32 * number(posted, 3) + GROUP * L.rows // (2 if F.gated else 1)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    rows, half = weight_rows(n, gl.arange(0, L.rows, gl.SliceLayout(1, layout))[:, None], F)
    # These loads hide behind the mainloop.
    factor = 1.0 if factors is None else gl.load(address(factors, 0, expert, half))
    offset = 0.0 if bias is None else gl.load(address(bias, 0, expert, rows))
    sums, step = multiply(
        staged, step, gl.to_tensor((L.K + L.step - 1) // L.step), (L.K - 1) % L.step + 1, L, GROUP, TOKENS
    )
    pieces = in_pieces(sums * factor + gl.cast(offset, gl.float32))
    for piece in gl.static_range(len(pieces)):
        done = piece * pieces[0].shape[0]
        if done < count:
            values = activated(pieces[piece], None, expert, rows, activation, F)
            store_piece(out + (row + done).to(gl.int64) * F.N + n, F.N, values, count - done, F.N - n)
    return step


@jit()
def _multiply(
    staged: Staged,
    queue: WorkQueue,
    out: gl.tensor,
    factors: View | None,
    bias: View | None,
    activation: gl.tuple,
    F: gl.constexpr,
    L: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """An expert's last tile often has few rows, which a narrower wgmma multiplies sooner."""
    item, step = 0, 0
    posted = read(queue, item)
    while number(posted, 2) > 0:
        if L.tokens > 32 and number(posted, 2) <= 32:
            step = _tile(staged, step, posted, out, factors, bias, activation, F, L, GROUP, 32)
        else:
            step = _tile(staged, step, posted, out, factors, bias, activation, F, L, GROUP, L.tokens)
        item += 1
        posted = read(queue, item)


@jit(varying=("first_expert", "items"))
def _project_mixed_kernel(
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    factors: View | None,
    bias: View | None,
    out: gl.tensor,
    ids: View,
    index: gl.tensor | None,
    table: gl.tensor | None,
    tokens: gl.tensor | None,
    first_expert: gl.tensor,
    items: gl.tensor,
    activation: gl.tuple,
    EXPERT_STRIDE: gl.constexpr,
    F: gl.constexpr,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    staged, queue = new_staged(w, out.dtype.element_ty, L), new_work_queue(2)
    hopper.fence_async_shared()
    if PDL:
        pdl_start()
    gl.warp_specialize(
        [
            (_multiply, (staged, queue, out, factors, bias, activation, F, L, 0)),
            (_multiply, (staged, queue, out, factors, bias, activation, F, L, 1)),
            (
                _copy,
                (
                    staged,
                    queue,
                    x,
                    w,
                    scales,
                    zeros,
                    ids,
                    index,
                    table,
                    tokens,
                    first_expert,
                    items,
                    EXPERT_STRIDE,
                    F,
                    L,
                ),
            ),
        ],
        [4, 4],
        [L.consumer_registers, L.producer_registers],
    )


def _weight_tiles(p: Projection, t: Tile) -> Any:
    """TMA brings gate and up rows alternating in eights, as `weight_rows` has them, however they are stored."""
    codes, height = t.codes(p.weight), 2 * t.rows
    width = t.step // 2 // codes.itemsize
    if not p.form.gated:
        return tiles_of(codes, 1, height, width)
    expert, row, _ = codes.stride()
    column, half = (2 * row, row) if p.form.interleaved else (row, p.form.N * row)
    shape = len(codes), p.form.N // 8, 2, 8, codes.shape[2]
    return described(codes, shape, (expert, 8 * column, half, column, 1), (1, height // 16, 2, 8, width))


def project(x: torch.Tensor, p: Projection, layer: Layer, schedule: Schedule, t: Tile, chain: Chain) -> torch.Tensor:
    """As the portable `project`."""
    assert p.scales is not None
    form, first, name = p.form, p.form.activation is not None, layer.weight_dtype
    if p.order is not None:
        x = gather(x, p.order, layer, schedule, chain, by_token=first, prepared=False)
    scales, group = (p.scales, form.group) if name == "int4" else (p.scales.view(torch.uint8), FORMATS[name].block)
    loop = loop_for(
        t, name, form.K, group, scales, chain.platform, has_zeros=p.zeros is not None, gathers=form.by_token
    )
    out = x.new_empty((len(schedule.index), form.N))
    items = schedule.tiles * ceil_div(form.N * (1 + form.gated), 2 * t.rows)
    _project_mixed_kernel[(t.programs(items, chain.platform),)](
        *(view(for_gathering(x)) if loop.copy != "tma" else tiles_of(x, t.tokens, t.step), _weight_tiles(p, t), scales),
        *(None if each is None else view(each) for each in (p.zeros, p.factors, p.bias)),
        *(out, schedule.ids, schedule.index if first else None, schedule.table, schedule.tokens, layer.first_expert),
        *(items, layer.activation.numbers, scales.stride(0), form, loop),
        num_warps=4,
        maxnreg=t.registers,
        **chain.next(),
    )
    return out
