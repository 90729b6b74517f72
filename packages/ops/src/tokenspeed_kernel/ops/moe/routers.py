"""`moe_softmax_topk` and `moe_sigmoid_bias_topk`."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import count, describe, flag, float32
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.layer import Routing
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.selection import SelectedKernel

TopK = tuple[torch.Tensor, torch.Tensor]
_Call = tuple[dict[str, Any], bool]  # the kernel's arguments, and enable_pdl

_SOFTMAX, _SIGMOID = "softmax_topk", "sigmoid_bias_topk"
_ID_DTYPES = {_SOFTMAX: torch.int64, _SIGMOID: torch.int32}

_dispatchers: PlanCache[Dispatcher] = PlanCache()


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
    if not are_plain(router_logits):
        return call_plain(moe_softmax_topk, locals())
    renormalize = flag("moe_softmax_topk", "renormalize", renormalize)
    args = topk, renormalize, routed_scaling_factor, enable_pdl, override, solution
    if is_compiling():
        result: TopK = _traced_softmax(router_logits.detach(), *args)
        return result
    return _softmax(router_logits, *args)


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
    if not are_plain(router_logits, correction_bias):
        return call_plain(moe_sigmoid_bias_topk, locals())
    normalize = flag("moe_sigmoid_bias_topk", "normalize_topk_weights", normalize_topk_weights)
    args = topk, routed_scaling_factor, normalize, n_group, topk_group, enable_pdl, override, solution
    if is_compiling():
        bias = None if correction_bias is None else correction_bias.detach()
        result: TopK = _traced_sigmoid(router_logits.detach(), bias, *args)
        return result
    return _sigmoid(router_logits, correction_bias, *args)


def route(logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None, enable_pdl: bool) -> TopK:
    """Run the router that a layer asks for."""
    top_k, scale, normalize = routing.top_k, routing.scale, routing.normalize
    if routing.scoring == "softmax":
        return _softmax(logits, top_k, normalize, scale, enable_pdl, None, None)
    return _sigmoid(
        logits, bias, top_k, scale, normalize, routing.groups, routing.chosen_groups, enable_pdl, None, None
    )


def checked_groups(op: str, name: str, experts: int, top_k: int, n_group: Any, topk_group: Any) -> tuple[int, int]:
    """(groups, chosen groups), which is (1, 1) when every expert can win. Configs write "no groups" as None or 0."""
    if n_group is topk_group is None and top_k <= experts:
        return 1, 1
    groups = 0 if n_group is None else count(op, "n_group", n_group)
    chosen = 0 if topk_group is None else count(op, "topk_group", topk_group)
    groups = groups or 1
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


def check_logits(op: str, logits: torch.Tensor) -> None:
    if logits.ndim != 2 or logits.dtype not in formats.LOGIT_DTYPES:
        raise ValueError(
            f"{op}: router_logits must be bfloat16, float16 or float32 of shape [tokens, experts], "
            f"got {describe(logits)}"
        )


def check_bias(op: str, name: str, bias: object, experts: int) -> None:
    if not isinstance(bias, torch.Tensor) or bias.shape != (experts,) or bias.dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{op}: {name} must be a float tensor of shape [{experts}], got {describe(bias)}")


def _softmax(
    logits: torch.Tensor,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> TopK:
    op, dispatcher = "moe_softmax_topk", _dispatcher(_SOFTMAX, logits, None, override, solution)
    topk = count(op, "topk", topk, 1)
    checked_groups(op, "topk", logits.shape[1], topk, None, None)
    call = {
        "router_logits": logits,
        "topk": topk,
        "renormalize": renormalize,
        "routed_scaling_factor": float32(op, "routed_scaling_factor", routed_scaling_factor),
    }
    return dispatcher.run(_invoke, (call, enable_pdl)) if logits.shape[0] else _empty(_SOFTMAX, logits, topk)


def _sigmoid(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    topk: int,
    routed_scaling_factor: float,
    normalize_topk_weights: bool,
    n_group: int | None,
    topk_group: int | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> TopK:
    op, dispatcher = "moe_sigmoid_bias_topk", _dispatcher(_SIGMOID, logits, bias, override, solution)
    topk = count(op, "topk", topk, 1)
    groups, chosen = checked_groups(op, "topk", logits.shape[1], topk, n_group, topk_group)
    call = {
        "router_logits": logits,
        "correction_bias": None if bias is None else bias.contiguous(),
        "topk": topk,
        "n_group": groups,
        "topk_group": chosen,
        "normalize_topk_weights": normalize_topk_weights,
        "routed_scaling_factor": float32(op, "routed_scaling_factor", routed_scaling_factor),
    }
    return dispatcher.run(_invoke, (call, enable_pdl)) if logits.shape[0] else _empty(_SIGMOID, logits, topk)


def _dispatcher(
    mode: str, logits: torch.Tensor, bias: torch.Tensor | None, override: str | None, solution: str | None
) -> Dispatcher:
    try:
        about_bias = None if bias is None else (bias.shape, bias.dtype, bias.device)
        shape = logits.shape
        key = (mode, len(shape) == 2 and shape[1], logits.dtype, logits.device, about_bias, override, solution)
        dispatcher = _dispatchers.get(key)
    except (AttributeError, TypeError):
        _check(mode, logits, bias)  # names the argument at fault
        raise
    if dispatcher is None:
        _check(mode, logits, bias)
        dispatcher = Dispatcher(
            "moe",
            mode,
            formats.router_signature(logits.dtype),
            device=logits.device,
            dtype=logits.dtype,
            shape=_measure,
            size=lambda call: (call[0]["router_logits"].shape, call[0]["topk"]),
            traits={},
            solution=solution,
            override=override,
        )
        _dispatchers.keep(key, dispatcher)
    return dispatcher


def _check(mode: str, logits: torch.Tensor, bias: torch.Tensor | None) -> None:
    op = f"moe_{mode}"
    check_tensors(op, {"router_logits": logits}, {"correction_bias": bias})
    check_logits(op, logits)
    if bias is not None:
        check_bias(op, "correction_bias", bias, logits.shape[1])


def _measure(call: _Call) -> dict[str, int]:
    tokens, experts = call[0]["router_logits"].shape
    return {"tokens": tokens, "num_experts": experts, "top_k": call[0]["topk"]}


def _invoke(kernel: SelectedKernel, call: _Call) -> TopK:
    arguments, enable_pdl = call
    if enable_pdl and flag(f"moe_{kernel.spec.mode}", "enable_pdl", enable_pdl) and "pdl" in kernel.spec.features:
        arguments = arguments | {"enable_pdl": True}
    result: TopK = kernel.impl(**arguments)
    return result


def _empty(mode: str, logits: torch.Tensor, topk: int) -> TopK:
    shape = logits.shape[0], topk
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=_ID_DTYPES[mode])


@torch.library.custom_op("tskernel::moe_softmax_topk", mutates_args=())
def _traced_softmax(
    logits: torch.Tensor,
    topk: int,
    renormalize: bool,
    scale: float,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = _softmax(logits, topk, renormalize, scale, enable_pdl, override, solution)
    return weights.contiguous(), ids.contiguous()


@_traced_softmax.register_fake
def _(logits: torch.Tensor, topk: int, *_: object) -> TopK:
    _check(_SOFTMAX, logits, None)
    return _empty(_SOFTMAX, logits, topk)


@torch.library.custom_op("tskernel::moe_sigmoid_bias_topk", mutates_args=())
def _traced_sigmoid(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    topk: int,
    scale: float,
    normalize: bool,
    n_group: int | None,
    topk_group: int | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = _sigmoid(logits, bias, topk, scale, normalize, n_group, topk_group, enable_pdl, override, solution)
    return weights.contiguous(), ids.contiguous()


@_traced_sigmoid.register_fake
def _(logits: torch.Tensor, bias: torch.Tensor | None, topk: int, *_: object) -> TopK:
    _check(_SIGMOID, logits, bias)
    return _empty(_SIGMOID, logits, topk)
