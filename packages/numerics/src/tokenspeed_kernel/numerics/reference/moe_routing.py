"""Reference routers. Scores are computed in fp32; winners come best first, and a tie goes to the lowest id."""

import math

import torch

from tokenspeed_kernel.ops.moe.formats import LOGIT_DTYPES, router_signature
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = ["route", "torch_moe_sigmoid_bias_topk", "torch_moe_softmax_topk"]

_SIGNATURES = [router_signature(dtype) for dtype in LOGIT_DTYPES]


def _nan_last(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values.isnan(), -math.inf)


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    """Positions along the last axis. `torch.topk` would break ties in any order."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


@register_kernel(
    "moe",
    "softmax_topk",
    name="torch_moe_softmax_topk",
    solution="reference",
    signatures=_SIGNATURES,
    priority=Priority.REFERENCE,
    tags={"portability"},
)
@torch.no_grad()
def torch_moe_softmax_topk(
    router_logits: torch.Tensor, topk: int, renormalize: bool, routed_scaling_factor: float
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _nan_last(router_logits.float())
    ids = _best(logits, topk).contiguous()
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    return weights * routed_scaling_factor, ids


@register_kernel(
    "moe",
    "sigmoid_bias_topk",
    name="torch_moe_sigmoid_bias_topk",
    solution="reference",
    signatures=_SIGNATURES,
    priority=Priority.REFERENCE,
    tags={"portability"},
)
@torch.no_grad()
def torch_moe_sigmoid_bias_topk(
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor | None,
    topk: int,
    n_group: int,
    topk_group: int,
    normalize_topk_weights: bool,
    routed_scaling_factor: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = router_logits.float().sigmoid()
    ranks = _nan_last(scores if correction_bias is None else scores + correction_bias.float())
    size = scores.shape[1] // n_group
    group_ranks = ranks.unflatten(1, (n_group, size)).topk(min(2, size)).values.sum(-1)
    groups = _best(_nan_last(group_ranks), topk_group).sort().values
    eligible = (groups[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)
    ids = eligible.gather(1, _best(ranks.gather(1, eligible), topk))
    weights = scores.gather(1, ids).nan_to_num(0.0)
    if normalize_topk_weights:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * routed_scaling_factor, ids.int()


def route(
    logits: torch.Tensor, routing: Routing, correction_bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and ids that a layer's settings ask for."""
    if routing.scoring == "softmax":
        return torch_moe_softmax_topk(logits, routing.top_k, routing.normalize, routing.scale)
    return torch_moe_sigmoid_bias_topk(
        logits, correction_bias, routing.top_k, routing.groups, routing.chosen_groups, routing.normalize, routing.scale
    )
