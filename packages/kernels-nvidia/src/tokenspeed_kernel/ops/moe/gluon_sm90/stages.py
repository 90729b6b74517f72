"""What comes before and after the experts' two projections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.formats import Result
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton.fused_moe import combine
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.routers import route
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, sort
from tokenspeed_kernel.ops.triton_support import Chain, launching
from tokenspeed_kernel.platform import platform_for_device

Experts = Callable[[Projection, Projection, Schedule, Chain], torch.Tensor]
"""Launches both projections, and returns a row for each routed row."""


def run_layer(x: torch.Tensor, w: Any, call: Mapping[str, Any], tile: int, experts: Experts) -> Result:
    """Route, sort into tiles of so many rows, run the experts, combine."""
    # This imports Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    layer, chain = layer_of(w), Chain(platform_for_device(x.device), call.get("enable_pdl", False))
    weights, ids = call.get("topk_weights"), call.get("topk_ids")
    with launching(x):
        if weights is None or ids is None:
            weights, ids = route(call["router_logits"], correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = sort(ids, layer, tile, chain)
        rows = experts(Projection.of(w, layer, "w13"), Projection.of(w, layer, "w2"), schedule, chain)
        if call.get("do_finalize", True):
            return combine(rows, weights, schedule.index, chain)
    return rows, weights.float(), schedule.index
