"""The MXFP8, MXFP4 and NVFP4 quantizers: one launch writes the elements, the scales and the scales' padding.

`mxfp8`, `mxfp4` and `nvfp4` quantize blocks that are held in registers, and return the stored elements and the scale
bytes. A tile is float32 [rows, groups, elements]. The FP4 formats take a tuple of tiles, each with 8 elements of every
block. One thread then holds a whole block, works out its scale once and exchanges nothing.
"""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.quantization.triton.rounding import (
    as_bits,
    as_float,
    clamped_quotient,
    divide,
    e2m1_word,
    e4m3,
)
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    INTERPRETED,
    Chain,
    View,
    address,
    jit,
    launching,
    pdl_start,
    tl,
    triton_kernel,
    view,
    waves,
)
from tokenspeed_kernel.platform import platform_for_device

_TILE = 4096  # four loads of 16 bytes for each thread
_TILE_ROWS = {"linear": 1, "8x4": 8, "128x4": 128, "swizzled": 128}  # of a tile of scales

_quantizer = partial(triton_kernel, formats=formats.SIGNATURES, features={"pdl"}, tags={"determinism", "portability"})


@jit()
def _largest(pieces: list[tl.tensor]) -> tuple[tl.tensor, tl.tensor]:
    """The bits of each block's largest magnitude, and whether it is finite. As integers, inf and NaN come last."""
    size = tl.abs(pieces[0])
    for index in tl.static_range(1, len(pieces)):
        size = tl.maximum(size, tl.abs(pieces[index]), propagate_nan=tl.PropagateNan.ALL)
    largest = tl.max(as_bits(size), 2)
    return largest, largest < 0x7F800000


