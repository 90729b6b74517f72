"""The grouped GEMM of one projection on the scaled matrix instruction: MXFP8 activations times MXFP4 weights.

Gate and up quantize their result for down as they write it.

The waves lie side by side along the weight rows. Each weight then belongs to one lane, which loads it straight into
the instruction's operand, 16 bytes at a time and in the checkpoint's layout. Every wave needs all the activations, so
those are loaded once and shared through LDS.

Both are loaded as 32-bit words. Bytes that live from one turn of a loop to the next would get a register each.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.moe.gluon.configs import tile_for
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, find_tile
from tokenspeed_kernel.ops.quantization.triton.microscaled import mxfp8
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy
from tokenspeed_kernel.ops.triton_support import View, address, tl, view
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit

# The size of the window that Triton gives a buffer load, less room for one load.
_BUFFER_REACH = 2**31 - 32


class Stream(NamedTuple):
    """Rows that are read a step at a time."""

    data: Any  # one pointer for the whole program
    offsets: Any  # of the first step's elements
    columns: Any  # of the same elements, within their rows
    used: Any  # which rows to read


@jit()
def _stream(v: View, rows: tl.tensor, columns: tl.tensor, used: tl.tensor, FAR: tl.constexpr) -> Stream:
    if FAR:
        rows = rows.to(gl.int64)
    return Stream(v.data, rows * v.row_stride + columns, columns, used)


@jit()
def _read(stream: Stream, step: tl.tensor, STEP: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """What is masked off reads as 0. A buffer load needs one register for its address, but reaches only 2 GiB."""
    start = step * STEP
    inside = (stream.columns < LENGTH - start) & stream.used
    if stream.offsets.dtype == gl.int64:
        return gl.load(stream.data + start + stream.offsets, mask=inside, other=0)
    else:
        # The hardware supplies the zeros. `other` would add a select, and with it a wait for the load.
        return gl.amd.cdna4.buffer_load(stream.data + start, stream.offsets, mask=inside)


@jit()
def _fetch(streams: tl.tuple, step: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Loads return in order, and the weights are needed last."""
    x_scales, w_scales, x, w = streams
    return (
        _read(x_scales, step, BLOCK_K // 32, K // 32),
        _read(w_scales, step, BLOCK_K // 32, K // 32),
        _read(x, step, BLOCK_K // 4, K // 4),
        _read(w, step, BLOCK_K // 8, K // 8),
    )


@jit()
def _bytes(words: tl.tensor) -> tl.tensor:
    """[rows, n] words as [rows, 4 * n] bytes, which stay where they are in their registers."""
    even = gl.join(words.to(gl.uint8), (words >> 16).to(gl.uint8))
    odd = gl.join((words >> 8).to(gl.uint8), (words >> 24).to(gl.uint8))
    return gl.reshape(gl.join(even, odd), [words.shape[0], 4 * words.shape[1]])


@jit()
def _stage(T: tl.constexpr) -> tuple[Any, Any]:
    """LDS for one step's activations. The swizzle deals 16 rows of 16 bytes to all 64 banks."""
    PHASES: tl.constexpr = min(T.block_k // 16, 16)
    SWIZZLED: tl.constexpr = gl.SwizzledSharedLayout(16, 16 // PHASES, PHASES, [1, 0])
    PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return (
        gl.allocate_shared_memory(gl.uint8, [T.tokens, T.block_k], SWIZZLED),
        gl.allocate_shared_memory(gl.uint8, [T.tokens, T.block_k // 32], PLAIN),
    )


@jit()
def _step(
    acc: tl.tensor, fetched: tl.tuple, streams: tl.tuple, stage: tl.tuple, step: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tuple[tl.tensor, ...]]:
    """Multiply what has been fetched, and fetch the next step meanwhile.

    Triton puts a barrier on either side of the stores to LDS, which keeps LLVM from delaying the loads between them.
    """
    X: tl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 16)
    W: tl.constexpr = gl.DotOperandLayout(1, acc.type.layout, 16)
    X_SCALES: tl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(X, stage[1].shape)
    x_scales, w_scales, x, w = fetched
    stage[0].store(_bytes(x))
    stage[1].store(x_scales)
    fetched = _fetch(streams, step + 1, K, stage[0].shape[1])
    w = gl.convert_layout(gl.permute(_bytes(gl.permute(w, [1, 0])), [1, 0]), W, assert_trivial=True)
    x, x_scales = stage[0].load(X), stage[1].load(X_SCALES)
    return gl.amd.cdna4.mfma_scaled(x, x_scales, "e4m3", w, w_scales, "e2m1", acc), fetched


@jit()
def _weight_rows(first_place: tl.tensor, F: tl.constexpr, T: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The stored row at each place of a tile. Gate and up alternate, which puts both in one lane's registers.

    Places past the end repeat the last column, so that no load needs a mask for them.
    """
    places = first_place + gl.arange(0, T.rows, LAYOUT)
    if F.gated:
        column, half = gl.minimum(places // 2, F.N - 1), places % 2
        return 2 * column + half if F.interleaved else column + half * F.N
    else:
        return gl.minimum(places, F.N - 1)


@jit()
def _activations(
    data: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor | None,
    F: tl.constexpr,
    T: tl.constexpr,
    COLUMNS_EACH: tl.constexpr,
    FAR: tl.constexpr,
) -> Stream:
    """The tile's rows of x or of its scales: their tokens' for gate and up, their own for down."""
    WIDTH: tl.constexpr = T.block_k // COLUMNS_EACH
    VECTOR: tl.constexpr = max(min(T.tokens * WIDTH // (64 * T.waves), 4), 1)
    LANES: tl.constexpr = WIDTH // VECTOR
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, VECTOR], [64 // LANES, LANES], [T.waves, 1], [1, 0])
    slots = gl.arange(0, T.tokens, gl.SliceLayout(1, LAYOUT))[:, None]
    rows = first_row + gl.minimum(slots, count - 1)
    if F.gated:
        rows = rows // F.top_k if tokens is None else gl.load(tokens + rows)
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    stream: Stream = _stream(View(data, 0, F.K // COLUMNS_EACH, 1), rows, columns, slots < count, FAR)
    return stream


@jit()
def _mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: View,
    w_scales: View,
    first_row: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor | None,
    first_place: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
    FAR: tl.constexpr,
) -> tl.tensor:
    """float32 [tokens, weight rows]. x and w point to words, and w and its scales to one expert's."""
    ACC: tl.constexpr = gl.amd.AMDMFMALayout(
        version=4, instr_shape=[16, 16, 128], transposed=True, warps_per_cta=[1, T.waves]
    )
    WORDS: tl.constexpr = gl.DotOperandLayout(1, ACC, 4)
    BLOCKS: tl.constexpr = T.block_k // 32
    W_SCALES: tl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(gl.DotOperandLayout(1, ACC, 16), [T.rows, BLOCKS])

    rows = _weight_rows(first_place, F, T, gl.SliceLayout(0, WORDS))[None, :]
    words = gl.arange(0, T.block_k // 8, gl.SliceLayout(1, WORDS))[:, None]
    scale_rows = _weight_rows(first_place, F, T, gl.SliceLayout(1, W_SCALES))[:, None]
    blocks = gl.arange(0, BLOCKS, gl.SliceLayout(0, W_SCALES))[None, :]
    streams = (
        _activations(x_scales, first_row, count, tokens, F, T, 32, FAR),
        _stream(w_scales, scale_rows, blocks, True, FAR),
        _activations(x, first_row, count, tokens, F, T, 4, FAR),
        _stream(w, rows, words, True, FAR),
    )

    # Two steps to a turn let two sets of registers alternate. A copy from one to the other would wait for its loads.
    STEPS: tl.constexpr = (F.K + T.block_k - 1) // T.block_k
    acc = gl.full([T.tokens, T.rows], 0, gl.float32, ACC)
    fetched, stage = _fetch(streams, 0, F.K, T.block_k), _stage(T)
    for step in range(0, STEPS - 1, 2):
        acc, fetched = _step(acc, fetched, streams, stage, step, F.K)
        acc, fetched = _step(acc, fetched, streams, stage, step + 1, F.K)
    if STEPS % 2:
        acc, _ = _step(acc, fetched, streams, stage, STEPS - 1, F.K)
    return acc


@jit()
def _activate(acc: tl.tensor, activation: tl.tuple) -> tl.tensor:
    alpha, limit, beta = activation
    gate, up = gl.split(gl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]))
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
    acc = _mainloop(x, x_scales, weights, scales, first_row, count, tokens, block * T.rows, F, T, FAR)
    if bias is not None:
        rows = _weight_rows(block * T.rows, F, T, gl.SliceLayout(0, acc.type.layout))
        acc += gl.load(address(bias, 0, expert, rows)).to(gl.float32)[None, :]

    # Each lane stores 16 bytes, or its share of a tile that has fewer.
    SHARE: tl.constexpr = T.tokens * COLUMNS // (64 * T.waves)
    if F.gated:
        inner = _in_rows(_activate(acc, activation), min(SHARE, 16), T.waves)
        codes, exponents = mxfp8(gl.reshape(inner, [T.tokens, COLUMNS // 32, 32]), True)
        _store(out, gl.reshape(codes, [T.tokens, COLUMNS]), first_row, count, block, F.N)
        _store(out_scales, exponents.to(gl.uint8), first_row, count, block, F.N // 32)
    else:
        _store(out, _in_rows(acc.to(out.dtype.element_ty), min(SHARE, 8), T.waves), first_row, count, block, F.N)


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
        *(layer.activation.numbers, form, t, far),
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
