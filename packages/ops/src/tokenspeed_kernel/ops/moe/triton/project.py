"""One projection of every expert, on activations that are not quantized. Narrow weights are widened in registers.

A decode tile has one token, and a matrix instruction has room for eight. The spare room can hold further
slices of K, each against its own copy of the tile's weight rows. The products of matching slices are summed and the
rest dropped. That spreads the few weights of a decode step over more warps, with no second launch.
"""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.ops.gemm.triton.configs import Tile
from tokenspeed_kernel.ops.gemm.triton.dequant import PackedRows, Prepared, for_wgmma, prepare
from tokenspeed_kernel.ops.gemm.triton.mainloop import (
    Activations,
    mainloop_block_fp8,
    mainloop_dense,
    mainloop_microscaled,
)
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, find_tile
from tokenspeed_kernel.ops.moe.triton.tile import Projection, finish, fp8_block, source_rows, store, weight_rows
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, ptx_version, tl, view
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options


@jit(varying=("first_expert",))
def _project_kernel(
    x: View | tl.tensor_descriptor,
    w: View,
    scales: tl.tensor | None,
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
        sums = mainloop_dense(a, address(w, expert, w_rows, w_slice * K), K, T.block_k)
    else:
        scales += expert.to(tl.int64) * SCALE_EXPERT_STRIDE
        if FORMAT == "fp8":
            at_scales = scales + fp8_block(w_rows, half, F).to(tl.int64) * SCALE_ROW_STRIDE + w_slice * (K // 128)
            sums = mainloop_block_fp8(a, address(w, expert, w_rows, w_slice * K), at_scales, K, T.stages, PTX)
        else:
            at_scales = scales + w_rows.to(tl.int64) * SCALE_ROW_STRIDE
            at_scales += w_slice * (K // (16 if FORMAT == "nvfp4" else 32))
            packed = PackedRows(address(w, expert, w_rows, w_slice * (K // 2)), 1, at_scales, 1, 4)
            sums = mainloop_microscaled(a, packed, 0, K, K, FORMAT, T, PTX)

    if SLICES > 1:
        matching = tl.sum(tl.where(slots[:, None] == w_slice[None, :], sums, 0.0), 0)
        sums = tl.sum(matching.reshape(SLICES, ROWS), 0, keep_dims=True)
        w_rows, half = weight_rows(first_column, tl.arange(0, ROWS), F)
    if factors is not None:
        sums *= tl.load(address(factors, 0, expert, half))[None, :]
    store(out, finish(sums, bias, expert, w_rows, activation, F), rows, rows < first_row + count, first_column, WIDTH)


def project(x: torch.Tensor, p: Projection, layer: Layer, schedule: Schedule, t: Tile, chain: Chain) -> torch.Tensor:
    """Return a row for each routed row. Gate and up leave theirs as down reads them, given the same order of K."""
    form, weight, scales = p.form, p.weight, p.scales
    if form.gated and t.order == "wgmma":  # TMA cannot gather, so a token is copied to each of its sorted rows.
        x, form = prepare(x, chain, None if schedule.table is None else schedule.index), form._replace(prepared=True)
    rows = for_wgmma(x, t.tokens, t.block_k) if t.order == "wgmma" else view(x)
    width = ceil_div(form.N, 128) * 128 if form.prepared else form.N
    out = x.new_empty((len(schedule.index), width))
    if scales is not None:  # Not every GPU has the narrow types, so the kernel takes their bytes.
        weight, scales = weight.view(torch.uint8), scales.view(torch.uint8) if scales.itemsize == 1 else scales
    _project_kernel[(schedule.tiles * ceil_div(width * (1 + form.gated), t.rows // t.slices),)](
        *(rows, view(weight), scales, None if p.factors is None else view(p.factors)),
        *(None if p.bias is None else view(p.bias), out),
        *(schedule.ids, schedule.index if form.gated else None, schedule.table, schedule.tokens, layer.first_expert),
        tuple(map(float, attrs.astuple(layer.activation))),
        *((0, 0) if scales is None else scales.stride()[:2]),
        *(layer.weight_dtype, form, t, width, ptx_version(chain.platform)),
        **matrix_options(t.warps, t.stages, chain.platform),
        **chain.next(early=not layer.weight_dtype.endswith("fp4")),
    )
    return out
