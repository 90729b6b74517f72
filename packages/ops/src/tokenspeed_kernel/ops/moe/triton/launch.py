"""The launches of one expert layer: route, sort, gate and up, down, combine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton.combine import combine
from tokenspeed_kernel.ops.moe.triton.project import project
from tokenspeed_kernel.ops.moe.triton.project_fp8 import project_fp8
from tokenspeed_kernel.ops.moe.triton.route import route
from tokenspeed_kernel.ops.moe.triton.schedule import sort, unsorted
from tokenspeed_kernel.ops.moe.triton.tile import Projection
from tokenspeed_kernel.ops.moe.triton.tiling import Strategy
from tokenspeed_kernel.ops.quantization.triton.per_group import quantize_per_group
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, launching
from tokenspeed_kernel.platform import platform_for_device


def to_fp8(x: torch.Tensor, chain: Chain) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.new_empty((len(x), ceil_div(x.shape[1], 128)), dtype=torch.float32)
    return quantize_per_group(x, scales, 128, chain.platform.fp8e4m3fn.dtype, "launch_pdl" in chain.next()), scales


def triton_moe(
    *,
    choose: Callable[..., Strategy],
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
    config: Mapping[str, int] | None = None,
    plan: object = None,
    num_tokens_global: int | None = None,
    max_num_tokens_per_gpu: int | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`moe.apply` by the strategy that `choose` gives. The last three arguments matter to other kernels only."""
    layer, platform = layer_of(w), platform_for_device(x.device)
    strategy, chain = choose(layer, x, platform, **config or {}), Chain(platform, enable_pdl)
    with launching(x):
        if topk_weights is None or topk_ids is None:
            topk_weights, topk_ids = route(router_logits, correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = sort(topk_ids, layer, strategy.up.tokens, chain) if strategy.sort else unsorted(topk_ids)
        up, down = Projection.of(w, layer, gated=True), Projection.of(w, layer, gated=False)
        if strategy.fp8_activations:
            inner, scales = project_fp8(*to_fp8(x, chain), up, layer, schedule, strategy.up, x.dtype, chain)
            rows, _ = project_fp8(inner, scales, down, layer, schedule, strategy.down, x.dtype, chain)
        else:
            inner = project(x, up, layer, schedule, strategy.up, chain)
            rows = project(inner, down, layer, schedule, strategy.down, chain)
        if do_finalize:
            return combine(rows, topk_weights, schedule.index, chain)
    return rows, topk_weights.float(), schedule.index
