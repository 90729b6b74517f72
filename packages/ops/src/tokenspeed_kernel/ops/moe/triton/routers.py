"""From logits to experts and their weights, with one warp to a token."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.moe.formats import ROUTER_SIGNATURES, TopK
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    Chain,
    View,
    address,
    jit,
    launching,
    pdl_start,
    tl,
    triton_kernel,
    view,
)
from tokenspeed_kernel.ops.triton_support.values import sort_key
from tokenspeed_kernel.platform import platform_for_device


@jit()
def _ranks(values: tl.tensor, ids: tl.tensor, eligible: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0 for the largest eligible value, 1 for the next, and so on; -1 from `COUNT` on. Ties go to the lowest id."""
    keys = tl.where(eligible, sort_key(values), -0x7FFFFFFF)  # below the key of -inf
    ranks = tl.full(values.shape, -1, tl.int32)
    for rank in range(COUNT):
        winner = (keys == tl.max(keys)) & eligible
        winner &= ids == tl.min(tl.where(winner, ids, 0x7FFFFFFF))
        ranks, keys = tl.where(winner, rank, ranks), tl.where(winner, -0x7FFFFFFF, keys)
    return ranks


@jit()
def _in_best_groups(
    values: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOSEN: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Whether each value's group is among the `CHOSEN` whose two best sum highest. A group has `LANES` places."""
    grid = values.reshape(values.shape[0] // LANES, LANES)
    score, first = tl.max(grid, 1, return_indices=True)
    if SIZE > 1:
        score += tl.max(tl.where(tl.arange(0, LANES)[None, :] == first[:, None], float("-inf"), grid), 1)
    groups = tl.arange(0, grid.shape[0])
    chosen = _ranks(tl.where(score == score, score, float("-inf")), groups, groups < GROUPS, CHOSEN) >= 0
    return chosen[:, None].broadcast_to(grid.shape).reshape(values.shape)


@jit()
def _route_kernel(
    logits: View,
    bias: tl.tensor | None,
    weights: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    expert = places // LANES * SIZE + places % LANES
    real = (places // LANES < GROUPS) & (places % LANES < SIZE)
    values = tl.load(address(logits, 0, token, expert), mask=real, other=0.0).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(values)
        values = scores if bias is None else scores + tl.load(bias + expert, mask=real, other=0.0).to(tl.float32)
    values = tl.where(real & (values == values), values, float("-inf"))
    scores = tl.where(scores == scores, scores, 0.0) if SIGMOID else tl.exp(values - tl.max(values))
    eligible = real
    if CHOSEN < GROUPS:
        eligible &= _in_best_groups(values, GROUPS, SIZE, CHOSEN, LANES)

    ranks = _ranks(values, expert, eligible, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores)
    tl.store(weights + token * TOP_K + ranks, scores * scale, mask=ranks >= 0)
    tl.store(ids + token * TOP_K + ranks, expert, mask=ranks >= 0)


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing, id_dtype: torch.dtype, chain: Chain
) -> TopK:
    """Return (weights, ids), each [tokens, top_k]."""
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, routing.top_k), dtype=torch.float32)
    ids = logits.new_empty((tokens, routing.top_k), dtype=id_dtype)
    sigmoid = routing.scoring == "sigmoid"
    groups, chosen = (routing.groups, routing.chosen_groups) if sigmoid else (1, 1)
    lanes = next_power_of_2(experts // groups)
    block = next_power_of_2(groups) * lanes
    _route_kernel[(tokens,)](
        *(view(logits), bias if sigmoid else None, weights, ids, float(routing.scale)),
        *(routing.top_k, sigmoid, routing.normalize, groups, experts // groups, chosen, lanes, block),
        num_warps=1 if block <= 1024 else 4,
        **chain.next(),
    )
    return weights, ids


_router = partial(triton_kernel, formats=ROUTER_SIGNATURES, features={"pdl"}, tags={"determinism", "portability"})


@_router("moe.softmax_topk", name="triton_moe_softmax_topk")
def triton_moe_softmax_topk(
    router_logits: torch.Tensor, topk: int, renormalize: bool, routed_scaling_factor: float, enable_pdl: bool = False
) -> TopK:
    routing = Routing(topk, "softmax", renormalize, routed_scaling_factor)
    chain = Chain(platform_for_device(router_logits.device), enable_pdl)
    with launching(router_logits):
        return route(router_logits, None, routing, torch.int64, chain)


@_router("moe.sigmoid_bias_topk", name="triton_moe_sigmoid_bias_topk")
def triton_moe_sigmoid_bias_topk(
    router_logits: torch.Tensor,
    correction_bias: torch.Tensor | None,
    topk: int,
    n_group: int,
    topk_group: int,
    normalize_topk_weights: bool,
    routed_scaling_factor: float,
    enable_pdl: bool = False,
) -> TopK:
    routing = Routing(topk, "sigmoid", normalize_topk_weights, routed_scaling_factor, n_group, topk_group)
    chain = Chain(platform_for_device(router_logits.device), enable_pdl)
    with launching(router_logits):
        return route(router_logits, correction_bias, routing, torch.int32, chain)
