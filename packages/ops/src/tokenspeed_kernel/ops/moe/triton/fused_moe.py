"""The portable fused MoE: route, sort, gate and up, down, combine.

4-bit weights stay packed in memory, and their input scales are not needed. With FP8 weights in blocks of 128, large
batches quantize their activations too, where the GPU has FP8.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.formats import BF16, FP16, FP32, Result, portable_traits
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton import configs
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection, project, project_fp8
from tokenspeed_kernel.ops.moe.triton.routers import route
from tokenspeed_kernel.ops.moe.triton.schedule import sort, unsorted
from tokenspeed_kernel.ops.quantization.triton.fp8 import quantize_per_group
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import (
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
from tokenspeed_kernel.registry import Priority

_COMBINE_BLOCK = 1024


@jit()
def _combine_kernel(
    rows: tl.tensor,
    weights: View,
    index: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    blocks = tl.cdiv(HIDDEN, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(index + token * TOP_K + choice).to(tl.int64)
        weight = tl.where(row >= 0, tl.load(address(weights, 0, token, choice)).to(tl.float32), 0.0)
        values = tl.load(rows + row * HIDDEN + columns, mask=(row >= 0) & (columns < HIDDEN), other=0.0)
        acc += weight * values.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, acc, mask=columns < HIDDEN)


def combine(rows: torch.Tensor, weights: torch.Tensor, index: torch.Tensor, chain: Chain) -> torch.Tensor:
    """The weighted sum of each token's expert rows, in float32 and in the order of its choices."""
    (tokens, top_k), hidden = weights.shape, rows.shape[1]
    out = rows.new_empty((tokens, hidden))
    _combine_kernel[(tokens * ceil_div(hidden, _COMBINE_BLOCK),)](
        rows,
        view(weights),
        index,
        out,
        hidden,
        top_k,
        _COMBINE_BLOCK,
        num_warps=waves(4, chain.platform),
        **chain.next(),
    )
    return out


def _to_fp8(x: torch.Tensor, chain: Chain) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.new_empty((len(x), ceil_div(x.shape[1], 128)), dtype=torch.float32)
    return quantize_per_group(x, scales, 128, chain.platform.fp8e4m3fn.dtype, "launch_pdl" in chain.next()), scales


def triton_moe(
    *,
    choose: Callable[..., configs.Strategy],
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
    **_: object,
) -> Result:
    """`moe.apply` by the strategy that `choose` gives."""
    layer, platform = layer_of(w), platform_for_device(x.device)
    strategy, chain = choose(layer, x, platform, **config or {}), Chain(platform, enable_pdl)
    with launching(x):
        if topk_weights is None or topk_ids is None:
            topk_weights, topk_ids = route(router_logits, correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = sort(topk_ids, layer, strategy.up.tokens, chain) if strategy.sort else unsorted(topk_ids)
        up, down = Projection.of(w, layer, "w13"), Projection.of(w, layer, "w2")
        if strategy.fp8_activations:
            inner, scales = project_fp8(*_to_fp8(x, chain), up, layer, schedule, strategy.up, x.dtype, chain)
            rows = project_fp8(inner, scales, down, layer, schedule, strategy.down, x.dtype, chain)[0]
        else:
            inner = project(x, up, layer, schedule, strategy.up, chain)
            rows = project(inner, down, layer, schedule, strategy.down, chain)
        if do_finalize:
            return combine(rows, topk_weights, schedule.index, chain)
    return rows, topk_weights.float(), schedule.index


# Each format has two kernels: the fastest for each batch, and one that gives a token the same result in any batch.
_moe_kernel = partial(triton_kernel, "moe.apply", formats=(BF16, FP16, FP32))
fastest_kernel = partial(
    _moe_kernel,
    priority=Priority.PORTABLE + 2,
    tags={"portability", "latency", "throughput"},
    launch_configs=configs.launch_configs,
)
invariant_kernel = partial(_moe_kernel, tags={"portability", "determinism"})
fastest_moe, invariant_moe = (partial(triton_moe, choose=choose) for choose in (configs.fastest, configs.invariant))

for _weights in "unquant", "fp8", "nvfp4", "mxfp8", "int4", "int8":
    _name, _rounding = f"triton_{_weights}_moe_apply", "fp8" if _weights == "fp8" else "input"
    fastest_kernel(name=_name, traits=portable_traits(_weights, _rounding))(fastest_moe)
    invariant_kernel(name=f"{_name}_invariant", traits=portable_traits(_weights))(invariant_moe)
