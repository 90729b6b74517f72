"""`moe.softmax_topk` and `moe.sigmoid_bias_topk`, and the routing that `moe.apply` shares with them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.check import is_main
from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    dtype_option,
    meta,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.harness.options import (
    choice,
    define,
    flag_option,
    integer_option,
    number_option,
    with_features,
)
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.quantization.fp8 import stored_dtype
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    batch_invariant,
    outputs_of,
    stream_cases,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.moe.formats import LOGIT_DTYPES, ROUTER_SIGNATURES, TopK, router_signature
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.ops.moe.routers import SIGMOID_BIAS_TOPK, SOFTMAX_TOPK
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

SCORING = {"softmax_topk": "softmax", "sigmoid_bias_topk": "sigmoid"}
LOGITS = ("normal", "skewed", "ties", "extreme", "nonfinite")
ROUTER_KEYS = ("tokens", "num_experts", "top_k")
_SOFTMAX_OPTIONS = ("normalize", "routed_scaling_factor", "logits", "enable_pdl")
SIGMOID_OPTIONS = (*_SOFTMAX_OPTIONS, "correction_bias", "n_group", "topk_group")

# The reference kernels. Scores are computed in fp32; winners come best first, and a tie goes to the lowest id.


def _nan_last(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values.isnan(), -math.inf)


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    """Positions along the last axis. `torch.topk` would break ties in any order."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


@reference_kernel("moe.softmax_topk", name="torch_moe_softmax_topk", formats=ROUTER_SIGNATURES)
@torch.no_grad()
def torch_moe_softmax_topk(
    router_logits: torch.Tensor, topk: int, renormalize: bool, routed_scaling_factor: float
) -> TopK:
    logits = _nan_last(router_logits.float())
    ids = _best(logits, topk).contiguous()
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    return weights * routed_scaling_factor, ids


@reference_kernel("moe.sigmoid_bias_topk", name="torch_moe_sigmoid_bias_topk", formats=ROUTER_SIGNATURES)
@torch.no_grad()
def torch_moe_sigmoid_bias_topk(
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor | None,
    topk: int,
    n_group: int,
    topk_group: int,
    normalize_topk_weights: bool,
    routed_scaling_factor: float,
) -> TopK:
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


def reference_routes(logits: torch.Tensor, routing: Routing, correction_bias: torch.Tensor | None) -> TopK:
    """The weights and ids that a layer's settings ask for."""
    if routing.scoring == "softmax":
        return torch_moe_softmax_topk(logits, routing.top_k, routing.normalize, routing.scale)
    return torch_moe_sigmoid_bias_topk(
        logits, correction_bias, routing.top_k, routing.groups, routing.chosen_groups, routing.normalize, routing.scale
    )


# The truth in float64, and how far a right router's weights can be from it.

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


