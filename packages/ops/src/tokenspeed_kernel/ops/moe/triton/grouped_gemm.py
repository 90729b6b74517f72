"""The grouped GEMMs: one projection of every expert, for the rows that were routed to it.

`project` takes activations that are not quantized, and dequantizes narrow weights in registers. A decode tile has one
token, and a matrix instruction has room for eight. The spare room can hold further slices of K, each against its own
copy of the tile's weight rows. The results of matching slices are summed and the rest dropped. That spreads the few
weights of a decode step over more warps, with no second launch.

`project_fp8` runs on the FP8 tensor cores, for sorted rows and FP8 in blocks of 128 on both sides. The weights are
e4m3fn, and the activations have the GPU's own FP8 type.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.triton.configs import Tile
from tokenspeed_kernel.ops.gemm.triton.dequant import PackedRows, Prepared, for_wgmma, prepare, wgmma_source
from tokenspeed_kernel.ops.gemm.triton.mainloop import (
    Activations,
    load_activations,
    load_weights,
    mainloop_block_fp8,
    mainloop_dense,
    mainloop_microscaled,
)
from tokenspeed_kernel.ops.gemm.triton.scaled import Rows, mainloop_scaled
from tokenspeed_kernel.ops.moe.layer import Layer, scales_of
from tokenspeed_kernel.ops.moe.triton.gather import gather
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, find_tile, read_tile
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude, scale_for
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, ptx_version, tl, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_product, for_rounding, operand, regained
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options


class Form(NamedTuple):
    """What a compiled projection is specific to."""

    activation: str | None  # None for down
    gated: bool  # its rows are gate and up
    interleaved: bool
    N: int  # the columns of the result
    K: int  # as stored
    experts: int
    top_k: int
    height: int  # of a block of FP8 or integer weights that share a scale, or -1 for all
    group: int  # and its width
    by_token: bool  # the input has a row for each token, or else for each routed row
    prepared: bool = False  # the result is written as `dequant.prepare` would leave it


class Projection(NamedTuple):
    """One projection of this rank's experts, which are the first axis of each tensor."""

    form: Form
    weight: torch.Tensor
    scales: torch.Tensor | None
    factors: torch.Tensor | None  # NVFP4's second scale: for gate and for up, or for down
    bias: torch.Tensor | None
    zeros: torch.Tensor | None
    order: torch.Tensor | None

    @classmethod
    def of(cls, w: Any, layer: Layer, name: str) -> Projection:
        (parts, N, K), scaling, scales = layer.sizes(name), layer.scaling(name), scales_of(w, name)
        experts, first, gated = layer.local_experts, name == "w13", parts == 2
        if scales is not None and scales.ndim < 3:
            scales = scales[:, None, None].expand(-1, parts, 1) if scales.ndim == 1 else scales[:, :, None]
        return cls(
            Form(
                activation=layer.activation.function if first else None,
                gated=gated,
                interleaved=gated and layer.interleaved,
                N=N,
                K=scaling.order or K,
                experts=experts,
                top_k=layer.routing.top_k,
                height=scaling.block[0],
                group=scaling.block[1],
                by_token=first and not scaling.order,
            ),
            weight=getattr(w, f"{name}_weight"),
            scales=scales,
            factors=getattr(w, f"{name}_weight_scale_2").reshape(experts, -1)
            if layer.weight_dtype == "nvfp4"
            else None,
            bias=getattr(w, f"{name}_weight_bias", None),
            zeros=getattr(w, f"{name}_weight_zero_point") if scaling.zeros else None,
            order=getattr(w, f"{name}_weight_order") if scaling.order else None,
        )


@jit()
def source_rows(rows: tl.tensor, used: tl.tensor, tokens: tl.tensor | None, F: tl.constexpr) -> tl.tensor:
    """The rows of the input that routed rows read: their tokens', or their own."""
    if not F.by_token:
        return rows
    elif tokens is None:
        return rows // F.top_k
    else:
        return tl.load(tokens + rows, mask=used, other=0)


