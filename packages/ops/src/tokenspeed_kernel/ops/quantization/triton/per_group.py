"""Quantization with a scale for each group of columns in a row. A scale per token is one group to a row."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.rounding import divide, finite_magnitude, scale_for, storable
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, has_pdl, jit, launching, pdl_start, tl, view, waves
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.platform import platform_for_device

_TILE = 1024  # 8 values for each thread: 16 bytes of a 16-bit input
_LONGEST_IN_REGISTERS = 16384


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
    """Return `x` in FP8, and fill `scales` of [M, groups]."""
    M, K = x.shape
    group_size = min(group_size, K)
    one_pass = group_size <= _LONGEST_IN_REGISTERS
    columns = next_power_of_2(group_size) if one_pass else _LONGEST_IN_REGISTERS // 2
    groups = max(_TILE // columns, 1)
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
