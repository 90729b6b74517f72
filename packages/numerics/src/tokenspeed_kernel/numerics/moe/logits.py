"""Router logits whose winners do not depend on how a router rounds."""

import math

import torch

from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.problem import RouterProblem
from tokenspeed_kernel.numerics.moe.routing import rankings

# The least distances between a winner and a loser, and between two winners. An fp32 sigmoid is within 2^-20.
_MARGIN, _ORDER_MARGIN = 2.0**-12, 2.0**-16
_DRAWS = 200


def _unclear(ranks: torch.Tensor, count: int, *, ties: bool) -> torch.Tensor:
    """The rows whose best `count` rounding could change or reorder. Equal inputs round alike, so theirs is no risk."""
    gaps = -ranks.topk(min(count + 1, ranks.shape[1])).values.diff()
    order, boundary = gaps[:, : count - 1], gaps[:, count - 1 :]
    close = boundary < _MARGIN
    return ((order > 0) & (order < _ORDER_MARGIN)).any(1) | (close & (boundary > 0) if ties else close).any(1)


def _draw(source: InputGenerator, problem: RouterProblem, rows: torch.Tensor) -> torch.Tensor:
    """Fresh logits for the tokens `rows`."""
    logits = source.normal(len(rows), problem.experts)
    if problem.logits == "ties":
        # No negative ones: their sigmoids would give groups sums that are equal only before rounding.
        return logits.round().clamp_min(0)
    if problem.logits == "extreme":
        return (logits * 10000).clamp(-60000, 60000)
    if problem.logits == "nonfinite":
        luck, kind = source.uniform(*logits.shape), (rows % 5)[:, None]
        logits = logits.masked_fill((kind == 0) & (luck < 1 / 4), math.nan)
        logits = logits.masked_fill((kind == 1) & (luck < 1 / 2), -math.inf)
        # Fewer finite logits than winners, and then none.
        logits = logits.masked_fill((kind == 2) & (logits < logits.amax(1, keepdim=True)), -math.inf)
        return logits.masked_fill(kind == 3, math.nan).masked_fill(kind == 4, -math.inf)
    return logits


def router_inputs(
    source: InputGenerator, problem: RouterProblem, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Logits and a correction bias. Rows that are too close to call are drawn again."""
    routing, bias = problem.routing, None
    if problem.correction_bias:
        # About the spread of the best scores: it changes many choices, and leaves each expert a chance.
        bias = source.normal(problem.experts) / 8 - 0.5
        bias = (bias.fill_(0.25) if problem.logits == "ties" else bias).to(problem.correction_bias)
    tokens = 1 if problem.logits == "skewed" else problem.tokens
    logits = torch.empty(tokens, problem.experts, dtype=dtype, device=source.device)
    if logits.is_meta:
        return logits.new_empty(problem.tokens, problem.experts), bias
    rows, ties = torch.arange(tokens, device=source.device), problem.logits not in ("normal", "skewed")
    for _ in range(_DRAWS):
        logits[rows] = drawn = _draw(source, problem, rows).to(dtype)
        experts, groups = rankings(drawn, bias, routing)
        # The scores of a row without a finite logit are the same on every draw, and its winners are not compared.
        unclear = _unclear(experts, routing.top_k, ties=ties) | _unclear(groups, routing.chosen_groups, ties=ties)
        if not len(rows := rows[unclear & drawn.isfinite().any(1)]):
            return logits.expand(problem.tokens, -1).contiguous(), bias
    raise ValueError(f"found no {dtype} logits that clearly choose {routing.top_k} of {problem.experts} experts")
