"""`moe_softmax_topk` and `moe_sigmoid_bias_topk`."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.core.arguments import FLAG, FLOATS, PDL, Call, Input, Problem, Result, Sizes, Static
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import count, float32
from tokenspeed_kernel.ops.moe.formats import FLOAT_DTYPES, TopK, router_signature
from tokenspeed_kernel.ops.moe.layer import Routing

_TOPK = Static(int, lambda op, name, value: count(op, name, value, 1))


def optional_count(op: str, name: str, value: object) -> int | None:
    return None if value is None else count(op, name, value)


SOFTMAX_TOPK: Op[TopK] = Op(
    "moe.softmax_topk",
    name="moe_softmax_topk",
    varying=("tokens",),
    kernel_allocates=True,
    router_logits=Input("tokens experts", FLOATS),
    topk=_TOPK,
    renormalize=FLAG,
    routed_scaling_factor=Static(float, float32),
    enable_pdl=PDL,
    weights=Result("tokens topk", torch.float32),
    ids=Result("tokens topk", torch.int64),
)
SIGMOID_BIAS_TOPK: Op[TopK] = Op(
    "moe.sigmoid_bias_topk",
    name="moe_sigmoid_bias_topk",
    varying=("tokens",),
    kernel_allocates=True,
    router_logits=Input("tokens experts", FLOATS),
    correction_bias=Input("experts", FLOAT_DTYPES, optional=True),
    topk=_TOPK,
    routed_scaling_factor=Static(float, float32),
    normalize_topk_weights=FLAG,
    n_group=Static(int, optional_count),
    topk_group=Static(int, optional_count),
    enable_pdl=PDL,
    weights=Result("tokens topk", torch.float32),
    ids=Result("tokens topk", torch.int32),
)


@SOFTMAX_TOPK.check
def _(a: Call, size: Sizes) -> None:
    size.topk = a.topk
    checked_groups(SOFTMAX_TOPK.name, "topk", size.experts, a.topk, None, None)


@SIGMOID_BIAS_TOPK.check
def _(a: Call, size: Sizes) -> None:
    size.topk = a.topk
    a.n_group, a.topk_group = checked_groups(
        SIGMOID_BIAS_TOPK.name, "topk", size.experts, a.topk, a.n_group, a.topk_group
    )


@SOFTMAX_TOPK.describe
@SIGMOID_BIAS_TOPK.describe
def _(a: Call, size: Sizes) -> Problem:
    bias = getattr(a, "correction_bias", None)
    return Problem(
        router_signature(a.router_logits.dtype),
        shape={"tokens": size.tokens, "num_experts": size.experts, "top_k": size.topk},
        views={} if bias is None or bias.is_contiguous() else {"correction_bias": torch.Tensor.contiguous},
    )


def moe_softmax_topk(
    router_logits: torch.Tensor,
    topk: int,
    *,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> TopK:
    """The `topk` largest of each row of logits [T, experts], as (float32 weights, int64 ids), best first.

    A weight is the softmax over all experts, or over the winners if `renormalize`, times `routed_scaling_factor`.
    Ties go to the lowest id, and NaN ranks last.
    """
    return SOFTMAX_TOPK.call(router_logits, topk, renormalize, routed_scaling_factor, enable_pdl, override, solution)


def moe_sigmoid_bias_topk(
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor | None,
    topk: int,
    *,
    routed_scaling_factor: float = 1.0,
    normalize_topk_weights: bool = True,
    n_group: int | None = None,
    topk_group: int | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> TopK:
    """DeepSeek-V3's routing of logits [T, experts], as (float32 weights, int32 ids), best first.

    Experts rank by sigmoid plus `correction_bias`. With `n_group` equal groups, only those in the `topk_group` groups
    whose two best sum highest can win. A weight is the sigmoid alone, normalised over the winners, then scaled.
    """
    return SIGMOID_BIAS_TOPK.call(
        router_logits,
        correction_bias,
        topk,
        routed_scaling_factor,
        normalize_topk_weights,
        n_group,
        topk_group,
        enable_pdl,
        override,
        solution,
    )


def route(logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None, enable_pdl: bool) -> TopK:
    """Run the router that a layer asks for."""
    top_k, scale, normalize = routing.top_k, routing.scale, routing.normalize
    if routing.scoring == "softmax":
        return SOFTMAX_TOPK.run(logits, top_k, normalize, scale, enable_pdl, None, None)
    return SIGMOID_BIAS_TOPK.run(
        logits, bias, top_k, scale, normalize, routing.groups, routing.chosen_groups, enable_pdl, None, None
    )


def checked_groups(
    op: str, name: str, experts: int, top_k: int, n_group: int | None, topk_group: int | None
) -> tuple[int, int]:
    """(groups, chosen groups), which is (1, 1) when every expert can win. Configs write "no groups" as None or 0."""
    groups, chosen = n_group or 1, topk_group or 0
    if experts % groups:
        raise ValueError(f"{op}: n_group={groups} does not divide the {experts} experts")
    if chosen > groups or (groups > 1 and not chosen):
        raise ValueError(f"{op}: topk_group must be from 1 to n_group={groups}, got {topk_group}")
    if chosen in (0, groups):
        groups = chosen = 1
    if top_k > (eligible := experts // groups * chosen):
        within = f" in topk_group={chosen} groups" if groups > 1 else ""
        raise ValueError(f"{op}: {name} is {top_k}, but there are only {eligible} experts{within}")
    return groups, chosen
