"""FP8 quantization with a scale for the tensor, given or taken from the data, or for each group of a row's columns."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.rounding import divide, finite_magnitude, scale_for, storable
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    View,
    address,
    has_pdl,
    jit,
    launching,
    pdl_start,
    replayed,
    tl,
    triton_kernel,
    view,
    waves,
)
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.platform import platform_for_device

_TENSOR_TILE = 4096
_GROUP_TILE = 1024  # 8 values for each thread: 16 bytes of a 16-bit input
_LONGEST_IN_REGISTERS = 16384

_quantizer = partial(triton_kernel, formats=formats.SIGNATURES, tags={"determinism", "portability"})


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


@_quantizer("quantization.fp8", name="triton_quantize_fp8")
@replayed()
def quantize_per_tensor(
    x: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype = torch.float8_e4m3fn, *, find_scale: bool = False
) -> torch.Tensor:
    """`x / scale` in FP8. With `find_scale`, `scale` is an output."""
    M, K = x.shape
    columns = min(next_power_of_2(K), _TENSOR_TILE // 4)
    tile = (_TENSOR_TILE // columns, columns)
    grid = (ceil_div(M, tile[0]) * ceil_div(K, columns),)
    out = x.new_empty((M, K), dtype=dtype)
    amax = x.new_zeros(1, dtype=torch.int32) if find_scale else None
    with launching(x):
        if find_scale:
            _amax_kernel[grid](view(x), amax, M, K, *tile)
        _cast_kernel[grid](view(x), view(for_kernel(out)), scale, amax, M, K, *tile, formats.FP8_MAX[dtype])
    return out


@jit()
def _group_kernel(
    x: View,
    out: View,
    scales: View,
    K: tl.tensor,
    group_size: tl.tensor,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_PASS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    groups = tl.cdiv(K, group_size)
    tiles = tl.cdiv(groups, GROUPS)
    m = tl.program_id(0) // tiles
    group = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)
    ks = tl.arange(0, COLUMNS)[None, :]
    first = group[:, None] * group_size
    length = tl.minimum(group_size, K - first)

    if ONE_PASS:
        values = tl.load(address(x, 0, m, first + ks), mask=ks < length, other=0.0).to(tl.float32)
        largest = finite_magnitude(values)
    else:
        largest = tl.zeros((GROUPS, COLUMNS), tl.float32)
        for k in range(0, group_size, COLUMNS):
            part = tl.load(address(x, 0, m, first + k + ks), mask=k + ks < length, other=0.0).to(tl.float32)
            largest = tl.maximum(largest, finite_magnitude(part))
    scale, stored = scale_for(tl.max(largest, 1), FP8_MAX, scales.data.dtype.element_ty == tl.uint8)
    tl.store(address(scales, 0, m, group), stored, mask=group < groups)

    for k in range(0, COLUMNS if ONE_PASS else group_size, COLUMNS):
        inside = k + ks < length
        part = values if ONE_PASS else tl.load(address(x, 0, m, first + k + ks), mask=inside).to(tl.float32)
        quantized = storable(divide(part, scale[:, None], inside), out.data, FP8_MAX)
        tl.store(address(out, 0, m, first + k + ks), quantized, mask=inside)


def quantize_per_group(
    x: torch.Tensor, scales: torch.Tensor, group_size: int, dtype: torch.dtype, enable_pdl: bool
) -> torch.Tensor:
    """Return `x` in FP8, and fill `scales` of [M, groups]. A scale per token is one group to a row."""
    M, K = x.shape
    group_size = min(group_size, K)
    one_pass = group_size <= _LONGEST_IN_REGISTERS
    columns = next_power_of_2(group_size) if one_pass else _LONGEST_IN_REGISTERS // 2
    groups = max(_GROUP_TILE // columns, 1)
    out = x.new_empty((M, K), dtype=dtype)
    platform = platform_for_device(x.device)
    pdl = enable_pdl and has_pdl(platform)
    options = {"launch_pdl": True} if pdl else {}
    with launching(x):
        _group_kernel[(M * ceil_div(scales.shape[1], groups),)](
            *(view(x), view(for_kernel(out)), view(scales), K, group_size),
            *(groups, columns, one_pass, formats.FP8_MAX[dtype], pdl),
            num_warps=waves(min(max(columns // 512, 4), 16), platform),
            **options,
        )
    return out


@_quantizer(
    "quantization.fp8_with_scale",
    name="triton_quantize_fp8_with_scale",
    features={"column_major_scales", "pdl"},
    traits={"dtype": {torch.float8_e4m3fn}},
)
@replayed()
def quantize_with_scale(
    x: torch.Tensor,
    *,
    granularity: str,
    group_size: int | None,
    scale_encoding: str,
    dtype: torch.dtype,
    column_major_scales: bool = False,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    M, K = x.shape
    shape, scale_dtype = formats.scale_shape(M, K, granularity, group_size), formats.SCALE_ENCODINGS[scale_encoding]
    if granularity == "tensor":
        scales = x.new_empty(shape, dtype=scale_dtype)
        return quantize_per_tensor(x, scales, dtype, find_scale=True), scales
    if column_major_scales:
        scales = formats.empty_column_major(M, shape[1], scale_dtype, x.device)
    else:
        scales = x.new_empty(shape, dtype=scale_dtype)
    return quantize_per_group(x, scales, group_size or K, dtype, enable_pdl), scales
