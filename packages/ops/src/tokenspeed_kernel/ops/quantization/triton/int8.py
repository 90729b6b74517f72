"""INT8 quantization with a scale for each row, given or taken from the data."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.triton.rounding import as_bits, as_float, divide, scale_for
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    View,
    address,
    early,
    jit,
    launching,
    pdl_start,
    replayed,
    tl,
    triton_kernel,
    view,
)

_LONGEST_IN_REGISTERS = 16384


@jit()
def _int8_kernel(
    x: View,
    given: tl.tensor | None,
    out: View,
    scales: View,
    K: tl.tensor,
    COLUMNS: tl.constexpr,
    ONE_PASS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    m, ks = tl.program_id(0), tl.arange(0, COLUMNS)
    values = tl.load(address(x, 0, m, ks), mask=ks < K, other=0.0).to(tl.float32)
    largest = as_bits(values) & 0x7FFFFFFF  # Magnitudes sort as their bits do, and inf and NaN come last.
    if not ONE_PASS:
        for k in range(COLUMNS, K, COLUMNS):
            part = tl.load(address(x, 0, m, k + ks), mask=k + ks < K, other=0.0).to(tl.float32)
            largest = tl.maximum(largest, as_bits(part) & 0x7FFFFFFF)
    amax = tl.max(largest)
    is_finite = amax < 0x7F800000
    scale = scale_for(as_float(amax), 127.0, False)[0] if given is None else tl.load(given)
    tl.store(address(scales, 0, m, 0), tl.where(is_finite, scale, float("nan")))

    for k in range(0, COLUMNS if ONE_PASS else K, COLUMNS):
        inside = k + ks < K
        part = values if ONE_PASS else tl.load(address(x, 0, m, k + ks), mask=inside).to(tl.float32)
        quotient = tl.where(is_finite, tl.clamp(divide(part, scale, inside), -128.0, 127.0), 0.0)
        # A float32 of 1.5 * 2^23 counts in ones, so the sum rounds to nearest even and ends in the code's bits.
        tl.store(address(out, 0, m, k + ks), as_bits(quotient + 12582912.0).to(tl.int8), mask=inside)


@triton_kernel(
    "quantization.int8",
    name="triton_quantize_int8",
    formats=formats.SIGNATURES,
    features={"pdl"},
    tags={"determinism", "portability"},
)
@replayed()
def quantize_rows(
    x: torch.Tensor, scale: torch.Tensor | None, *, values: torch.Tensor, scales: torch.Tensor, enable_pdl: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    M, K = x.shape
    one_pass = K <= _LONGEST_IN_REGISTERS
    columns = next_power_of_2(K) if one_pass else _LONGEST_IN_REGISTERS // 2
    options = early(x, enable_pdl, warps=min(max(columns // 512, 4), 16))
    with launching(x):
        _int8_kernel[(M,)](view(x), scale, view(values), view(scales), K, columns, one_pass, **options)
    return values, scales