def exact_routes(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> Routes:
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


def _routes(inputs: Inputs) -> Routes:
    top_k, scale = inputs["topk"], inputs["routed_scaling_factor"]
    if "renormalize" in inputs:
        return exact_routes(inputs["router_logits"], None, Routing(top_k, "softmax", inputs["renormalize"], scale))
    groups = inputs["n_group"], inputs["topk_group"]
    routing = Routing(top_k, "sigmoid", inputs["normalize_topk_weights"], scale, *groups)
    return exact_routes(inputs["router_logits"], inputs["correction_bias"], routing)


def evaluate(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    return _routes(inputs)[:2]


def tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, Tolerance]:
    """The ids are exact, and so is their order."""
    return Tolerance(_routes(inputs).error.nan_to_num(nan=0.0), 0.0), Tolerance(0.0, 0.0)


def canonical(result: Any, inputs: Inputs) -> Any:
    """A row without a finite logit may have any weights, and any ids that are valid and distinct."""
    logits, outputs = inputs["router_logits"], outputs_of(result)
    if [output.shape for output in outputs] != [(len(logits), inputs["topk"])] * 2:
        return result
    ids = outputs[1].sort().values
    if bool((ids[:, 0] < 0).any() | (ids[:, -1] >= logits.shape[1]).any() | (ids.diff() == 0).any()):
        raise KernelFault("gave a token an id that is out of range, or the same id twice")
    return [output.masked_fill(~logits.isfinite().any(1, keepdim=True), 0) for output in outputs]


# The inputs: logits whose winners do not depend on how a router rounds.

# The least distances between a winner and a loser, and between two winners. An fp32 sigmoid is within 2^-20.
_MARGIN, _ORDER_MARGIN = 2.0**-12, 2.0**-16
_DRAWS = 200


@attrs.frozen(kw_only=True)
class RouterProblem:
    tokens: int
    experts: int
    routing: Routing
    logits: str  # one of LOGITS
    correction_bias: torch.dtype | None
    enable_pdl: bool


def float_dtype(params: Params, key: str, default: str | None = None) -> torch.dtype | None:
    value = params.get(key, default)
    dtype: torch.dtype | None = choice(key, dtype_option(value), LOGIT_DTYPES) if value else None
    return dtype


def number(params: Params, key: str, default: float) -> float:
    value = number_option(params, key)
    return default if value is None else float(value)


def parse_router(scoring: str, params: Params, tokens: int, experts: int, top_k: int) -> RouterProblem:
    groups, chosen = (integer_option(params, key, least=1) for key in ("n_group", "topk_group"))
    if scoring == "softmax" and (groups > 1 or params.get("correction_bias")):
        raise ValueError("groups and a correction bias need scoring=sigmoid")
    if experts % groups or chosen > groups:
        raise ValueError(f"n_group ({groups}) must divide num_experts ({experts}) and reach topk_group ({chosen})")
    if top_k > (eligible := experts // groups * chosen):
        raise ValueError(f"top_k ({top_k}) cannot exceed the {eligible} experts that a token chooses from")
    normalize = flag_option({"normalize": True, **params}, "normalize")
    return RouterProblem(
        tokens=tokens,
        experts=experts,
        routing=Routing(top_k, scoring, normalize, number(params, "routed_scaling_factor", 1.0), groups, chosen),
        logits=choice("logits", params.get("logits", "normal"), LOGITS),
        correction_bias=float_dtype(params, "correction_bias", "fp32" if scoring == "sigmoid" else None),
        enable_pdl=flag_option(params, "enable_pdl"),
    )


def router_problem(scoring: str, params: Params) -> RouterProblem:
    options = _SOFTMAX_OPTIONS if scoring == "softmax" else SIGMOID_OPTIONS
    return parse_router(scoring, params, *sizes(params, *ROUTER_KEYS, options=options))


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


class RouterInputGenerator(InputGenerator):
    def generate(self, **shape: Any) -> Inputs:
        problem = router_problem(SCORING[self.op_mode], shape)
        routing, (logits, bias) = problem.routing, router_inputs(self, problem, self.dtype)
        inputs = {"router_logits": logits, "topk": routing.top_k, "routed_scaling_factor": routing.scale}
        inputs |= self.hints(shape)
        if routing.scoring == "softmax":
            return inputs | {"renormalize": routing.normalize}
        groups = {"n_group": routing.groups, "topk_group": routing.chosen_groups}
        return inputs | groups | {"correction_bias": bias, "normalize_topk_weights": routing.normalize}


# The edge cases, the cost and the definitions.


def _shape(*row: int) -> dict[str, int]:
    return dict(zip(ROUTER_KEYS, row, strict=True))


def _cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> Iterator[Case]:
    """The logits' dtype changes only how they are loaded, so one signature meets most cases: bf16 if possible."""
    sigmoid = SCORING[spec.mode] == "sigmoid"
    base = _shape(10, 24, 5) if platform.is_cpu else _shape(67, 160, 6)
    groups = {"n_group": 4 if platform.is_cpu else 8, "topk_group": 2} if sigmoid else {}
    every = {"normalize": False, "routed_scaling_factor": 2.5, **groups}
    yield Case(base, every | {"logits": "nonfinite"}, name="every option", layouts={"router_logits": layouts.strided})
    if not is_main(spec, signature):
        return
    yield Case(base, {"normalize": False}, name="not normalized")
    yield Case(base, {"routed_scaling_factor": 2.5}, name="scaled")
    yield Case(base, {"enable_pdl": True}, name="pdl")
    for pattern in LOGITS[2:]:
        yield Case(base, {"logits": pattern}, name=f"{pattern} logits")
    yield Case(_shape(3, 5, 5), name="every expert")
    if sigmoid:
        yield Case(base, groups | {"correction_bias": "bf16"}, name="groups")
        yield Case(base, groups | {"logits": "ties"}, name="tied groups")
        yield Case(base, {"correction_bias": None}, name="no bias")
        yield Case(_shape(3, 6, 2), {"n_group": 6, "topk_group": 3}, name="groups of one")
    if "determinism" in spec.tags:
        yield Case(base, groups, name="batch invariance", run=batch_invariant({"router_logits": 0}, (1, 3)))
    if platform.is_cpu:
        return
    for layout in layouts.padded, layouts.misaligned, layouts.odd_pitch, layouts.transposed, layouts.broadcast:
        placed = {"router_logits": layout, "correction_bias": layouts.misaligned}
        yield Case(base, every, name=layout.__name__, layouts=placed)
    if sigmoid:
        deepseek = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
        yield Case(_shape(4096, 256, 8), deepseek, name="DeepSeek-V3")
    yield Case(_shape(70001, 24, 2), every, name="more tokens than a grid axis")
    for axis in 0, 1:
        yield Case(base, every, name=f"past 2^31 in axis {axis}", layouts={"router_logits": layouts.far(axis)})
    if spec.solution != "reference":
        yield from stream_cases(base, every)


def _problem(op: Op[TopK], signature: FormatSignature, params: Params) -> Problem:
    problem = router_problem(SCORING[op.mode], params)
    logits = meta((problem.tokens, problem.experts), stored_dtype(signature, "router_logits"))
    return op.problem(router_logits=logits, topk=problem.routing.top_k)


def router_cost(scoring: str, signature: FormatSignature, params: Params) -> Cost:
    problem = router_problem(scoring, params)
    scores, winners = problem.tokens * problem.experts, problem.tokens * problem.routing.top_k
    moved = {"router_logits": scores * stored_dtype(signature, "router_logits").itemsize, "weights": 4 * winners}
    return Cost(scores, moved | {"ids": winners * (8 if scoring == "softmax" else 4)})


def _register_router(op: Op[TopK], ids: torch.dtype, experts: int) -> None:
    define(
        op.id,
        router_signature,
        generator=RouterInputGenerator,
        tolerance=tolerance,
        standard_shapes=sized(
            [(1, 1, 1), (1, 128, 8), (33, 16, 1), (3, 60, 4), (300, 384, 8), (4099, 512, 10)],
            cpu=[(1, 1, 1), (3, 60, 4), (33, 384, 10)],
            interpreter=[(1, 1, 1), (3, 60, 4)],
            keys=ROUTER_KEYS,
        ),
        timing_shapes=sized(
            [(tokens, experts, 8) for tokens in (1, 64, 4096)], interpreter=[(1, experts, 8)], keys=ROUTER_KEYS
        ),
        hazards=with_features(_cases),
        problem=partial(_problem, op),
        cost=partial(router_cost, SCORING[op.mode]),
        canonical=canonical,
        output_dtypes=lambda inputs: (torch.float32, ids),
        evaluate=evaluate,
    )


_register_router(SOFTMAX_TOPK, torch.int64, 128)
_register_router(SIGMOID_BIAS_TOPK, torch.int32, 256)
