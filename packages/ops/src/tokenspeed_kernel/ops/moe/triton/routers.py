"""The routers as ops of their own."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.ops.moe.triton.route import route
from tokenspeed_kernel.ops.triton_support import TRITON, Chain, launching
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import Priority, register_kernel

_register = partial(
    register_kernel,
    "moe",
    solution="triton",
    features={"pdl"},
    capability=TRITON,
    evidence=portable_evidence(TRITON),
    signatures=[formats.router_signature(dtype) for dtype in formats.LOGIT_DTYPES],
    priority=Priority.PORTABLE,
    tags={"determinism", "portability"},
)


@_register("softmax_topk")
def triton_moe_softmax_topk(
    router_logits: torch.Tensor, topk: int, renormalize: bool, routed_scaling_factor: float, enable_pdl: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    routing = Routing(topk, "softmax", renormalize, routed_scaling_factor)
    chain = Chain(platform_for_device(router_logits.device), enable_pdl)
    with launching(router_logits):
        return route(router_logits, None, routing, torch.int64, chain)


@_register("sigmoid_bias_topk")
def triton_moe_sigmoid_bias_topk(
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor | None,
    topk: int,
    n_group: int,
    topk_group: int,
    normalize_topk_weights: bool,
    routed_scaling_factor: float,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    routing = Routing(topk, "sigmoid", normalize_topk_weights, routed_scaling_factor, n_group, topk_group)
    chain = Chain(platform_for_device(router_logits.device), enable_pdl)
    with launching(router_logits):
        return route(router_logits, correction_bias, routing, torch.int32, chain)
