"""The expert layer for gfx950 (MI350, MI355): MXFP4 weights times MXFP8 activations, on the scaled matrix instruction.

It compiles for gfx950, and its logic is checked on a CPU with a stand-in for Gluon. It has not run on an AMD GPU.

The weights stay as the checkpoint has them, so the portable kernel can take over at any call. x and the intermediate
rows get a scale for each 32 columns as they are made, and a checkpoint's static input scales are not needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.evidence import evidence
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.gluon import tiling
from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.triton.combine import combine
from tokenspeed_kernel.ops.moe.triton.route import route
from tokenspeed_kernel.ops.moe.triton.schedule import sort, unsorted
from tokenspeed_kernel.ops.moe.triton.tile import Projection
from tokenspeed_kernel.ops.quantization.triton.microscaled import quantize_mxfp8
from tokenspeed_kernel.ops.triton_support import Chain, launching
from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement, platform_for_device
from tokenspeed_kernel.registry import MAY_HANG, Priority, Shown, register_kernel

GFX950 = CapabilityRequirement(
    vendors=frozenset({"amd"}),
    min_arch_version=ArchVersion(9, 5),
    max_arch_version=ArchVersion(9, 5),
    required_features=frozenset({"lib:triton", "lib:gluon"}),
)


@register_kernel(
    "moe",
    "apply",
    name="gluon_mxfp4_moe_apply",
    solution="gluon",
    capability=GFX950,
    evidence=evidence(GFX950, Shown.INTERPRETED, Shown.COMPILED),
    signatures=[formats.signature(torch.bfloat16), formats.signature(torch.float16)],
    traits={
        "weight_dtype": {"mxfp4"},
        "activation": {"silu", "swiglu"},
        "routing_mode": {"kernel_routing", "precomputed_topk"},
        "internal_activation_dtype": {"fp8"},
        "activation_rounding": {"fp8"},
        "supports_all_to_all_ep": {False},
        "supports_bias": {False, True},
        "supports_deferred_finalize": {False, True},
        "supports_ep": {False, True},
    },
    priority=Priority.SPECIALIZED,
    tags={"latency", "throughput", MAY_HANG},
    launch_configs=tiling.launch_configs,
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
    plan: object = None,
    num_tokens_global: int | None = None,
    max_num_tokens_per_gpu: int | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Route, sort, quantize x, gate and up, down, combine. The last three arguments matter to other kernels only."""
    # These import Gluon, which a process on any other GPU need not wait for.
    from tokenspeed_kernel.ops.moe.gluon.project import project
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    require_gluon()
    layer, chain = layer_of(w), Chain(platform_for_device(x.device), enable_pdl)
    token_rows = config["token_rows"] if config else tiling.token_rows_for(len(x), layer.routing.top_k, layer.experts)
    with launching(x):
        if topk_weights is None or topk_ids is None:
            topk_weights, topk_ids = route(router_logits, correction_bias_of(w), layer.routing, torch.int32, chain)
        schedule = unsorted(topk_ids) if token_rows == tiling.UNSORTED else sort(topk_ids, layer, token_rows, chain)
        up, down = Projection.of(w, layer, gated=True), Projection.of(w, layer, gated=False)
        codes, scales = (part.view(torch.uint8) for part in quantize_mxfp8(x))
        inner, inner_scales = project(codes, scales, up, layer, schedule, token_rows, x.dtype)
        rows, _ = project(inner, inner_scales, down, layer, schedule, token_rows, x.dtype)
        if do_finalize:
            return combine(rows, topk_weights, schedule.index, chain)
    return rows, topk_weights.float(), schedule.index
