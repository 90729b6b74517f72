"""A tile's sum over K on the scaled matrix instruction: MXFP8 activations times MXFP4 weights.

The waves lie side by side along the weight rows. Each weight then belongs to one lane, which loads it straight into
the instruction's operand, 16 bytes at a time and in the checkpoint's layout. Every wave needs all the activations, so
those are loaded once and shared through LDS.

Both are loaded as 32-bit words. Bytes that live from one turn of a loop to the next would get a register each.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.triton_support import View, tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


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
    sums: tl.tensor, fetched: tl.tuple, streams: tl.tuple, stage: tl.tuple, step: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tuple[tl.tensor, ...]]:
    """Multiply what has been fetched, and fetch the next step meanwhile.

    Triton puts a barrier on either side of the stores to LDS, which keeps LLVM from delaying the loads between them.
    """
    X: tl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 16)
    W: tl.constexpr = gl.DotOperandLayout(1, sums.type.layout, 16)
    X_SCALES: tl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(X, stage[1].shape)
    x_scales, w_scales, x, w = fetched
    stage[0].store(_bytes(x))
    stage[1].store(x_scales)
    fetched = _fetch(streams, step + 1, K, stage[0].shape[1])
    w = gl.convert_layout(gl.permute(_bytes(gl.permute(w, [1, 0])), [1, 0]), W, assert_trivial=True)
    x, x_scales = stage[0].load(X), stage[1].load(X_SCALES)
    return gl.amd.cdna4.mfma_scaled(x, x_scales, "e4m3", w, w_scales, "e2m1", sums), fetched


@jit()
def weight_rows(first_place: tl.tensor, F: tl.constexpr, T: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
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
def sweep(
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
    SUMS: tl.constexpr = gl.amd.AMDMFMALayout(
        version=4, instr_shape=[16, 16, 128], transposed=True, warps_per_cta=[1, T.waves]
    )
    WORDS: tl.constexpr = gl.DotOperandLayout(1, SUMS, 4)
    BLOCKS: tl.constexpr = T.block_k // 32
    W_SCALES: tl.constexpr = gl.amd.cdna4.get_mfma_scale_layout(gl.DotOperandLayout(1, SUMS, 16), [T.rows, BLOCKS])

    rows = weight_rows(first_place, F, T, gl.SliceLayout(0, WORDS))[None, :]
    words = gl.arange(0, T.block_k // 8, gl.SliceLayout(1, WORDS))[:, None]
    scale_rows = weight_rows(first_place, F, T, gl.SliceLayout(1, W_SCALES))[:, None]
    blocks = gl.arange(0, BLOCKS, gl.SliceLayout(0, W_SCALES))[None, :]
    streams = (
        _activations(x_scales, first_row, count, tokens, F, T, 32, FAR),
        _stream(w_scales, scale_rows, blocks, True, FAR),
        _activations(x, first_row, count, tokens, F, T, 4, FAR),
        _stream(w, rows, words, True, FAR),
    )

    # Two steps to a turn let two sets of registers alternate. A copy from one to the other would wait for its loads.
    STEPS: tl.constexpr = (F.K + T.block_k - 1) // T.block_k
    sums = gl.full([T.tokens, T.rows], 0, gl.float32, SUMS)
    fetched, stage = _fetch(streams, 0, F.K, T.block_k), _stage(T)
    for step in range(0, STEPS - 1, 2):
        sums, fetched = _step(sums, fetched, streams, stage, step, F.K)
        sums, fetched = _step(sums, fetched, streams, stage, step + 1, F.K)
    if STEPS % 2:
        sums, _ = _step(sums, fetched, streams, stage, STEPS - 1, F.K)
    return sums
