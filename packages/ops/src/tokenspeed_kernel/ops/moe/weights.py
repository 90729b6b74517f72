"""Checking a layer as a checkpoint holds it: from `w`'s settings and the layouts of its tensors to a `Layer`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import check_range, count, describe, flag, float32, is_number
from tokenspeed_kernel.ops.moe.attributes import (
    BIASES,
    CORRECTION_BIAS,
    SETTINGS,
    TENSORS,
    Attributes,
    correction_bias_in,
    settings_of,
    tensors_in,
)
from tokenspeed_kernel.ops.moe.formats import FLOAT_DTYPES, FP8_BLOCK
from tokenspeed_kernel.ops.moe.layer import SILU, Activation, Layer, Routing
from tokenspeed_kernel.ops.moe.plan import Plan, one_of, traits_of
from tokenspeed_kernel.ops.moe.routers import checked_groups, optional_count
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy
from tokenspeed_kernel.registry import KernelSpec, misfits

Settings = Mapping[str, Any]

# By routing_method_type: the scores, and whether the winners' weights are normalised unless the config says.
_METHODS = {0: ("softmax", False), 1: ("softmax", True), 2: ("sigmoid", True), 4: ("softmax", True)}
_METHOD_NAMES = {3: "Llama4", 5: "TopK"}

_BLOCKS = {name: FORMATS[name].block for name in ("mxfp4", "nvfp4")}
_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_E2M1, _E8M0 = ((torch.uint8, dtype) for dtype in _BYTES)
_E4M3, _FP32 = (torch.float8_e4m3fn,), (torch.float32,)


def read_layer(op: str, plan: Plan, spec: KernelSpec, found: Attributes) -> Layer:
    """Check weights in the checkpoint's layout against their settings, the plan and the kernel."""
    settings = dict(zip(SETTINGS, settings_of(found), strict=True))
    name, activation = _activation(op, plan, settings)
    local, hidden, inner = _sizes(op, plan, settings, found)
    experts, rank = _share(op, plan, settings, local)
    layouts = (None, "concatenated", "interleaved")
    layer = Layer(
        weight_dtype=plan["weight_dtype"],
        hidden=hidden,
        inner=inner,
        experts=experts,
        local_experts=local,
        first_expert=rank * local,
        interleaved=one_of(op, "w.w13_input_layout", settings["w13_input_layout"], layouts) == "interleaved",
        activation=activation,
        routing=_routing(op, settings, experts),
    )
    _check_tensors(op, plan, spec, layer, found)
    check_correction_bias(op, layer, found)
    has_bias = any(found.get(each) is not None for each in BIASES)
    if plan["with_bias"] and not has_bias:
        raise ValueError(
            f"{op}: the plan has with_bias=True, so w needs w13_weight_bias of shape {[local, 2 * inner]} "
            f"or w2_weight_bias of shape {[local, hidden]}"
        )
    real = {"activation": name, "with_bias": has_bias, "ep_size": experts // local, "ispp": inner}
    _check_kernel(
        op, {**plan, **real, "fp8_scale_block_shape": plan["fp8_scale_block_shape"] or FP8_BLOCK}, spec, layer
    )
    return layer


def check_correction_bias(op: str, layer: Layer, found: Attributes) -> None:
    bias, shape = correction_bias_in(found), [layer.experts]
    is_right = isinstance(bias, torch.Tensor) and list(bias.shape) == shape and bias.dtype in FLOAT_DTYPES
    if not (bias is None or is_right):
        raise ValueError(f"{op}: {CORRECTION_BIAS} must be a float tensor of shape {shape}, got {describe(bias)}")


def check_routable(op: str, layer: Layer, found: Attributes) -> None:
    """Refuse routing that `layer.routing` does not describe in full. It matters only to a call without top-k."""
    method = _method(op, (found.get("routing_config") or {}).get("routing_method_type"))
    routing, advice = layer.routing, "route in the caller and pass topk_weights and topk_ids"
    if method not in _METHODS:
        name = f" ({_METHOD_NAMES[method]})" if method in _METHOD_NAMES else ""
        raise NotImplementedError(
            f"{op}: routing_method_type {method}{name} is not supported, only 0, 1 and 4 (softmax) and 2 (sigmoid); "
            + advice
        )
    if routing.scoring == "softmax" and (correction_bias_in(found) is not None or routing.groups > 1):
        raise ValueError(
            f"{op}: routing_method_type {method} is a softmax, which takes no correction_bias and no groups; "
            f"use type 2, or {advice}"
        )


def _activation(op: str, plan: Plan, settings: Settings) -> tuple[str, Activation]:
    alpha, limit, beta = settings["alpha"], settings["limit"], settings["swiglu_beta"]
    planned = plan["activation"]
    name = one_of(op, "w.activation", settings["activation"], (None, "silu", "swiglu")) or planned
    if planned not in (None, name):
        raise ValueError(f"{op}: w.activation is {name!r}, but the plan is for {planned!r}")
    if name is None and alpha is None and limit is None and beta is None:
        return "silu", SILU
    if limit is not None and not (is_number(limit, Real) and limit > 0):
        raise ValueError(f"{op}: w.swiglu_arg.limit must be a positive number or None, got {describe(limit)}")
    check_range(op, "w.swiglu_arg.limit", limit)
    activation = Activation(
        1.0 if alpha is None else float32(op, "w.swiglu_arg.alpha", alpha),
        math.inf if limit is None else float(limit),
        0.0 if beta is None else float32(op, "w.swiglu_beta", beta),
    )
    if name == "silu" and activation != SILU:
        raise ValueError(
            f"{op}: w has the SwiGLU settings alpha={alpha}, limit={limit} and swiglu_beta={beta}, but the activation "
            "is 'silu', which has none; use activation='swiglu' in the plan and on w, or set them to None"
        )
    return name or "swiglu", activation


def _sizes(op: str, plan: Plan, settings: Settings, found: Attributes) -> tuple[int, int, int]:
    """(local experts, hidden size, stored intermediate size). The tensors supply what the settings leave out."""
    local, experts = _size(op, settings, "num_local_experts"), _size(op, settings, "num_experts")
    ranks = _size(op, settings, "ep_size") or plan["ep_size"] or (1 if settings["ep_rank"] is None else None)
    if local is None and experts and ranks:
        local = ceil_div(experts, ranks)
    whole, shards = _size(op, settings, "intermediate_size"), _size(op, settings, "tp_size") or 1
    least = ceil_div(whole, shards) if whole else plan["ispp"]
    local, hidden, inner = _stored_sizes(op, plan, found, local, _size(op, settings, "hidden_size"), least)
    if plan["ispp"] and not least <= plan["ispp"] <= inner:
        raise ValueError(
            f"{op}: the plan has ispp={plan['ispp']}, but w.intermediate_size is {whole} and w.tp_size is {shards}"
        )
    return local, hidden, inner


def _share(op: str, plan: Plan, settings: Settings, local: int) -> tuple[int, int]:
    """(the number of experts on all ranks, this rank's place among them)."""
    ranks, planned = _size(op, settings, "ep_size"), plan["ep_size"]
    if ranks and planned and ranks != planned:
        raise ValueError(f"{op}: w.ep_size is {ranks}, but the plan is for ep_size={planned}")
    experts = _size(op, settings, "num_experts") or local * (ranks or planned or 1)
    if settings["ep_rank"] is None and experts != local:
        raise ValueError(f"{op}: this rank holds {local} of w.num_experts={experts}, so w needs an ep_rank")
    ranks = ranks or planned or ceil_div(experts, local)
    if experts != local * ranks:
        raise ValueError(
            f"{op}: w.num_experts is {experts}, but w.num_local_experts={local} on each of w.ep_size={ranks} ranks "
            f"makes {local * ranks}"
        )
    rank = _size(op, settings, "ep_rank", 0) or 0
    if rank >= ranks:
        raise ValueError(f"{op}: w.ep_rank must be less than ep_size={ranks}, got {rank}")
    return experts, rank


def _routing(op: str, settings: Settings, experts: int) -> Routing:
    top_k = count(op, "w.top_k", settings["top_k"], 1)
    given = (optional_count(op, name, settings[name]) for name in ("n_group", "topk_group"))
    groups, chosen = checked_groups(op, "w.top_k", experts, top_k, *given)
    scoring, normalize = _METHODS.get(_method(op, settings["routing_method_type"]), _METHODS[1])
    if settings["normalize_topk_weights"] is not None:
        normalize = flag(op, "normalize_topk_weights", settings["normalize_topk_weights"])
    factor = settings["routed_scaling_factor"]
    scale = 1.0 if factor is None else float32(op, "routed_scaling_factor", factor)
    return Routing(top_k, scoring, normalize, scale, groups, chosen)


def _method(op: str, value: Any) -> int:
    return 1 if value is None else count(op, "routing_method_type", value)


def _size(op: str, settings: Settings, name: str, least: int = 1) -> int | None:
    return None if settings[name] is None else count(op, f"w.{name}", settings[name], least)


def _check_kernel(op: str, real: Plan, spec: KernelSpec, layer: Layer) -> None:
    """A plan may have left out what the layer turns out to need."""
    reasons = [str(misfit) for misfit in misfits(spec, traits=traits_of(real))]
    steps = spec.traits.get("hidden_alignment")
    if steps and all(layer.hidden % step for step in steps):
        reasons.append(f"w.hidden_size={layer.hidden} is not a multiple of any of {sorted(steps)}")
    if reasons:
        raise ValueError(
            f"{op}: the plan's kernel {spec.name} cannot run this layer: {'; '.join(reasons)}. "
            "Give moe_plan the layer's activation, with_bias, ep_size and ispp, or another solution"
        )


@attrs.frozen
class _Expected:
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]
    is_required: bool = True


