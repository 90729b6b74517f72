"""What `moe_apply` works out once for each kind of call: the checks, the kernel and the layer."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.dispatch import Dispatcher
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.attributes import (
    BIASES,
    PREPARATION_ATTRIBUTE,
    TENSORS,
    Attributes,
    attributes_of,
    check_holder,
    correction_bias_in,
)
from tokenspeed_kernel.ops.moe.layer import SILU, Layer
from tokenspeed_kernel.ops.moe.plan import check_plan, kernel_on, traits_of
from tokenspeed_kernel.ops.moe.routers import check_bias, check_logits
from tokenspeed_kernel.ops.moe.settings import check_routable, read_layer
from tokenspeed_kernel.ops.moe.weights import suits_kernels, tensors_in
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.selection import NoKernelFoundError

Call = dict[str, Any]  # a kernel's keyword arguments

OP = "moe_apply"


@attrs.frozen
class Binding:
    spec: KernelSpec
    dispatcher: Dispatcher
    layer: Layer
    plan_changes: dict[str, Any]  # if the kernel is not the plan's own
    op_routes: bool  # the call has no top-k, and the kernel needs it
    needs_stand_in: bool  # the kernel cannot take w's tensors as they are


def bind(call: Call) -> Binding:
    plan, x, w = call["plan"], call["x"], call["w"]
    check_plan(OP, plan)
    check_holder(OP, w)
    has_topk = check_call(call)
    found = attributes_of(w)
    preparation = found.get(PREPARATION_ATTRIBUTE)
    names = (*TENSORS[plan["weight_dtype"]], *(preparation.added_tensors if preparation else ()))
    check_tensors(OP, {"x": x}, {f"w.{name}": tensor for name, tensor in tensors_in(found, names).items()})

    kernel, changed = kernel_on(OP, plan, x.device)
    spec, plan, signature = kernel.spec, {**plan, **changed}, formats.signature(x.dtype)
    if reasons := misfits(spec, platform=platform_for_device(x.device), format_signature=signature):
        raise NoKernelFoundError(
            f"{OP}: the plan's kernel {spec.name} cannot run on {x.device}: {'; '.join(map(str, reasons))}. "
            "A plan made without solution and override follows the tensors' device"
        )
    if preparation is not None:
        preparation.check(OP, plan, found)
        layer = preparation.layer
    elif plan["weight_preprocessor"] is not None:
        raise ValueError(f"{OP}: {spec.name} needs its weights prepared; call moe_process_weights(plan, w) first")
    else:
        layer = read_layer(OP, plan, spec, found)
    _check_sizes(call, layer, has_topk)

    if has_topk and "precomputed_topk" not in spec.traits.get("routing_mode", formats.ROUTING_MODES):
        raise ValueError(
            f"{OP}: {spec.name} always routes by itself and would ignore topk_ids; "
            "make the plan with routing_mode='precomputed_topk'"
        )
    if not has_topk:
        check_routable(OP, layer, found)
        if (bias := correction_bias_in(found)) is not None:
            check_bias(OP, "w.routing_config['correction_bias']", bias, layer.experts)
            check_tensors(OP, {"x": x, "w.routing_config['correction_bias']": bias}, {})
    exchanges = plan["a2a_backend"] == "torch"
    if not call["do_finalize"] and not plan["supports_deferred_finalize"]:
        reason = "a2a_backend='torch'" if exchanges else f"{spec.name}; plan with requires_deferred_finalize=True"
        raise ValueError(f"{OP}: do_finalize=False is not possible with {reason}")

    layer = _shared(layer, has_topk)
    dispatcher = Dispatcher(
        "moe",
        "apply",
        signature,
        device=x.device,
        dtype=x.dtype,
        shape=functools.partial(_measure, layer),
        size=lambda call: call["x"].shape[0],
        traits=traits_of(plan | _as_built(layer, found)),
        kernel=kernel,
    )
    op_routes = not has_topk and (exchanges or not plan["support_routing"])
    return Binding(spec, dispatcher, layer, changed, op_routes, preparation is None and not suits_kernels(plan, found))


def check_call(call: Call) -> bool:
    """The checks that need no layer. Returns whether the caller has routed."""
    x, logits, weights, ids = (call[name] for name in ("x", "router_logits", "topk_weights", "topk_ids"))
    if (weights is None) != (ids is None):
        raise ValueError(f"{OP}: give both topk_weights and topk_ids, or neither")
    if ids is None and logits is None:
        raise ValueError(f"{OP}: give router_logits, or topk_weights and topk_ids")
    routing = {"router_logits": logits} if ids is None else {"topk_weights": weights, "topk_ids": ids}
    check_tensors(OP, {"x": x, **routing}, {})
    if x.ndim != 2:
        raise ValueError(f"{OP}: x must have shape [tokens, hidden], got {list(x.shape)}")
    if x.dtype != call["plan"]["input_dtype"]:
        raise ValueError(f"{OP}: x is {x.dtype}, but the plan is for input_dtype={call['plan']['input_dtype']}")
    if ids is None:
        check_logits(OP, logits)
    elif ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{OP}: topk_ids must be int32 or int64, got {ids.dtype}")
    elif weights.dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{OP}: topk_weights must be a float tensor, got {weights.dtype}")
    return ids is not None


def _check_sizes(call: Call, layer: Layer, has_topk: bool) -> None:
    top_k = ("top_k", layer.routing.top_k)
    routing = (
        {"topk_weights": top_k, "topk_ids": top_k} if has_topk else {"router_logits": ("num_experts", layer.experts)}
    )
    for name, (axis, size) in {"x": ("hidden_size", layer.hidden), **routing}.items():
        if call[name].shape != (shape := (call["x"].shape[0], size)):
            raise ValueError(
                f"{OP}: {name} must have shape [tokens, {axis}] = {list(shape)}, got {describe(call[name])}"
            )


@functools.lru_cache(maxsize=1024)
def _shared(layer: Layer, has_topk: bool) -> Layer:
    """One object for equal layers and ways to route, so that a call can tell by identity that `w` is checked."""
    return attrs.evolve(layer)


def _as_built(layer: Layer, found: Attributes) -> dict[str, object]:
    """The plan's optional entries, from the layer itself: its shape class must not depend on which were given."""
    return {
        "activation": "silu" if layer.activation == SILU else "swiglu",
        "with_bias": any(found.get(name) is not None for name in BIASES),
        "ep_size": layer.experts // layer.local_experts,
        "ispp": layer.inner,
    }


def _measure(layer: Layer, call: Call) -> dict[str, int]:
    return {
        "tokens": call["x"].shape[0],
        "num_experts": layer.experts,
        "top_k": layer.routing.top_k,
        "hidden_size": layer.hidden,
        "intermediate_size": layer.inner,
        **({"ep_size": layer.experts // layer.local_experts} if layer.local_experts < layer.experts else {}),
    }
