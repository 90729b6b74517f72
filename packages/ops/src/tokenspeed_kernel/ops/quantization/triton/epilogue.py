"""The epilogue of a row-wise kernel that may quantize its own result, and how such a kernel is declared."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude, scale_for, storable
from tokenspeed_kernel.ops.triton_support import View, address, jit, tl, triton_kernel, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel

row_kernel = partial(triton_kernel, formats=formats.SIGNATURES, features={"pdl"}, tags={"determinism", "portability"})


def quantizing(
    out: torch.Tensor, scales: torch.Tensor | None, scale: torch.Tensor | None, group_size: int | None
) -> dict[str, Any]:
    """The keywords of a kernel that ends in `store_result`."""
    return {
        "out": view(for_kernel(out)),
        "scales": None if scales is None else view(scales),
        "scale": scale,
        "GROUP": group_size or 0,
        "FP8_MAX": formats.FP8_MAX.get(out.dtype, 0.0),
    }


@jit()
def row_factor(
    amax: tl.tensor,
    scales: View | None,
    scale: tl.tensor | None,
    m: tl.tensor,
    M: tl.tensor,
    GROUP: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> tl.tensor:
    """What whole rows are multiplied by. With a scale per token, this stores it; otherwise `amax` is never computed."""
    factor = 1.0
    if scale is not None:
        factor = tl.math.div_rn(1.0, tl.load(scale))
    elif scales is not None and GROUP == 0:
        found, stored = scale_for(amax, FP8_MAX, scales.data.dtype.element_ty == tl.uint8)
        tl.store(address(scales, 0, m, 0), stored, mask=m < M)
        factor = tl.math.div_rn(1.0, found)
    return factor


@jit()
def store_result(
    y: tl.tensor,
    factor: tl.tensor,
    out: View,
    scales: View | None,
    m: tl.tensor,
    first: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    """Store a tile of float32 at rows `m` from column `first`. It holds whole groups, and zeros outside the matrix."""
    ROWS: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = y.shape[1]
    if GROUP > 0 and scales is not None:
        grouped = y.reshape(ROWS, COLUMNS // GROUP, GROUP)
        amax = tl.max(finite_magnitude(grouped), 2)
        found, stored = scale_for(amax, FP8_MAX, scales.data.dtype.element_ty == tl.uint8)
        group = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
        tl.store(address(scales, 0, m, group), stored, mask=(m < M) & (group * GROUP < K))
        y = (grouped * tl.math.div_rn(1.0, found)[:, :, None]).reshape(ROWS, COLUMNS)
    if FP8_MAX > 0:
        y = storable(y * factor, out.data, FP8_MAX)
    k = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(address(out, 0, m, k), y, mask=(m < M) & (k < K))
