"""An activation of each row's first half times its second half, before an optional quantization."""

from __future__ import annotations

import math
from functools import partial

import torch

from tokenspeed_kernel.ops.activation.formats import MODES
from tokenspeed_kernel.ops.quantization.triton.epilogue import quantizing, row_factor, row_kernel, store_result
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import View, address, early, jit, launching, pdl_start, replayed, tl, view
from tokenspeed_kernel.ops.triton_support.rows import pieces, whole_rows


@jit()
def _gated(
    x: View,
    m: tl.tensor,
    k: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    rate: tl.tensor,
    limit: tl.tensor | None,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    inside = (m < M) & (k < K)
    gate = tl.load(address(x, 0, m, k), mask=inside, other=0.0).to(tl.float32)
    up = tl.load(address(x, 0, m, k + K), mask=inside, other=0.0).to(tl.float32)
    if limit is not None:
        gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if ACTIVATION == "gelu":
        active = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is sigmoid(2 z), which does not cancel
        active = gate / (1.0 + tl.exp2(gate * (-2.302208198144325 - 0.1029432395800235 * gate * gate)))
    else:
        active = gate / (1.0 + tl.exp2(gate * rate))
    return active * (up + 1.0 if ACTIVATION == "swiglu_oai" else up)


@jit(varying=("M",))
def _gated_kernel(
    x: View,
    rate: tl.tensor,
    limit: tl.tensor | None,
    M: tl.tensor,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    out: View,
    scales: View | None,
    scale: tl.tensor | None,
    GROUP: tl.constexpr,
    FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `STEPS` tiles of a row. It needs more than one only for the scale of a very long row."""
    if PDL:
        pdl_start()
    PIECES: tl.constexpr = (K + COLUMNS * STEPS - 1) // (COLUMNS * STEPS)
    m = (tl.program_id(0) // PIECES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first, ks = tl.program_id(0) % PIECES * COLUMNS, tl.arange(0, COLUMNS)[None, :]
    y = _gated(x, m, first + ks, M, K, rate, limit, ACTIVATION)
    largest = finite_magnitude(y)
    for step in range(1, STEPS):
        more = _gated(x, m, step * COLUMNS + ks, M, K, rate, limit, ACTIVATION)
        largest = tl.maximum(largest, finite_magnitude(more))
    factor = row_factor(tl.max(largest, 1, keep_dims=True), scales, scale, m, M, GROUP, FP8_MAX)
    store_result(y, factor, out, scales, m, first, M, K, GROUP, FP8_MAX)
    for step in range(1, STEPS):
        more = _gated(x, m, step * COLUMNS + ks, M, K, rate, limit, ACTIVATION)
        store_result(more, factor, out, scales, m, step * COLUMNS, M, K, GROUP, FP8_MAX)


@row_kernel("activation.act_and_mul_quantize_fp8", traits={"dtype": {torch.float8_e4m3fn}})
@replayed()
def act_and_mul_quantize_fp8(
    x: torch.Tensor,
    activation: str,
    alpha: float,
    limit: float,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    M, K = out.shape
    per_token = scales is not None and group_size is None
    tile = whole_rows(K) if per_token else pieces(K, group_size)
    steps = ceil_div(K, tile.columns) if per_token else 1
    with launching(x):
        _gated_kernel[(ceil_div(M, tile.rows) * ceil_div(K, tile.columns * steps),)](
            *(view(x), -alpha * math.log2(math.e), float(limit) if limit < math.inf else None, M, K),
            *(activation, tile.rows, tile.columns, steps),
            **quantizing(out, scales, scale, group_size),
            **early(x, enable_pdl, tile.warps),
        )
    return out, scales


def act_and_mul(
    activation: str,
    x: torch.Tensor,
    out: torch.Tensor,
    alpha: float = 1.0,
    limit: float = math.inf,
    enable_pdl: bool = False,
) -> torch.Tensor:
    return act_and_mul_quantize_fp8(x, activation, alpha, limit, out, None, None, None, enable_pdl)[0]


for _activation, _mode in MODES.items():
    row_kernel(f"activation.{_mode}")(partial(act_and_mul, _activation))
