"""Fused MoE for gfx950 (MI350, MI355): MXFP4 weights times MXFP8 activations, on the scaled matrix instruction.

It compiles for gfx950, and its logic is checked on a CPU with a stand-in for Gluon. It has not run on an AMD GPU.

The weights stay as the checkpoint has them, so the portable kernel can take over at any call. x and the intermediate
rows get a scale for each 32 columns as they are made, and a checkpoint's static input scales are not needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.formats import BF16, FP16, Result, kernel_traits
from tokenspeed_kernel.ops.moe.gluon import configs
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton.fused_moe import combine
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.routers import route
from tokenspeed_kernel.ops.moe.triton.schedule import sort, unsorted
from tokenspeed_kernel.ops.quantization.triton.microscaled import quantize_mxfp8
from tokenspeed_kernel.ops.triton_support import Chain, launching, triton_kernel
from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority

GFX950 = CapabilityRequirement(
    vendors=frozenset({"amd"}),
    min_arch_version=ArchVersion(9, 5),
    max_arch_version=ArchVersion(9, 5),
    required_features=frozenset({"lib:triton", "lib:gluon"}),
)


@triton_kernel(
    "moe.apply",
    name="gluon_mxfp4_moe_apply",
    solution="gluon",
    on=GFX950,
    formats=(BF16, FP16),
    traits=kernel_traits(
        "mxfp4", internal_activation_dtype={"fp8"}, activation_rounding={"fp8"}, supports_uneven_ep={False, True}
    ),
    priority=Priority.SPECIALIZED,
    tags={"latency", "throughput", MAY_HANG},
    launch_configs=configs.launch_configs,
)
def gluon_mxfp4_moe_apply(
    *,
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
    """Route, sort, quantize x, gate and up, down, combine."""
    # These import Gluon, which a process on any other GPU need not wait for.
    from tokenspeed_kernel.ops.moe.gluon.grouped_gemm import project
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    layer, chain = layer_of(w), Chain(platform_for_device(x.device), enable_pdl)
    token_rows = config["token_rows"] if config else configs.token_rows_for(len(x), layer.routing.top_k, layer.experts)
    with launching(x):
        if topk_weights is None or topk_ids is None:
            topk_weights, topk_ids = route(router_logits, correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = unsorted(topk_ids) if token_rows == configs.UNSORTED else sort(topk_ids, layer, token_rows, chain)
        up, down = Projection.of(w, layer, "w13"), Projection.of(w, layer, "w2")
        codes, scales = (part.view(torch.uint8) for part in quantize_mxfp8(x))
        inner, inner_scales = project(codes, scales, up, layer, schedule, token_rows, x.dtype)
        rows = project(inner, inner_scales, down, layer, schedule, token_rows, x.dtype)[0]
        if do_finalize:
            return combine(rows, topk_weights, schedule.index, chain)
    return rows, topk_weights.float(), schedule.index