@jit()
def weight_rows(first_column: tl.tensor, places: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The stored row at each place of a tile, and 1 where that is an up row.

    Gate and up rows alternate in eights, which puts both halves of an activation in one thread's registers. Columns
    past the end repeat the last one, so that no load needs a mask for them.
    """
    if F.gated:
        column, half = first_column + places // 16 * 8 + places % 8, places // 8 % 2
        column = tl.minimum(wgmma_source(column) if F.prepared else column, F.N - 1)
        return 2 * column + half if F.interleaved else column + half * F.N, half
    else:
        column = first_column + places
        return tl.minimum(wgmma_source(column) if F.prepared else column, F.N - 1), places * 0


@jit()
def scale_row(row: tl.tensor, half: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The row of scales for a stored row of FP8 or integer weights. Concatenated up rows start a new block."""
    HEIGHT: tl.constexpr = F.height
    if HEIGHT < 0:
        return half
    else:
        return row // HEIGHT if F.interleaved else (row - half * F.N) // HEIGHT + half * ((F.N + HEIGHT - 1) // HEIGHT)


@jit()
def activated(
    acc: tl.tensor, bias: View | None, expert: tl.tensor, rows: tl.tensor, activation: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """Add the bias to [tokens, weight rows], and turn each pair of gate and up into one column."""
    ACTIVATION: tl.constexpr = F.activation
    if bias is not None:
        acc += tl.load(address(bias, 0, expert, rows)).to(tl.float32)[None, :]
    if F.gated:
        alpha, limit, beta = activation
        TOKENS: tl.constexpr = acc.shape[0]
        COLUMNS: tl.constexpr = acc.shape[1] // 2
        gate, up = acc.reshape(TOKENS, COLUMNS // 8, 2, 8).permute(0, 1, 3, 2).reshape(TOKENS, COLUMNS, 2).split()
        if ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is sigmoid(2 z), which does not cancel
            return gate / (1 + tl.exp2(gate * (-2.302208198144325 - 0.1029432395800235 * gate * gate))) * up
        else:
            gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
            up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
            return gate / (1 + tl.exp(-alpha * gate)) * (up + beta)
    elif ACTIVATION == "relu2":
        positive = tl.maximum(acc, 0.0, propagate_nan=tl.PropagateNan.ALL)
        return positive * positive
    else:
        return acc


@jit()
def _store(
    out: tl.tensor, values: tl.tensor, rows: tl.tensor, used: tl.tensor, first_column: tl.tensor, N: tl.constexpr
) -> None:
    columns = first_column + tl.arange(0, values.shape[1])[None, :]
    tl.store(out + rows[:, None].to(tl.int64) * N + columns, values, mask=used[:, None] & (columns < N))


@jit(varying=("first_expert",))
def _project_kernel(
    x: View | tl.tensor_descriptor,
    w: View,
    scales: tl.tensor | None,
    zeros: View | None,
    factors: View | None,
    bias: View | None,
    out: tl.tensor,
    ids: View,
    index: tl.tensor | None,
    table: tl.tensor | None,
    tokens: tl.tensor | None,
    first_expert: tl.tensor,
    activation: tl.tuple,
    # Constants, because rows of scales are often aligned to less than the 16 bytes that Triton notices.
    SCALE_EXPERT_STRIDE: tl.constexpr,
    SCALE_ROW_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
    WIDTH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    SLICES: tl.constexpr = T.slices
    ROWS: tl.constexpr = T.rows // SLICES
    COLUMNS: tl.constexpr = ROWS // 2 if F.gated else ROWS
    K: tl.constexpr = F.K // SLICES
    blocks = tl.cdiv(WIDTH, COLUMNS)
    tile, first_column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS
    expert, first_row, count = find_tile(tile, ids, index, table, first_expert, F.experts, F.top_k)
    if count == 0:
        return
    slots, places = tl.arange(0, T.tokens), tl.arange(0, T.rows)
    rows, used = first_row + tl.arange(0, 1 if SLICES > 1 else T.tokens), slots < (SLICES if SLICES > 1 else count)
    ORDER: tl.constexpr = T.order
    if ORDER == "wgmma":
        a = Prepared(x, first_row if table is not None else source_rows(first_row, True, None, F))
    else:
        at_x = address(x, 0, source_rows(rows, used, tokens, F), slots * K if SLICES > 1 else 0)
        a = Activations(at_x, x.column_stride, used)  # type: ignore[assignment]
    w_rows, half = weight_rows(first_column, places % ROWS, F)
    w_slice = places // ROWS

    if scales is None:
        acc = mainloop_dense(a, address(w, expert, w_rows, w_slice * K), K, T.block_k)
    else:
        scales += expert.to(tl.int64) * SCALE_EXPERT_STRIDE
        PACK: tl.constexpr = 2 if FORMAT == "mxfp4" or FORMAT == "nvfp4" or FORMAT == "int4" else 1
        if FORMAT == "fp8" and F.height == 128 and F.group == 128:
            at_scales = scales + scale_row(w_rows, half, F).to(tl.int64) * SCALE_ROW_STRIDE + w_slice * (K // 128)
            acc = mainloop_block_fp8(a, address(w, expert, w_rows, w_slice * K), at_scales, K, T.stages, PTX)
        elif FORMAT == "fp8" or FORMAT == "int4" or FORMAT == "int8":
            GROUP: tl.constexpr = F.K if F.group < 0 else F.group
            scale_rows, groups = scale_row(w_rows, half, F), (w_slice * K // GROUP).to(tl.int64)
            at_scales = scales + scale_rows.to(tl.int64) * SCALE_ROW_STRIDE + groups
            at_zeros = None if zeros is None else Rows(address(zeros, expert, scale_rows, groups), 1)
            codes = Rows(address(w, expert, w_rows, w_slice * (K // PACK)), 1)
            acc = mainloop_scaled(a, codes, Rows(at_scales, 1), at_zeros, 0, K, K, FORMAT, GROUP, T, PTX)
        else:
            at_scales = scales + w_rows.to(tl.int64) * SCALE_ROW_STRIDE
            at_scales += w_slice * (K // (16 if FORMAT == "nvfp4" else 32))
            packed = PackedRows(address(w, expert, w_rows, w_slice * (K // PACK)), 1, at_scales, 1, 4)
            acc = mainloop_microscaled(a, packed, 0, K, K, FORMAT, T, PTX)

    if SLICES > 1:
        matching = tl.sum(tl.where(slots[:, None] == w_slice[None, :], acc, 0.0), 0)
        acc = tl.sum(matching.reshape(SLICES, ROWS), 0, keep_dims=True)
        w_rows, half = weight_rows(first_column, tl.arange(0, ROWS), F)
    if factors is not None:
        acc *= tl.load(address(factors, 0, expert, half))[None, :]
    values = activated(acc, bias, expert, w_rows, activation, F)
    if FORMAT == "int4" and WIDTH > F.N:  # Down reads the code 0 there, which is not the value 0.
        values = tl.where(wgmma_source(first_column + tl.arange(0, COLUMNS))[None, :] < F.N, values, 0.0)
    _store(out, values, rows, rows < first_row + count, first_column, WIDTH)


def project(x: torch.Tensor, p: Projection, layer: Layer, schedule: Schedule, t: Tile, chain: Chain) -> torch.Tensor:
    """Return a row for each routed row. Gate and up leave theirs as down reads them, given the same order of K."""
    form, weight, scales = p.form, p.weight, p.scales
    first, by_tma = form.activation is not None, t.order == "wgmma"
    if p.order is not None:
        x = gather(x, p.order, layer, schedule, chain, by_token=first, prepared=by_tma)
    elif first and by_tma:  # TMA cannot gather, so a token is copied to each of its sorted rows.
        x = prepare(x, chain, None if schedule.table is None else schedule.index)
    if first and by_tma and not layer.scaling("w2").order:
        form = form._replace(prepared=True)
    rows = for_wgmma(x, t.tokens, t.block_k) if by_tma else view(x)
    width = ceil_div(form.N, 128) * 128 if form.prepared else form.N
    out = x.new_empty((len(schedule.index), width))
    if scales is not None:  # Not every GPU has the narrow types, so the kernel takes their bytes.
        weight, scales = weight.view(torch.uint8), scales.view(torch.uint8) if scales.itemsize == 1 else scales
    _project_kernel[(schedule.tiles * ceil_div(width * (1 + form.gated), t.rows // t.slices),)](
        *(rows, view(weight), scales, *(None if each is None else view(each) for each in (p.zeros, p.factors, p.bias))),
        *(out, schedule.ids, schedule.index if first else None, schedule.table, schedule.tokens, layer.first_expert),
        layer.activation.numbers,
        *((0, 0) if scales is None else scales.stride()[:2]),
        *(layer.weight_dtype, form, t, width, ptx_version(chain.platform)),
        **matrix_options(t.warps, t.stages, chain.platform),
        **chain.next(early=not layer.weight_dtype.endswith("4")),
    )
    return out


@jit()
def _columns(
    x: Activations,
    x_scales: tl.tensor,
    w: View,
    scales: View,
    bias: View | None,
    expert: tl.tensor,
    first_column: tl.tensor,
    activation: tl.tuple,
    F: tl.constexpr,
    STAGES: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tl.tensor:
    """The result of 128 weight rows. The gate rows among them share a block of scales, and so do the up rows."""
    rows, half = weight_rows(first_column, tl.arange(0, 128), F)
    first = tl.minimum(first_column, F.N - 1) * (2 if F.interleaved else 1)
    at_w, at_scales = address(w, expert, rows, 0), address(scales, expert, scale_row(first, 0, F), 0)
    PACK: tl.constexpr = 4 if w.data.dtype.element_ty == tl.uint32 else 1
    acc = tl.zeros((x.rows.shape[0], 128), tl.float32)
    for k in tl.range(0, F.K, 128, num_stages=STAGES):
        scale = tl.load(at_scales + k // 128)
        if F.gated and not F.interleaved:
            up_scale = tl.load(address(scales, expert, scale_row(first + F.N, 1, F), 0) + k // 128)
            scale = tl.where(half[None, :] == 1, up_scale, scale)
        scale *= tl.load(x_scales + k // 128, mask=x.used, other=0.0)[:, None]
        a, b = load_activations(x, k, F.K, 128), load_weights(at_w, k // PACK, F.K // PACK, 128 // PACK)
        acc += tl.dot(a, operand(b, FNUZ).T) * scale
    return activated(regained(acc, w.data, FNUZ), bias, expert, rows, activation, F)


@jit()
def _project_fp8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: View,
    scales: View,
    bias: View | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    table: tl.tensor,
    tokens: tl.tensor,
    activation: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
    LIMIT: tl.constexpr,
    FNUZ: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    blocks = tl.cdiv(F.N, 128)
    block = tl.program_id(0) % blocks
    expert, first_row, count = read_tile(table, tl.program_id(0) // blocks)
    if count == 0:
        return
    rows, used = first_row + tl.arange(0, T.tokens), tl.arange(0, T.tokens) < count
    sources = source_rows(rows, used, tokens, F).to(tl.int64)
    a, a_scales = Activations(x + sources * F.K, 1, used), x_scales + sources * ((F.K + 127) // 128)
    values = _columns(a, a_scales, w, scales, bias, expert, block * 128, activation, F, T.stages, FNUZ)
    if out_scales is None:
        _store(out, values, rows, used, block * 128, F.N)
    elif not F.gated:
        scale, _ = scale_for(tl.max(finite_magnitude(values), 1), LIMIT, False)
        tl.store(out_scales + rows.to(tl.int64) * blocks + block, scale, mask=used)
        _store(out, for_rounding(values * (1 / scale)[:, None]), rows, used, block * 128, F.N)
    else:
        # Gate and up make 64 columns of 128 rows. A second pass completes the block, which can then be quantized.
        values = values.to(tl.bfloat16)
        more = _columns(a, a_scales, w, scales, bias, expert, block * 128 + 64, activation, F, T.stages, FNUZ)
        first = values.to(tl.float32)
        scale, _ = scale_for(tl.max(tl.maximum(finite_magnitude(first), finite_magnitude(more)), 1), LIMIT, False)
        tl.store(out_scales + rows.to(tl.int64) * blocks + block, scale, mask=used)
        _store(out, for_rounding(first * (1 / scale)[:, None]), rows, used, block * 128, F.N)
        _store(out, for_rounding(more * (1 / scale)[:, None]), rows, used, block * 128 + 64, F.N)


def project_fp8(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    p: Projection,
    layer: Layer,
    schedule: Schedule,
    t: Tile,
    dtype: torch.dtype,
    chain: Chain,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a row for each routed row, and their scales: gate and up give FP8, and down gives `dtype`."""
    assert p.scales is not None
    platform, weight = chain.platform, for_product(p.weight, chain.platform)
    form, rows, blocks = p.form, len(schedule.index), ceil_div(p.form.N, 128)
    first = form.activation is not None
    out = x.new_empty((rows, form.N), dtype=x.dtype if first else dtype)
    out_scales = x.new_empty((rows, blocks), dtype=torch.float32) if first else None
    # Down's mainloop is short, so a third program on each SM has start-up to hide. Three fit with 168 registers.
    options = {"maxnreg": 168} if platform.is_hopper and not first else {}
    _project_fp8_kernel[(schedule.tiles * blocks,)](
        *(x, x_scales, view(weight), view(p.scales), None if p.bias is None else view(p.bias), out, out_scales),
        *(schedule.table, schedule.tokens, layer.activation.numbers, form, t),
        *(FP8_MAX[x.dtype], platform.is_fp8e4m3fnuz),
        **matrix_options(t.warps, t.stages, platform, fp8=True),
        **options,
        **chain.next(),
    )
    return out, out_scales
