"""One projection of every expert, from MXFP8 rows. Gate and up quantize their result for down as they write it."""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.ops.moe.gluon.sweep import sweep, weight_rows
from tokenspeed_kernel.ops.moe.gluon.tiling import tile_for
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, find_tile
from tokenspeed_kernel.ops.moe.triton.tile import Projection
from tokenspeed_kernel.ops.quantization.triton.blocks import mxfp8
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy
from tokenspeed_kernel.ops.triton_support import View, address, tl, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit

# The size of the window that Triton gives a buffer load, less room for one load.
_BUFFER_REACH = 2**31 - 32


@jit()
def _activate(sums: tl.tensor, activation: tl.tuple) -> tl.tensor:
    alpha, limit, beta = activation
    gate, up = gl.split(gl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
    # A comparison is false for NaN, which therefore passes through.
    gate = gl.where(gate > limit, limit, gate)
    up = gl.where(up > limit, limit, gl.where(up < -limit, -limit, up))
    return gate / (1 + gl.exp(-alpha * gate)) * (up + beta)


@jit()
def _in_rows(values: tl.tensor, VECTOR: tl.constexpr, WAVES: tl.constexpr) -> tl.tensor:
    """Give each lane `VECTOR` neighbours, to store at once."""
    LANES: tl.constexpr = values.shape[1] // VECTOR
    return gl.convert_layout(values, gl.BlockedLayout([1, VECTOR], [64 // LANES, LANES], [WAVES, 1], [1, 0]))


@jit()
def _store(
    out: tl.tensor, values: tl.tensor, first_row: tl.tensor, count: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr
) -> None:
    LAYOUT: tl.constexpr = values.type.layout
    slots = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = block * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(out + (first_row + slots).to(gl.int64) * WIDTH + columns, values, mask=(slots < count) & (columns < WIDTH))


@jit(varying=("first_expert",))
def _project_mxfp4_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: View,
    w_scales: View,
    bias: View | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    ids: View,
    index: tl.tensor | None,
    table: tl.tensor | None,
    tokens: tl.tensor | None,
    first_expert: tl.tensor,
    activation: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
    FAR: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = T.rows // 2 if F.gated else T.rows
    BLOCKS: tl.constexpr = (F.N + COLUMNS - 1) // COLUMNS
    tile, block = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS
    expert, first_row, count = find_tile(tile, ids, index, table, first_expert, F.experts, F.top_k)
    if count == 0:
        return
    weights = View(address(w, expert, 0, 0).to(gl.pointer_type(gl.int32)), 0, w.row_stride // 4, 1)
    scales = View(address(w_scales, expert, 0, 0), 0, w_scales.row_stride, 1)
    sums = sweep(x, x_scales, weights, scales, first_row, count, tokens, block * T.rows, F, T, FAR)
    if bias is not None:
        rows = weight_rows(block * T.rows, F, T, gl.SliceLayout(0, sums.type.layout))
        sums += gl.load(address(bias, 0, expert, rows)).to(gl.float32)[None, :]

    # Each lane stores 16 bytes, or its share of a tile that has fewer.
    SHARE: tl.constexpr = T.tokens * COLUMNS // (64 * T.waves)
    if F.gated:
        inner = _in_rows(_activate(sums, activation), min(SHARE, 16), T.waves)
        codes, exponents = mxfp8(gl.reshape(inner, [T.tokens, COLUMNS // 32, 32]), True)
        _store(out, gl.reshape(codes, [T.tokens, COLUMNS]), first_row, count, block, F.N)
        _store(out_scales, exponents.to(gl.uint8), first_row, count, block, F.N // 32)
    else:
        _store(out, _in_rows(sums.to(out.dtype.element_ty), min(SHARE, 8), T.waves), first_row, count, block, F.N)


def project(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    p: Projection,
    layer: Layer,
    schedule: Schedule,
    token_rows: int,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a row for each routed row, and their scales: gate and up give MXFP8, and down gives `dtype`.

    x and its scales are contiguous bytes.
    """
    assert x_scales is not None and p.scales is not None
    form, rows = p.form, len(schedule.index)
    out = x.new_empty((rows, form.N), dtype=torch.uint8 if form.gated else dtype)
    out_scales = x.new_empty((rows, form.N // 32)) if form.gated else None
    weight, scales = _aligned(p.weight.view(torch.uint8)), p.scales.view(torch.uint8)
    far = max(map(_span, (x, weight, scales))) > _BUFFER_REACH
    t = tile_for(token_rows, form.K, far)
    _project_mxfp4_kernel[(schedule.tiles * ceil_div(form.N * (1 + form.gated), t.rows),)](
        *(x.view(torch.int32), x_scales, view(weight), view(scales), None if p.bias is None else view(p.bias)),
        *(out, out_scales),
        *(schedule.ids, schedule.index if form.gated else None, schedule.table, schedule.tokens, layer.first_expert),
        *(tuple(map(float, attrs.astuple(layer.activation))), form, t, far),
        num_warps=t.waves,
        enable_fp_fusion=True,
    )
    return out, out_scales


def _aligned(weight: torch.Tensor) -> torch.Tensor:
    """Rows that start on 16 bytes, as those of a whole tensor or of its shards do. Any others are copied."""
    is_aligned = all(place % 16 == 0 for place in (weight.data_ptr(), *weight.stride()[:2]))
    return weight if is_aligned else fresh_copy(weight)


def _span(matrices: torch.Tensor) -> int:
    """The bytes from the start of one matrix to its end. Each expert's starts from a 64-bit address of its own."""
    return (matrices.shape[-2] - 1) * matrices.stride(-2) + matrices.shape[-1]
