"""Quantization with one scale for the whole tensor, given or taken from the data."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.rounding import divide, finite_magnitude, scale_for, storable
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, jit, launching, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel

_TILE = 4096


@jit()
def _load_tile(
    x: View, M: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    tiles_k = tl.cdiv(K, COLUMNS)
    m = (tl.program_id(0) // tiles_k).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    k = (tl.program_id(0) % tiles_k).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (m < M) & (k < K)
    return tl.load(address(x, 0, m, k), mask=inside, other=0.0).to(tl.float32), m, k, inside


@jit(varying=("M",))
def _amax_kernel(
    x: View, amax: tl.tensor, M: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    values, _, _, _ = _load_tile(x, M, K, ROWS, COLUMNS)
    # Non-negative floats sort as their bits do.
    tl.atomic_max(amax, tl.max(finite_magnitude(values)).to(tl.int32, bitcast=True), sem="relaxed")


@jit(varying=("M",))
def _cast_kernel(
    x: View,
    out: View,
    scale: tl.tensor | None,
    amax: tl.tensor | None,
    M: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    """With `amax`, the scale is derived from it and written to `scale`. Without, it is read from there."""
    values, m, k, inside = _load_tile(x, M, K, ROWS, COLUMNS)
    if amax is not None and scale is not None:
        factor, stored = scale_for(
            tl.load(amax).to(tl.float32, bitcast=True), FP8_MAX, scale.dtype.element_ty == tl.uint8
        )
        tl.store(scale, stored, mask=tl.program_id(0) == 0)
        values = divide(values, factor, inside)
    elif scale is not None:
        values = divide(values, tl.load(scale), inside)
    tl.store(address(out, 0, m, k), storable(values, out.data, FP8_MAX), mask=inside)


@replayed()
def quantize_per_tensor(
    x: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype = torch.float8_e4m3fn, *, find_scale: bool = False
) -> torch.Tensor:
    """`x / scale` in FP8. With `find_scale`, `scale` is an output."""
    M, K = x.shape
    columns = min(next_power_of_2(K), _TILE // 4)
    tile = (_TILE // columns, columns)
    grid = (ceil_div(M, tile[0]) * ceil_div(K, columns),)
    out = x.new_empty((M, K), dtype=dtype)
    amax = x.new_zeros(1, dtype=torch.int32) if find_scale else None
    with launching(x):
        if find_scale:
            _amax_kernel[grid](view(x), amax, M, K, *tile)
        _cast_kernel[grid](view(x), view(for_kernel(out)), scale, amax, M, K, *tile, formats.FP8_MAX[dtype])
    return out
