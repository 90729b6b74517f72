"""One call of `moe_apply`, outside a trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.ops.core.dispatch import PlanCache, describe_build_error, is_build_error
from tokenspeed_kernel.ops.core.plain import are_plain, check_plain
from tokenspeed_kernel.ops.core.scalars import count
from tokenspeed_kernel.ops.moe.all_to_all import exchange
from tokenspeed_kernel.ops.moe.attributes import (
    PREPARATION_ATTRIBUTE,
    TENSORS,
    Attributes,
    attributes_of,
    correction_bias_in,
    settings_of,
)
from tokenspeed_kernel.ops.moe.binding import OP, Binding, Call, bind
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE
from tokenspeed_kernel.ops.moe.plan import REQUEST_KEYS, step_aside
from tokenspeed_kernel.ops.moe.routers import route
from tokenspeed_kernel.ops.moe.unread import check_all_read
from tokenspeed_kernel.ops.moe.weights import for_kernels
from tokenspeed_kernel.platform import LibraryUnavailableError, Platform
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection import SelectedKernel

Deferred = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Result = torch.Tensor | Deferred

_request = itemgetter("apply_kernel_name", *REQUEST_KEYS)
_bindings: PlanCache[Binding] = PlanCache()


def run(call: Call, low_latency: bool | None, overlap_fn: Callable[[], object] | None) -> Result:
    try:
        found = attributes_of(call["w"])
        prepared = found.get(PREPARATION_ATTRIBUTE)
        is_untouched = prepared and prepared.watch and prepared.watch.is_untouched(found)
        key = _key(call, found, is_untouched)
        binding = _bindings.get(key)
    except (AttributeError, KeyError, TypeError, ValueError):
        bind(call)  # names the argument at fault
        raise
    if binding is None:
        binding = _bindings.keep(key, bind(call))
    if prepared and not is_untouched:
        prepared.check_contents(OP, call["w"], found)
    for name in "num_tokens_global", "max_num_tokens_per_gpu":
        if call[name] is not None:
            call[name] = count(OP, name, call[name])
    if overlap_fn is not None and not callable(overlap_fn):
        raise TypeError(f"{OP}: overlap_fn must be callable, not {type(overlap_fn).__name__}")

    features, backend = binding.spec.features, call["plan"]["a2a_backend"]
    arguments = _arguments(binding, call, found)
    if backend == "torch":
        return exchange(arguments, binding.layer, partial(binding.dispatcher.run, _invoke), overlap_fn)
    has_work = backend == "deepep" or call["x"].shape[0] > 0  # an idle rank's experts still serve the others
    if low_latency is not None and "low_latency" in features:
        arguments["low_latency"] = low_latency
    if overlap_fn is not None and has_work and "overlap_fn" in features:
        arguments["overlap_fn"] = overlap_fn
    elif overlap_fn is not None:
        overlap_fn()
        overlap_fn = None
    if not has_work:
        return empty_result(call["x"], binding.layer.routing.top_k, call["do_finalize"])
    try:
        return binding.dispatcher.run(_invoke, arguments)
    except Exception as error:
        # Prepared weights suit no other kernel.
        is_tied = found.get(PREPARATION_ATTRIBUTE) or call["plan"]["requested_solution"] or call["plan"]["override"]
        if is_tied or not (isinstance(error, LibraryUnavailableError) or is_build_error(error)):
            raise
        if is_build_error(error):  # A library's failure has already taken its kernels out of the running.
            step_aside(call["plan"], call["x"].device, binding.spec.name, describe_build_error(error))
        if bind(call).spec.name == binding.spec.name:
            raise
        return run(call, low_latency, overlap_fn)


def empty_result(x: torch.Tensor, top_k: int, do_finalize: bool) -> Result:
    """Unwritten tensors of the result's shapes, with one expert row for each choice."""
    if do_finalize:
        return x.new_empty(x.shape)
    tokens, hidden = x.shape
    weights, index = x.new_empty((tokens, top_k), dtype=torch.float32), x.new_empty(tokens * top_k, dtype=torch.int32)
    return x.new_empty((tokens * top_k, hidden)), weights, index


def _key(call: Call, found: Attributes, is_untouched: object) -> tuple[Any, ...]:
    """All that `bind` looks at, apart from the number of tokens. So a changed setting or tensor is never missed."""
    plan, x, weights, ids = call["plan"], call["x"], call["topk_weights"], call["topk_ids"]
    tokens, hidden = x.shape
    key: list[Any] = [
        KernelRegistry.generation,
        Platform.generation,
        plan["weight_preprocessor"] is None,
        _request(plan),
    ]
    key += hidden, x.dtype, x.device, call["do_finalize"], settings_of(found), type(found.get("swiglu_arg"))
    for tensor in (call["router_logits"],) if ids is None and weights is None else (weights, ids):
        rows, width = tensor.shape
        key += rows == tokens, width, tensor.dtype, tensor.device
    names = TENSORS[plan["weight_dtype"]]
    known_plain = len(names) if is_untouched else 0
    if (preparation := found.get(PREPARATION_ATTRIBUTE)) is not None:
        names += preparation.added_tensors
        key.append(preparation.token)
    tensors = *map(found.get, names), correction_bias_in(found)
    if not are_plain(*tensors[known_plain:]):
        labels = *names, "routing_config['correction_bias']"
        check_plain(OP, {f"w.{name}": tensor for name, tensor in zip(labels, tensors, strict=True)})
    for tensor in tensors:
        key += (None,) if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return tuple(key)


def _arguments(binding: Binding, call: Call, found: Attributes) -> Call:
    arguments, layer = dict(call), binding.layer
    if binding.plan_changes:
        arguments["plan"] = {**call["plan"], **binding.plan_changes}
    if found.get(LAYER_ATTRIBUTE) is not layer:  # Equal layers share a binding, so each is checked here, once.
        check_all_read(OP, call["w"], layer.weight_dtype, routes=call["topk_ids"] is None)
        setattr(call["w"], LAYER_ATTRIBUTE, layer)
    if binding.needs_stand_in:
        arguments["w"] = SimpleNamespace(**{**found, **for_kernels(call["plan"], found), LAYER_ATTRIBUTE: layer})
    if binding.op_routes:
        routed = route(call["router_logits"], layer.routing, correction_bias_in(found), call["enable_pdl"])
        arguments["topk_weights"], arguments["topk_ids"] = routed
    return arguments


def _invoke(kernel: SelectedKernel, arguments: Call) -> Result:
    result: Result = kernel.impl(**arguments)
    return result