@jit()
def _ue8m0(largest: tl.tensor, CARRY: tl.constexpr, TOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale byte that puts `largest` in the octave of 2^TOP, or below if CARRY carries, and its reciprocal."""
    exponent = tl.maximum((largest + CARRY) >> 23, TOP) - TOP
    return exponent, as_float((254 - exponent) << 23)[:, :, None]


@jit()
def _joined(words: list[tl.tensor]) -> tl.tensor:
    """Two or four words of [rows, groups], in order along a new last axis."""
    if len(words) == 2:
        joined = tl.join(words[0], words[1])
    else:
        joined = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
    return tl.reshape(joined, (joined.shape[0], joined.shape[1], len(words)))


@jit()
def mxfp8(x: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest((x,))
    scales, factor = _ue8m0(largest, 0x1FFFFF, 8)  # a significand above 1.75 carries: 448 is 1.75 * 2^8
    scaled = tl.where(finite[:, :, None], x * factor, 0.0)
    if NATIVE:
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = (e4m3(tl.abs(scaled))[0] | (as_bits(scaled) >> 24 & 128)).to(tl.uint8)
    return codes, tl.where(finite, scales, 255)


@jit()
def mxfp4(pieces: list[tl.tensor]) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest(pieces)
    scales, factor = _ue8m0(largest, 0x200000, 2)  # a significand of 1.75 or more carries
    words = [tl.where(finite, e2m1_word(tl.abs(piece), factor, piece), 0) for piece in pieces]
    return _joined(words), tl.where(finite, scales, 255)


@jit()
def nvfp4(pieces: list[tl.tensor], global_scale: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest, finite = _largest(pieces)
    valid = tl.where(finite, global_scale, -1.0) >= 0
    wanted = clamped_quotient(as_float(largest), 6.0 * tl.abs(global_scale), 448.0, FAST)
    scales, rounded = e4m3(tl.where(largest > 0, wanted, 0.0))
    step = rounded * global_scale
    usable = valid & (step > 0)
    step = tl.where(usable, step, 1.0)[:, :, None]
    low = e2m1_word(clamped_quotient(tl.abs(pieces[0]), step, 6.0, FAST), 1.0, pieces[0])
    high = e2m1_word(clamped_quotient(tl.abs(pieces[1]), step, 6.0, FAST), 1.0, pieces[1])
    return _joined((tl.where(usable, low, 0), tl.where(usable, high, 0))), tl.where(valid, scales, 127)


@jit()
def _store_scales(
    scales: tl.tensor,
    codes: tl.tensor,
    m: tl.tensor,
    group: tl.tensor,
    M: tl.tensor,
    groups: tl.tensor,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Padding included, which gets whatever `codes` holds there."""
    if TILE_ROWS == 1:
        pointers, inside = scales + m.to(tl.int64) * groups + group, (m < M) & (group < groups)
    else:
        tiles = (groups + 3) >> 2
        row = (m & 7) * 4 if TILE_ROWS == 8 else (m & 31) * 16 + (m >> 5 & 3) * 4
        tile = (m // TILE_ROWS).to(tl.int64) * tiles + (group >> 2)
        pointers = scales + tile * (TILE_ROWS * 4) + (row + (group & 3))
        inside = (m // TILE_ROWS * TILE_ROWS < M) & (group >> 2 < tiles)
    tl.store(pointers, codes.to(tl.uint8), mask=inside)


@jit()
def _load(x: View, row: tl.tensor, start: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """What is masked off reads as zeros, and a block of zeros has the scale byte 0."""
    columns = start + tl.arange(0, COUNT)[None, None, :]
    return tl.load(address(x, 0, row, columns), mask=inside, other=0.0).to(tl.float32)


@jit(varying=("M", "groups"))
def _microscale_kernel(
    x: View,
    out: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor | None,
    M: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    tiles = tl.cdiv(groups, GROUPS)
    first_row = tl.program_id(0) // tiles * ROWS
    m = first_row + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)[None, :]
    if first_row >= M:  # At decode nearly all of a tile of scales is padding.
        _store_scales(scales, tl.zeros((ROWS, GROUPS), tl.int32), m, group, M, groups, TILE_ROWS)
        return

    inside = ((m < M) & (group < groups))[:, :, None]
    row, start = m[:, :, None], group[:, :, None].to(tl.int64) * BLOCK
    if FORMAT == "mxfp8":
        stored, codes = mxfp8(_load(x, row, start, inside, BLOCK), NATIVE_FP8)
    else:
        pieces = [_load(x, row, start + k, inside, 8) for k in ((0, 8) if BLOCK == 16 else (0, 8, 16, 24))]
        factor = tl.full((), 1.0, tl.float32) if global_scale is None else tl.load(global_scale)
        if FORMAT == "mxfp4":
            if global_scale is not None:
                pieces = [divide(piece, factor, inside) for piece in pieces]
            stored, codes = mxfp4(pieces)
        elif (factor > 1e-24) & (factor < 1e24):  # every step is then within the range of the fast division
            stored, codes = nvfp4(pieces, factor, True)
        else:
            stored, codes = nvfp4(pieces, factor, False)
    if global_scale is not None:  # dividing by it can turn the padding into something other than zeros
        codes = tl.where((m < M) & (group < groups), codes, 0)

    WIDTH: tl.constexpr = stored.shape[2]
    block = row.to(tl.int64) * groups + group[:, :, None]
    tl.store(out + block * WIDTH + tl.arange(0, WIDTH)[None, None, :], stored, mask=inside)
    _store_scales(scales, codes, m, group, M, groups, TILE_ROWS)


def _quantize(
    name: str, x: torch.Tensor, global_scale: torch.Tensor | None, block: int, layout: str, enable_pdl: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    (M, K), stored, platform = x.shape, FORMATS[name], platform_for_device(x.device)
    groups, tile_rows = K // block, _TILE_ROWS[layout]
    out = x.new_empty((M, K // stored.per_byte), dtype=stored.dtype)
    scales = x.new_empty(formats.block_scale_shape(M, groups, layout), dtype=stored.scale_dtype)
    words = out.view(torch.uint8 if name == "mxfp8" else torch.int32)
    columns = min(max(next_power_of_2(K), 128), 512)  # whole tiles of scales
    # The interpreter's time goes with the number of programs.
    rows = min(max(next_power_of_2(M), 64), 512) if INTERPRETED else _TILE // columns
    with launching(x):
        _microscale_kernel[(ceil_div(ceil_div(M, tile_rows) * tile_rows, rows) * ceil_div(K, columns),)](
            *(view(x), words, scales.view(torch.uint8), global_scale, M, groups),
            *(name, block, tile_rows, rows, columns // block, platform.is_hopper_plus),
            num_warps=waves(4, platform),
            **Chain(platform, enable_pdl).next(),
        )
    return out, scales


@_quantizer("quantization.mxfp8", name="triton_quantize_mxfp8")
def quantize_mxfp8(x: torch.Tensor, *, enable_pdl: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    return _quantize("mxfp8", x, None, 32, "linear", enable_pdl)


@_quantizer("quantization.mxfp4", name="triton_quantize_mxfp4")
def quantize_mxfp4(
    x: torch.Tensor, global_scale: torch.Tensor | None, *, scale_size: int, scale_layout: str, enable_pdl: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return _quantize("mxfp4", x, global_scale, scale_size, scale_layout, enable_pdl)


@_quantizer("quantization.nvfp4", name="triton_quantize_nvfp4")
def quantize_nvfp4(
    x: torch.Tensor, scale: torch.Tensor | None, *, scale_layout: str, enable_pdl: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return _quantize("nvfp4", x, scale, 16, scale_layout, enable_pdl)
