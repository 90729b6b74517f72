"""Binding a plan to a layer: the guards of each call, and what is worked out once for all layers that are alike."""

from __future__ import annotations

import functools
from operator import itemgetter
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.cache import PlanCache
from tokenspeed_kernel.ops.core.plain import are_plain, check_plain
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.attributes import (
    CORRECTION_BIAS,
    PREPARATION_ATTRIBUTE,
    TENSORS,
    Attributes,
    attributes_of,
    check_all_read,
    check_holder,
    correction_bias_in,
    settings_of,
    tensors_in,
)
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, Layer
from tokenspeed_kernel.ops.moe.plan import REQUEST_KEYS, Plan, check_plan, kernel_on, traits_of
from tokenspeed_kernel.ops.moe.weights import (
    check_correction_bias,
    check_kernel,
    check_routable,
    has_bias,
    needs_of,
    read_layer,
    suits_kernels,
)
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.platform import Platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, misfits
from tokenspeed_kernel.selection import NoKernelFoundError, SelectedKernel

OP = "moe_apply"


@attrs.frozen(eq=False)
class Binding:
    kernel: SelectedKernel
    layer: Layer
    traits: dict[str, object]
    needs: dict[str, object]  # see `needs_of`
    plan_changes: dict[str, Any]  # if the kernel is not the plan's own
    op_routes: bool  # the call has no top-k, and the kernel needs it
    needs_stand_in: bool  # the kernel cannot take w's tensors as they are
    can_fall_back: bool


_bindings: PlanCache[Binding] = PlanCache()
_request = itemgetter("apply_kernel_name", *REQUEST_KEYS)


def binding_of(plan: Plan, x: torch.Tensor, w: Any, topk_ids: object, exchanged: Binding | None) -> Binding:
    """It runs on each call, so that a changed setting or tensor is never missed."""
    if exchanged is not None:
        return exchanged
    has_topk = topk_ids is not None
    try:
        found = attributes_of(w)
        prepared = found.get(PREPARATION_ATTRIBUTE)
        is_untouched = prepared and prepared.watch and prepared.watch.is_untouched(found)
        key = _key(plan, x.device, found, has_topk, is_untouched)
        binding = _bindings.get(key)
    except (AttributeError, KeyError, TypeError, ValueError):
        _bind(plan, x, w, has_topk)  # names the argument at fault
        raise
    if binding is None:
        binding = _bindings.keep(key, _bind(plan, x, w, has_topk))
    if prepared and not is_untouched:
        prepared.check_contents(OP, w, found)
    if found.get(LAYER_ATTRIBUTE) is not binding.layer:  # Equal layers share a binding, so each is checked here, once.
        check_all_read(OP, w, binding.layer.weight_dtype, routes=not has_topk)
        setattr(w, LAYER_ATTRIBUTE, binding.layer)
    return binding


def _key(plan: Plan, device: torch.device, found: Attributes, has_topk: bool, is_untouched: object) -> tuple[Any, ...]:
    """All that `_bind` looks at."""
    key: list[Any] = [KernelRegistry.generation, Platform.generation, device, has_topk, _request(plan)]
    key += plan["weight_preprocessor"] is None, settings_of(found), type(found.get("swiglu_arg"))
    names = TENSORS[plan["weight_dtype"]]
    known_plain = len(names) if is_untouched else 0
    if (preparation := found.get(PREPARATION_ATTRIBUTE)) is not None:
        names += preparation.added_tensors
        key.append(preparation.token)
    tensors = *map(found.get, names), correction_bias_in(found)
    if not are_plain(*tensors[known_plain:]):
        check_plain(OP, dict(zip((*(f"w.{name}" for name in names), CORRECTION_BIAS), tensors, strict=True)))
    for tensor in tensors:
        key += (None,) if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return tuple(key)


def _bind(plan: Plan, x: torch.Tensor, w: Any, has_topk: bool) -> Binding:
    check_plan(OP, plan)
    check_holder(OP, w)
    found = attributes_of(w)
    preparation = found.get(PREPARATION_ATTRIBUTE)
    names = (*TENSORS[plan["weight_dtype"]], *(preparation.added_tensors if preparation else ()))
    check_tensors(OP, {"x": x}, {f"w.{name}": tensor for name, tensor in tensors_in(found, names).items()})

    layer = preparation.layer if preparation else read_layer(OP, plan, found)
    needs = needs_of(layer, found)
    kernel, changed = kernel_on(OP, plan, x.device, needs)
    spec, plan, signature = kernel.spec, {**plan, **changed}, formats.signature(plan["input_dtype"])
    if reasons := misfits(spec, platform=platform_for_device(x.device), format_signature=signature):
        raise NoKernelFoundError(
            f"{OP}: the plan's kernel {spec.name} cannot run on {x.device}: {'; '.join(map(str, reasons))}. "
            "A plan made without solution and override follows the tensors' device"
        )
    if preparation is not None:
        preparation.check(OP, plan, found)
    elif plan["weight_preprocessor"] is not None:
        raise ValueError(f"{OP}: {spec.name} needs its weights prepared; call moe_process_weights(plan, w) first")
    else:
        check_kernel(OP, plan, spec, layer, found)

    if has_topk and "precomputed_topk" not in spec.traits.get("routing_mode", formats.ROUTING_MODES):
        raise ValueError(
            f"{OP}: {spec.name} always routes by itself and would ignore topk_ids; "
            "make the plan with routing_mode='precomputed_topk'"
        )
    if not has_topk:
        check_routable(OP, layer, found)
        check_correction_bias(OP, layer, found)
        check_tensors(OP, {"x": x}, {CORRECTION_BIAS: correction_bias_in(found)})
    return Binding(
        kernel,
        _shared(layer, has_topk),
        traits=traits_of(plan | _as_built(layer, found)),
        needs=needs,
        plan_changes=changed,
        op_routes=not has_topk and (plan["a2a_backend"] == "torch" or not plan["support_routing"]),
        needs_stand_in=preparation is None and not suits_kernels(plan, found),
        # Prepared weights suit no other kernel.
        can_fall_back=not (preparation or plan["requested_solution"] or plan["override"]),
    )


@functools.lru_cache(maxsize=1024)
def _shared(layer: Layer, has_topk: bool) -> Layer:
    """One object for equal layers and ways to route, so that a call can tell by identity that `w` is checked."""
    return attrs.evolve(layer)


def _as_built(layer: Layer, found: Attributes) -> dict[str, object]:
    """The plan's optional entries, from the layer itself: its shape class must not depend on which were given."""
    return {
        "activation": layer.activation.name,
        "with_bias": has_bias(found),
        "ep_size": layer.ranks,
        "ispp": layer.inner,
    }
