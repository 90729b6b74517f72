"""Routing in float64, and how far a right router's weights can be from it."""

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.ops.moe.layer import Routing

# Stands in for a rank of -inf or NaN, which leaves -inf itself to the experts that must not win.
_LAST = -1e300
# Per unit of its argument, and twice more: a change of base, the approximate exp2, and a division.
EXP_STEP = 2.0**-21


class Routes(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor
    error: torch.Tensor  # the bound on each weight


def _winners(ranks: torch.Tensor, count: int) -> torch.Tensor:
    """`argmax` gives the first of equals."""
    remaining, found = ranks.clone(), []
    for _ in range(count):
        found.append(remaining.argmax(1, keepdim=True))
        remaining.scatter_(1, found[-1], -math.inf)
    return torch.cat(found, 1)


def rankings(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """What the experts are ranked by, which is -inf outside the chosen groups, and what the groups are ranked by."""
    ranks = logits.double()
    if routing.scoring == "sigmoid":
        ranks = 1 / (1 + (-ranks).exp()) + (0.0 if bias is None else bias.double())
    grouped = ranks.nan_to_num(nan=_LAST, neginf=_LAST).reshape(len(ranks), routing.groups, -1)
    groups = grouped.sort(descending=True).values[..., :2].sum(-1).clamp_min(_LAST)
    chosen = torch.zeros_like(groups, dtype=torch.bool).scatter_(1, _winners(groups, routing.chosen_groups), True)
    return grouped.where(chosen[..., None], -math.inf).flatten(1), groups


def route(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> Routes:
    ids = _winners(rankings(logits, bias, routing)[0], routing.top_k)
    logits = logits.double().nan_to_num(nan=-math.inf, neginf=-math.inf)
    arguments = logits.gather(1, ids).abs().nan_to_num(posinf=0.0)
    if routing.scoring == "softmax":
        scores = (logits - logits.amax(1, keepdim=True)).exp()
        weights = scores.gather(1, ids)
        weights = weights / (weights if routing.normalize else scores).sum(1, keepdim=True)
    else:
        weights = 1 / (1 + (-logits.gather(1, ids)).exp())
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    # A score errs by its own argument, and its divisor by the mean of its terms' errors and by their fp32 sum.
    mean_argument = (arguments * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp_min(1e-300)
    share = EXP_STEP * (4 + arguments + 3 * mean_argument) + (logits.shape[1] + 16) * FP32_STEP
    # A score below fp32's normal range may be flushed to zero, before it is divided by as little as 1e-20.
    flushed = torch.finfo(torch.float32).tiny * 1e20
    return Routes(weights * routing.scale, ids, (weights * share + flushed) * abs(routing.scale))
