"""One projection of every expert on the FP8 tensor cores, for sorted rows and block FP8 on both sides.

The weights are e4m3fn, and the activations have the GPU's own FP8 type.
"""

from __future__ import annotations

import attrs
import torch

from tokenspeed_kernel.ops.gemm.triton.configs import Tile
from tokenspeed_kernel.ops.gemm.triton.mainloop import Activations, load_activations, load_weights
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, read_tile
from tokenspeed_kernel.ops.moe.triton.tile import Projection, finish, fp8_block, source_rows, store, weight_rows
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.ops.quantization.triton.rounding import finite_magnitude, scale_for
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, tl, view
from tokenspeed_kernel.ops.triton_support.e4m3 import for_product, for_rounding, operand, regained
from tokenspeed_kernel.ops.triton_support.matrix import matrix_options


@jit()
def _columns(
    x: Activations,
    x_scales: tl.tensor,
    w: View,
    scales: View,
    bias: View | None,
    expert: tl.tensor,
    first_column: tl.tensor,
    activation: tl.tuple,
    F: tl.constexpr,
    STAGES: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tl.tensor:
    """The result of 128 weight rows. The gate rows among them share a block of scales, and so do the up rows."""
    rows, half = weight_rows(first_column, tl.arange(0, 128), F)
    first = tl.minimum(first_column, F.N - 1) * (2 if F.interleaved else 1)
    at_w, at_scales = address(w, expert, rows, 0), address(scales, expert, fp8_block(first, 0, F), 0)
    PACK: tl.constexpr = 4 if w.data.dtype.element_ty == tl.uint32 else 1
    sums = tl.zeros((x.rows.shape[0], 128), tl.float32)
    for k in tl.range(0, F.K, 128, num_stages=STAGES):
        scale = tl.load(at_scales + k // 128)
        if F.gated and not F.interleaved:
            up_scale = tl.load(address(scales, expert, fp8_block(first + F.N, 1, F), 0) + k // 128)
            scale = tl.where(half[None, :] == 1, up_scale, scale)
        scale *= tl.load(x_scales + k // 128, mask=x.used, other=0.0)[:, None]
        a, b = load_activations(x, k, F.K, 128), load_weights(at_w, k // PACK, F.K // PACK, 128 // PACK)
        sums += tl.dot(a, operand(b, FNUZ).T) * scale
    return finish(regained(sums, w.data, FNUZ), bias, expert, rows, activation, F)


@jit()
def _project_fp8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: View,
    scales: View,
    bias: View | None,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    table: tl.tensor,
    tokens: tl.tensor,
    activation: tl.tuple,
    F: tl.constexpr,
    T: tl.constexpr,
    LIMIT: tl.constexpr,
    FNUZ: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    blocks = tl.cdiv(F.N, 128)
    block = tl.program_id(0) % blocks
    expert, first_row, count = read_tile(table, tl.program_id(0) // blocks)
    if count == 0:
        return
    rows, used = first_row + tl.arange(0, T.tokens), tl.arange(0, T.tokens) < count
    sources = source_rows(rows, used, tokens, F).to(tl.int64)
    a, a_scales = Activations(x + sources * F.K, 1, used), x_scales + sources * ((F.K + 127) // 128)
    values = _columns(a, a_scales, w, scales, bias, expert, block * 128, activation, F, T.stages, FNUZ)
    if out_scales is None:
        store(out, values, rows, used, block * 128, F.N)
    else:
        # Gate and up make 64 columns of 128 rows. A second pass completes the block, which can then be quantized.
        values = values.to(tl.bfloat16)
        more = _columns(a, a_scales, w, scales, bias, expert, block * 128 + 64, activation, F, T.stages, FNUZ)
        first = values.to(tl.float32)
        scale, _ = scale_for(tl.max(tl.maximum(finite_magnitude(first), finite_magnitude(more)), 1), LIMIT, False)
        tl.store(out_scales + rows.to(tl.int64) * blocks + block, scale, mask=used)
        store(out, for_rounding(first * (1 / scale)[:, None]), rows, used, block * 128, F.N)
        store(out, for_rounding(more * (1 / scale)[:, None]), rows, used, block * 128 + 64, F.N)


def project_fp8(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    p: Projection,
    layer: Layer,
    schedule: Schedule,
    t: Tile,
    dtype: torch.dtype,
    chain: Chain,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a row for each routed row, and their scales: gate and up give FP8, and down gives `dtype`."""
    assert p.scales is not None
    platform, weight = chain.platform, for_product(p.weight, chain.platform)
    form, rows, blocks = p.form, len(schedule.index), ceil_div(p.form.N, 128)
    out = x.new_empty((rows, form.N), dtype=x.dtype if form.gated else dtype)
    out_scales = x.new_empty((rows, blocks), dtype=torch.float32) if form.gated else None
    # Down's sums are short, so a third program on each SM has start-up to hide. Three fit with 168 registers.
    options = {"maxnreg": 168} if platform.is_hopper and not form.gated else {}
    _project_fp8_kernel[(schedule.tiles * blocks,)](
        *(x, x_scales, view(weight), view(p.scales), None if p.bias is None else view(p.bias), out, out_scales),
        *(schedule.table, schedule.tokens, tuple(map(float, attrs.astuple(layer.activation))), form, t),
        *(FP8_MAX[x.dtype], platform.is_fp8e4m3fnuz),
        **matrix_options(t.warps, t.stages, platform, fp8=True),
        **options,
        **chain.next(),
    )
    return out, out_scales
