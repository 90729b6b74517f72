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
    scale_places,
    store_piece,
    token_places,
)
from tokenspeed_kernel.ops.gemm.triton.dequant import scale_rows
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.gather import gather
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection, activated, scale_row, source_rows, weight_rows
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, read_tile
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.sm90.gathering import for_gathering
from tokenspeed_kernel.ops.sm90.language import described, hopper, tiles_of, tma
from tokenspeed_kernel.ops.sm90.work_queue import WorkQueue, new_work_queue, number, post, read
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, pdl_start, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def _copy(
    staged: Staged,
    queue: WorkQueue,
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    schedule: gl.tuple,
    EXPERT_STRIDE: gl.constexpr,
    F: gl.constexpr,
    L: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = L.rows if F.gated else 2 * L.rows
    ACROSS: gl.constexpr = (F.N + WIDTH - 1) // WIDTH
    table, tokens, items = schedule
    step, posted, zero = 0, 0, 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        expert, row, count = read_tile(table, item // ACROSS)
        n = item % ACROSS * WIDTH
        if count > 0:
            rows, half = weight_rows(n, scale_places(L)[0], F)
            if L.weights == "int4":
                rows = scale_row(rows, half, F)
            at_scales = scale_rows(scales + expert.to(gl.int64) * EXPERT_STRIDE, L.scale_row_stride, 1, rows, False)
            at_zeros = None if zeros is None else (address(zeros, expert, rows, 0), 1, 4)
            if L.copy == "tma":
                source = Tiled(x, row)
            else:
                own = token_places(L)[0]
                source = gathered(x, source_rows(row + own, own < count, tokens, F), own < count, L)
            post(queue, posted, (expert, row, count, n // 32))
            corner = (expert, n // 8, zero, zero) if F.gated else (expert, n)
            span = zero, zero + (L.K + L.step - 1) // L.step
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
    steps = gl.to_tensor((L.K + L.step - 1) // L.step)
    sums, step = multiply(staged, step, steps, (L.K - 1) % L.step + 1, L, GROUP, TOKENS)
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


@jit(varying=("items",))
def _project_mixed_kernel(
    x: View | tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: View | None,
    factors: View | None,
    bias: View | None,
    out: gl.tensor,
    table: gl.tensor,
    tokens: gl.tensor,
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
            (_copy, (staged, queue, x, w, scales, zeros, (table, tokens, items), EXPERT_STRIDE, F, L)),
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
    """As the portable `project`, for sorted rows."""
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
        *(out, schedule.table, schedule.tokens, items, layer.activation.numbers, scales.stride(0), form, loop),
        num_warps=4,
        maxnreg=t.registers,
        **chain.next(),
    )
    return out