def _stored_sizes(
    op: str, plan: Plan, found: Attributes, local: int | None, hidden: int | None, inner: int | None
) -> tuple[int, int, int]:
    """Complete the sizes that the settings give. A 4-bit layer may store more than `inner`, as zero padding."""
    block = _BLOCKS.get(plan["weight_dtype"])
    packing = 2 if block else 1
    w13, w2 = (_shape(found.get(name)) for name in ("w13_weight", "w2_weight"))
    if w13 is not None:
        local, hidden = local or w13[0], hidden or w13[2] * packing
        is_padded = block and w2 is not None and w13[1] == 2 * w2[2] * packing
        inner = max(inner or 1, w13[1] // 2) if is_padded or not inner else inner
    if not (local and hidden and inner):
        raise ValueError(
            f"{op}: w.w13_weight must be a tensor of shape [experts, 2 * intermediate, hidden"
            f"{' / 2' * (packing - 1)}], got {describe(found.get('w13_weight'))}"
        )
    if block and hidden % block:
        raise ValueError(f"{op}: w.hidden_size must be a multiple of {block} for {plan['weight_dtype']}, got {hidden}")
    return local, hidden, ceil_div(inner, block) * block if block else inner


def _check_tensors(op: str, plan: Plan, spec: KernelSpec, layer: Layer, found: Attributes) -> None:
    for name, expected in _layout(plan, spec, layer, found).items():
        tensor = found.get(name)
        if tensor is None and not expected.is_required:
            continue
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.shape != expected.shape
            or tensor.dtype not in expected.dtypes
        ):
            dtype = "float" if expected.dtypes is FLOAT_DTYPES else expected.dtypes[0]
            raise ValueError(
                f"{op}: w.{name} must be a {dtype} tensor of shape {list(expected.shape)}, got {describe(tensor)}. "
                f"The plan is for {layer.weight_dtype} weights and {plan['input_dtype']} inputs, and this rank has "
                f"{layer.local_experts} experts of hidden size {layer.hidden} and intermediate size {layer.inner}"
            )


