"""Fused MoE on INT4, MXFP4 or NVFP4 weights, which stay as the checkpoint has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import Tile
from tokenspeed_kernel.ops.moe.formats import BF16, FP16, Result, portable_traits
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton.fused_moe import combine, fastest_moe
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.routers import route
from tokenspeed_kernel.ops.moe.triton.schedule import sort, unsorted
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.triton_support import Chain, launching
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority


def gluon_mixed_moe(*, x: torch.Tensor, w: Any, config: Mapping[str, int] | None = None, **call: Any) -> Result:
    layer, options = layer_of(w), dict(config or {"tokens": 16, "rows": 64, "step": 256})
    from tokenspeed_kernel.ops.moe.gluon_sm90.mixed_gemm import project
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    narrow, sorts = options.pop("narrow", 0), options.pop("sort", 1)
    t = Tile(**options)
    chain = Chain(platform_for_device(x.device), call.get("enable_pdl", False))
    weights, ids = call.get("topk_weights"), call.get("topk_ids")
    with launching(x):
        if weights is None or ids is None:
            weights, ids = route(call["router_logits"], correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = sort(ids, layer, t.tokens, chain) if sorts else unsorted(ids)
        inner = project(x, Projection.of(w, layer, "w13"), layer, schedule, t, narrow, chain)
        rows = project(inner, Projection.of(w, layer, "w2"), layer, schedule, t, narrow, chain)
        if call.get("do_finalize", True):
            return combine(rows, weights, schedule.index, chain)
    return rows, weights.float(), schedule.index


for _weights in "int4", "mxfp4", "nvfp4":
    sm90_kernel(
        "moe.apply",
        name=f"gluon_sm90_{_weights}_moe_apply",
        formats=(BF16,),
        priority=Priority.PORTABLE - 1,
        traits=portable_traits(_weights),
        tags={"latency", "throughput", MAY_HANG},
        launch_configs=lambda *_: [],
    )(gluon_mixed_moe)
