"""`moe_apply`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.moe.binding import OP
from tokenspeed_kernel.ops.moe.eager import run
from tokenspeed_kernel.ops.moe.plan import Plan
from tokenspeed_kernel.ops.moe.tracing import trace


def moe_apply(
    plan: Plan,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    num_tokens_global: int | None = None,
    max_num_tokens_per_gpu: int | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
    *,
    low_latency: bool | None = None,
    overlap_fn: Callable[[], object] | None = None,
) -> Any:
    """For each row of x [T, H], the weighted sum of its experts' `down(activation(gate, up))`.

    The experts come from `topk_weights` and `topk_ids` [T, top_k] if given, else from `router_logits` [T, experts]
    and `w.routing_config`. Ids that this rank does not own add nothing, unless the plan has an all-to-all backend.

    `do_finalize=False` returns (rows, weights, index) instead: token t's result is the sum over j of
    `weights[t, j] * rows[index[t * top_k + j]]`, without the terms whose index is -1. `overlap_fn` is called once,
    while tokens are in flight if there is an exchange.
    """
    if not are_plain(x, router_logits, topk_weights, topk_ids):
        return call_plain(moe_apply, locals())
    call = {
        "plan": plan,
        "x": x,
        "w": w,
        "router_logits": router_logits,
        "topk_weights": topk_weights,
        "topk_ids": topk_ids,
        "num_tokens_global": num_tokens_global,
        "max_num_tokens_per_gpu": max_num_tokens_per_gpu,
        "do_finalize": do_finalize is True or flag(OP, "do_finalize", do_finalize),
        "enable_pdl": flag(OP, "enable_pdl", enable_pdl) if enable_pdl else False,
    }
    if low_latency is not None:
        low_latency = flag(OP, "low_latency", low_latency)
    if not is_compiling():
        return run(call, low_latency, overlap_fn)
    if overlap_fn is not None:
        overlap_fn()  # a function cannot enter the opaque call
    return trace(call, low_latency)