def for_kernels(plan: Plan, found: Attributes, *, as_bytes: bool = True) -> dict[str, torch.Tensor]:
    """Replacements for the tensors that kernels cannot take as they are: they need last stride 1, and uint8 codes."""
    replaced = {}
    for name, tensor in tensors_in(found, TENSORS[plan["weight_dtype"]]).items():
        is_strided, is_code = tensor.stride(-1) != 1, tensor.dtype in _BYTES
        if is_strided or (is_code and as_bytes):
            values = tensor.detach().view(torch.uint8) if is_code else tensor.detach()
            values = fresh_copy(values) if is_strided else values
            replaced[name] = values if as_bytes else values.view(tensor.dtype)
    return replaced


def suits_kernels(plan: Plan, found: Attributes) -> bool:
    """Whether `for_kernels` would find nothing to replace."""
    tensors = tensors_in(found, TENSORS[plan["weight_dtype"]]).values()
    return all(tensor.stride(-1) == 1 and tensor.dtype not in _BYTES for tensor in tensors)


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) and value.ndim == 3 else None


def _layout(plan: Plan, spec: KernelSpec, layer: Layer, found: Attributes) -> dict[str, _Expected]:
    experts, hidden, inner, kind = layer.local_experts, layer.hidden, layer.inner, layer.weight_dtype
    layout = {}
    for name, rows, columns in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        weight = f"{name}_weight"
        if kind == "unquant":
            layout[weight] = _Expected((plan["input_dtype"],), (experts, rows, columns))
        elif kind == "fp8":
            height, width = plan["fp8_scale_block_shape"] or FP8_BLOCK
            blocks = ceil_div(rows, height)
            # Each half starts a block of its own. Interleaved rows have no halves, and so may have one block fewer.
            given = _shape(found.get(f"{weight}_scale_inv"))
            if name == "w13" and not (layer.interleaved and given is not None and given[1] == blocks):
                blocks = 2 * ceil_div(inner, height)
            layout[weight] = _Expected(_E4M3, (experts, rows, columns))
            layout[f"{weight}_scale_inv"] = _Expected(_FP32, (experts, blocks, ceil_div(columns, width)))
        elif kind in _BLOCKS:
            is_nvfp4 = kind == "nvfp4"
            factors = (experts, 2) if is_nvfp4 and name == "w13" else (experts,)
            quantizes = is_nvfp4 and "fp4" in spec.traits.get("activation_rounding", ())
            layout[weight] = _Expected(_E2M1, (experts, rows, columns // 2))
            layout[f"{weight}_scale"] = _Expected(
                _E4M3 if is_nvfp4 else _E8M0, (experts, rows, columns // _BLOCKS[kind])
            )
            if is_nvfp4:
                layout[f"{weight}_scale_2"] = _Expected(_FP32, factors)
            layout[f"{name}_input_scale"] = _Expected(_FP32, factors, quantizes)
        layout[f"{weight}_bias"] = _Expected(FLOAT_DTYPES, (experts, rows), False)
    return layout
