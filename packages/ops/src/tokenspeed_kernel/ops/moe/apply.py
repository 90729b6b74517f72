"""`moe_apply`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.arguments import FLAG, FLOATS, PDL, Call, Dynamic, Input, Problem, Sizes, Static
from tokenspeed_kernel.ops.core.build_errors import describe_build_error, is_build_error
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import describe, flag
from tokenspeed_kernel.ops.core.shapes import check_dtype
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.all_to_all import exchange
from tokenspeed_kernel.ops.moe.attributes import attributes_of
from tokenspeed_kernel.ops.moe.binding import OP, Binding, binding_of
from tokenspeed_kernel.ops.moe.compile import empty_result, flattened
from tokenspeed_kernel.ops.moe.formats import Result
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, Layer, correction_bias_of
from tokenspeed_kernel.ops.moe.plan import Plan, fall_back, kernel_on
from tokenspeed_kernel.ops.moe.routers import optional_count, route
from tokenspeed_kernel.ops.moe.weights import for_kernels
from tokenspeed_kernel.platform import LibraryUnavailableError

Launch = Callable[..., Result]


def _optional_function(op: str, name: str, value: object) -> object:
    if value is not None and not callable(value):
        raise TypeError(f"{op}: {name} must be callable, not {type(value).__name__}")
    return value


def _optional_flag(op: str, name: str, value: object) -> bool | None:
    return None if value is None else flag(op, name, value)


# The inputs' axes have no names, because a rank without tokens still takes part in an exchange.
APPLY: Op[Result] = Op(
    "moe.apply",
    name=OP,
    varying=("tokens",),
    kernel_allocates=True,
    context=binding_of,
    trace=flattened,
    plan=Dynamic(dict),
    x=Input(),
    w=Dynamic(object),
    router_logits=Input(optional=True),
    topk_weights=Input(dtypes=formats.FLOAT_DTYPES, optional=True),
    topk_ids=Input(dtypes=(torch.int32, torch.int64), optional=True),
    num_tokens_global=Dynamic(int, optional_count),
    max_num_tokens_per_gpu=Dynamic(int, optional_count),
    do_finalize=FLAG,
    enable_pdl=attrs.evolve(PDL, feature=None),
    low_latency=Static(bool, _optional_flag, keyword=None),
    overlap_fn=Dynamic(object, _optional_function),
    exchanged=Static(Binding, keyword=None),  # Only the exchange passes it, in its call for the rows that it received.
)


@APPLY.check
def _(a: Call, size: Sizes) -> None:
    if (a.topk_weights is None) != (a.topk_ids is None):
        raise ValueError(f"{OP}: give both topk_weights and topk_ids, or neither")
    if a.topk_ids is None:
        if a.router_logits is None:
            raise ValueError(f"{OP}: give router_logits, or topk_weights and topk_ids")
        check_dtype(OP, "router_logits", a.router_logits, FLOATS, {})
    if a.x.ndim != 2:
        raise ValueError(f"{OP}: x must have shape [tokens, hidden], got {list(a.x.shape)}")


@APPLY.describe
def _(a: Call, size: Sizes) -> Problem:
    binding: Binding = a.context
    _check_against(binding, a)
    kernel, backend, tokens = binding.kernel, a.plan["a2a_backend"], a.x.shape[0]
    step: Callable[..., Result] = _launch
    if backend == "torch" and a.exchanged is None:
        step = _exchange
    elif not tokens and backend != "deepep":  # There an idle rank's experts still serve the others.
        step = _empty
    hints = (
        {"low_latency": a.low_latency} if a.low_latency is not None and "low_latency" in kernel.spec.features else {}
    )
    statics = {name: getattr(a, name) for name in (*APPLY.statics, "override", "solution")}
    return problem_of(binding.layer, binding.traits, a.x.dtype, tokens)._replace(
        # A kernel that is not the registered one is not tuned, which is right for tokens that it never gets.
        kernel=kernel if step is _launch else attrs.evolve(kernel, impl=step),
        keywords=hints,
        around=partial(step, binding, statics),
    )


def problem_of(layer: Layer, traits: Mapping[str, object], dtype: torch.dtype, tokens: int) -> Problem:
    """For a layer whose plan requests these traits."""
    shape = {
        "tokens": tokens,
        "num_experts": layer.experts,
        "top_k": layer.routing.top_k,
        "hidden_size": layer.hidden,
        "intermediate_size": layer.inner,
        **({"ep_size": layer.ranks} if layer.ranks > 1 else {}),
    }
    options = {**traits, **layer.rare_traits}
    limits = {name: options.pop(name) for name in ("routing_mode", "supports_deferred_finalize") if name in traits}
    return Problem(formats.signature(dtype), shape, options, limits)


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
    return APPLY.call(
        plan,
        x,
        w,
        router_logits,
        topk_weights,
        topk_ids,
        num_tokens_global,
        max_num_tokens_per_gpu,
        do_finalize,
        enable_pdl,
        low_latency,
        overlap_fn,
        None,
        None,
        None,
    )


def _check_against(binding: Binding, a: Call) -> None:
    plan, layer = {**a.plan, **binding.plan_changes}, binding.layer
    if a.x.dtype != plan["input_dtype"]:
        raise ValueError(f"{OP}: x is {a.x.dtype}, but the plan is for input_dtype={plan['input_dtype']}")
    routing = {"router_logits": ("num_experts", layer.experts)}
    if a.topk_ids is not None:
        routing = dict.fromkeys(("topk_weights", "topk_ids"), ("top_k", layer.routing.top_k))
    for name, (axis, size) in {"x": ("hidden_size", layer.hidden), **routing}.items():
        if (tensor := getattr(a, name)).shape != (shape := (a.x.shape[0], size)):
            raise ValueError(f"{OP}: {name} must have shape [tokens, {axis}] = {list(shape)}, got {describe(tensor)}")
    if not (a.do_finalize or plan["supports_deferred_finalize"]):
        reason = f"{binding.kernel.name}; plan with requires_deferred_finalize=True"
        if plan["a2a_backend"] == "torch":
            reason = "a2a_backend='torch'"
        raise ValueError(f"{OP}: do_finalize=False is not possible with {reason}")


def _launch(binding: Binding, statics: dict[str, Any], launch: Launch, *, overlap_fn: Any, **call: Any) -> Result:
    """Give the kernel its operands as it takes them. If it cannot be loaded or built, another takes over."""
    operands = call
    if binding.plan_changes:
        operands = operands | {"plan": {**call["plan"], **binding.plan_changes}}
    if binding.needs_stand_in:
        found = attributes_of(call["w"])
        stand_in = SimpleNamespace(**{**found, **for_kernels(call["plan"], found), LAYER_ATTRIBUTE: binding.layer})
        operands = operands | {"w": stand_in}
    if binding.op_routes and call["topk_ids"] is None:
        operands = operands | _routed(binding, statics, call)
    if overlap_fn is not None and "overlap_fn" in binding.kernel.spec.features:
        operands = operands | {"overlap_fn": overlap_fn}
    elif overlap_fn is not None:
        overlap_fn()
        overlap_fn = None
    try:
        return launch(**operands)
    except Exception as error:
        is_broken = isinstance(error, LibraryUnavailableError) or is_build_error(error)
        if not (is_broken and binding.can_fall_back) or statics["exchanged"]:
            raise
        plan, device = call["plan"], call["x"].device
        if is_build_error(error):  # A library's failure has already taken its kernels out of the running.
            fall_back(plan, device, binding.needs, binding.kernel.name, describe_build_error(error))
        if kernel_on(OP, plan, device, binding.needs)[0].name == binding.kernel.name:
            raise
        return APPLY.run(**call, **statics, overlap_fn=overlap_fn)


def _exchange(binding: Binding, statics: dict[str, Any], _: Launch, *, overlap_fn: Any, **call: Any) -> Result:
    """The op is called again for the rows that arrive, since their number decides how the kernel is launched."""
    if binding.op_routes:
        call |= _routed(binding, statics, call)
    experts = partial(APPLY.run, **statics | {"exchanged": binding, "low_latency": None}, overlap_fn=None)
    return exchange(call, binding.layer, experts, overlap_fn)


def _empty(binding: Binding, statics: dict[str, Any], _: Launch, *, overlap_fn: Any, **call: Any) -> Result:
    if overlap_fn is not None:
        overlap_fn()
    return empty_result(call["x"], binding.layer.routing.top_k, statics["do_finalize"])


def _routed(binding: Binding, statics: dict[str, Any], call: dict[str, Any]) -> dict[str, torch.Tensor]:
    bias = correction_bias_of(call["w"])
    weights, ids = route(call["router_logits"], binding.layer.routing, bias, statics["enable_pdl"])
    return {"topk_weights": weights, "topk_ids": ids}
