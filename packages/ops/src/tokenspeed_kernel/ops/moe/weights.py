"""Checking a layer as a checkpoint holds it: from `w`'s settings and the layouts of its tensors to a `Layer`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import check_range, count, describe, flag, float32, is_number
from tokenspeed_kernel.ops.gemm.scaled_formats import as_float32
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
from tokenspeed_kernel.ops.moe.formats import ACTIVATIONS, FLOAT_DTYPES, INTEGERS
from tokenspeed_kernel.ops.moe.layer import PROJECTIONS, SILU, Activation, Layer, Routing, scale_name, share_of
from tokenspeed_kernel.ops.moe.plan import Plan, one_of, traits_of
from tokenspeed_kernel.ops.moe.routers import checked_groups, optional_count
from tokenspeed_kernel.ops.moe.scaling import read_scalings, scale_shapes
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy
from tokenspeed_kernel.registry import KernelSpec, misfits

Settings = Mapping[str, Any]

# By routing_method_type: the scores, and whether the winners' weights are normalised unless the config says.
_METHODS = {0: ("softmax", False), 1: ("softmax", True), 2: ("sigmoid", True), 4: ("softmax", True)}
_METHOD_NAMES = {3: "Llama4", 5: "TopK"}

_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_E2M1, _E8M0 = ((torch.uint8, dtype) for dtype in _BYTES)
_E4M3, _FP32 = (torch.float8_e4m3fn,), (torch.float32,)
_VALUES = {"fp8": _E4M3, "mxfp8": _E4M3, "mxfp4": _E2M1, "nvfp4": _E2M1, "int4": (torch.uint8,), "int8": (torch.int8,)}
_INTEGER_SCALES = torch.float32, torch.bfloat16, torch.float16
_FP8_SCALES = *_INTEGER_SCALES, torch.float8_e8m0fnu
_INPUT_SCALES = "w13_input_scale", "w2_input_scale"


def read_layer(op: str, plan: Plan, found: Attributes) -> Layer:
    """Check weights in the checkpoint's layout against their settings and the plan."""
    settings = dict(zip(SETTINGS, settings_of(found), strict=True))
    activation = _activation(op, plan, settings)
    local, hidden, inner = _sizes(op, plan, settings, found, activation.parts)
    experts, ranks, rank = _share(op, plan, settings, local)
    layout = one_of(op, "w.w13_input_layout", settings["w13_input_layout"], (None, "concatenated", "interleaved"))
    layer = Layer(
        weight_dtype=plan["weight_dtype"],
        hidden=hidden,
        inner=inner,
        experts=experts,
        local_experts=local,
        first_expert=share_of(rank, experts, ranks).start,
        ranks=ranks,
        interleaved=layout == "interleaved" and activation.parts == 2,
        activation=activation,
        routing=_routing(op, settings, experts),
    )
    layer = attrs.evolve(layer, scalings=read_scalings(op, plan, settings, layer, found))
    _check_tensors(op, plan, layer, found, _layout(plan, layer, found))
    check_correction_bias(op, layer, found)
    if plan["with_bias"] and not has_bias(found):
        raise ValueError(
            f"{op}: the plan has with_bias=True, so w needs w13_weight_bias of shape "
            f"{[local, activation.parts * inner]} or w2_weight_bias of shape {[local, hidden]}"
        )
    return layer


def has_bias(found: Attributes) -> bool:
    return any(found.get(name) is not None for name in BIASES)


def needs_of(layer: Layer, found: Attributes) -> dict[str, object]:
    """The traits for whose sake a layer leaves its plan's kernel."""
    is_weight_only = layer.weight_dtype == "nvfp4" and all(found.get(name) is None for name in _INPUT_SCALES)
    return layer.rare_traits | ({"has_input_scales": False} if is_weight_only else {})


def check_kernel(op: str, plan: Plan, spec: KernelSpec, layer: Layer, found: Attributes) -> None:
    """A plan may have left out what the layer turns out to need."""
    if layer.weight_dtype == "nvfp4" and "fp4" in spec.traits.get("activation_rounding", ()):
        layout = _layout(plan, layer, found)
        scales = {name: attrs.evolve(layout[name], is_required=True) for name in _INPUT_SCALES}
        _check_tensors(op, plan, layer, found, scales)
    real = {
        "activation": _activation_name(op, plan, dict(zip(SETTINGS, settings_of(found), strict=True))),
        "with_bias": has_bias(found),
        "ep_size": layer.ranks,
        "ispp": layer.inner,
        "fp8_scale_block_shape": layer.scalings[0].block,
    }
    reasons = [str(misfit) for misfit in misfits(spec, traits=traits_of({**plan, **real}) | layer.rare_traits)]
    steps = spec.traits.get("hidden_alignment")
    if steps and all(layer.hidden % step for step in steps):
        reasons.append(f"w.hidden_size={layer.hidden} is not a multiple of any of {sorted(steps)}")
    if reasons:
        raise ValueError(
            f"{op}: the plan's kernel {spec.name} cannot run this layer: {'; '.join(reasons)}. "
            "Give moe_plan the layer's activation, with_bias, ep_size and ispp, or another solution"
        )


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


def _activation_name(op: str, plan: Plan, settings: Settings) -> str:
    planned = plan["activation"]
    name = one_of(op, "w.activation", settings["activation"], (None, *ACTIVATIONS)) or planned
    if planned not in (None, name):
        raise ValueError(f"{op}: w.activation is {name!r}, but the plan is for {planned!r}")
    is_plain = all(settings[each] is None for each in ("alpha", "limit", "swiglu_beta"))
    return name or ("silu" if is_plain else "swiglu")


def _activation(op: str, plan: Plan, settings: Settings) -> Activation:
    name = _activation_name(op, plan, settings)
    alpha, limit, beta = settings["alpha"], settings["limit"], settings["swiglu_beta"]
    if limit is not None and not (is_number(limit, Real) and limit > 0):
        raise ValueError(f"{op}: w.swiglu_arg.limit must be a positive number or None, got {describe(limit)}")
    check_range(op, "w.swiglu_arg.limit", limit)
    activation = Activation(
        1.0 if alpha is None else float32(op, "w.swiglu_arg.alpha", alpha),
        math.inf if limit is None else float(limit),
        0.0 if beta is None else float32(op, "w.swiglu_beta", beta),
    )
    if name != "swiglu" and activation != SILU:
        raise ValueError(
            f"{op}: w has the SwiGLU settings alpha={alpha}, limit={limit} and swiglu_beta={beta}, but the activation "
            f"is {name!r}, which has none; use activation='swiglu' in the plan and on w, or set them to None"
        )
    return activation if name in ("silu", "swiglu") else Activation(function=name)


def _sizes(op: str, plan: Plan, settings: Settings, found: Attributes, parts: int) -> tuple[int, int, int]:
    """(local experts, hidden size, stored intermediate size). The tensors supply what the settings leave out."""
    local, experts = _size(op, settings, "num_local_experts"), _size(op, settings, "num_experts")
    ranks = _size(op, settings, "ep_size") or plan["ep_size"] or (1 if settings["ep_rank"] is None else None)
    if local is None and experts and ranks:
        local = len(share_of(_size(op, settings, "ep_rank", 0) or 0, experts, ranks))
    whole, shards = _size(op, settings, "intermediate_size"), _size(op, settings, "tp_size") or 1
    least = ceil_div(whole, shards) if whole else plan["ispp"]
    local, hidden, inner = _stored_sizes(op, plan, found, parts, local, _size(op, settings, "hidden_size"), least)
    if plan["ispp"] and not least <= plan["ispp"] <= inner:
        raise ValueError(
            f"{op}: the plan has ispp={plan['ispp']}, but w.intermediate_size is {whole} and w.tp_size is {shards}"
        )
    return local, hidden, inner


def _share(op: str, plan: Plan, settings: Settings, local: int) -> tuple[int, int, int]:
    """(the number of experts on all ranks, the number of ranks, this rank's place among them)."""
    ranks, planned = _size(op, settings, "ep_size"), plan["ep_size"]
    if ranks and planned and ranks != planned:
        raise ValueError(f"{op}: w.ep_size is {ranks}, but the plan is for ep_size={planned}")
    experts = _size(op, settings, "num_experts") or local * (ranks or planned or 1)
    if settings["ep_rank"] is None and experts != local:
        raise ValueError(f"{op}: this rank holds {local} of w.num_experts={experts}, so w needs an ep_rank")
    if not (ranks or planned) and experts % local:
        raise ValueError(f"{op}: w.num_experts is {experts}, but this rank holds {local}, so w needs an ep_size")
    ranks = ranks or planned or experts // local
    rank = _size(op, settings, "ep_rank", 0) or 0
    if rank >= ranks:
        raise ValueError(f"{op}: w.ep_rank must be less than ep_size={ranks}, got {rank}")
    if ranks > experts:
        raise ValueError(f"{op}: w.num_experts is {experts}, but each of ep_size={ranks} ranks needs an expert")
    if local != (share := len(share_of(rank, experts, ranks))):
        raise ValueError(
            f"{op}: w.num_experts is {experts}, but rank {rank} of ep_size={ranks} then holds {share} of them, and "
            f"w.num_local_experts is {local}"
        )
    return experts, ranks, rank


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


@attrs.frozen
class _Expected:
    dtypes: tuple[torch.dtype, ...]
    shapes: list[tuple[int, ...]]  # for each expert, the usual one first
    is_required: bool = True


def _stored_sizes(
    op: str, plan: Plan, found: Attributes, parts: int, local: int | None, hidden: int | None, inner: int | None
) -> tuple[int, int, int]:
    """Complete the sizes that the settings give. A microscaled layer may store more than `inner`, as zero padding."""
    kind = plan["weight_dtype"]
    block, packing = FORMATS[kind].block if kind in FORMATS else None, _packing(kind)
    w13, w2 = (_shape(found.get(name)) for name in ("w13_weight", "w2_weight"))
    if w13 is not None:
        # An order may add columns, but no rows.
        local, hidden = local or w13[0], hidden or (w2[1] if w2 and kind in INTEGERS else w13[2] * packing)
        is_padded = block and w2 is not None and w13[1] == parts * w2[2] * packing
        inner = max(inner or 1, w13[1] // parts) if is_padded or not inner else inner
    if not (local and hidden and inner):
        raise ValueError(
            f"{op}: w.w13_weight must be a tensor of shape [experts, {'2 * ' * (parts - 1)}intermediate, hidden"
            f"{' / 2' * (packing - 1)}], got {describe(found.get('w13_weight'))}"
        )
    if block and hidden % block:
        raise ValueError(f"{op}: w.hidden_size must be a multiple of {block} for {kind}, got {hidden}")
    return local, hidden, ceil_div(inner, block) * block if block else inner


def _packing(kind: str) -> int:
    return 2 if kind in ("mxfp4", "nvfp4", "int4") else 1


def _check_tensors(op: str, plan: Plan, layer: Layer, found: Attributes, layout: Mapping[str, _Expected]) -> None:
    for name, expected in layout.items():
        tensor, shapes = found.get(name), [(layer.local_experts, *shape) for shape in expected.shapes]
        if tensor is None and not expected.is_required:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.shape not in shapes or tensor.dtype not in expected.dtypes:
            dtype = "float" if expected.dtypes is FLOAT_DTYPES else expected.dtypes[0]
            is_open = layer.weight_dtype == "fp8" and "scale" in name and not plan["fp8_scale_block_shape"]
            raise ValueError(
                f"{op}: w.{name} must be a {dtype} tensor of shape {list(shapes[0])}, got {describe(tensor)}. "
                f"The plan is for {layer.weight_dtype} weights and {plan['input_dtype']} inputs, and this rank has "
                f"{layer.local_experts} {layer.activation.name} experts of hidden size {layer.hidden} and intermediate "
                f"size {layer.inner}" + (". For other blocks, give the plan fp8_scale_block_shape" if is_open else "")
            )


def _faults(kind: str, name: str, tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether a kernel needs it as float32, which holds any FP8 scale exactly, and whether with last stride 1."""
    is_narrow = kind == "fp8" and "scale" in name and tensor.dtype in _FP8_SCALES[1:]
    return is_narrow, tensor.ndim > 0 and tensor.stride(-1) != 1


def for_kernels(plan: Plan, found: Attributes, *, as_bytes: bool = True) -> dict[str, torch.Tensor]:
    """Replacements for the tensors that kernels cannot take as they are: see `_faults`. Codes have to be uint8."""
    replaced, kind = {}, plan["weight_dtype"]
    for name, tensor in tensors_in(found, TENSORS[kind]).items():
        (is_narrow, is_strided), is_code = _faults(kind, name, tensor), tensor.dtype in _BYTES
        if is_narrow:
            replaced[name] = fresh_copy(as_float32(tensor.detach()))
        elif is_strided or (is_code and as_bytes):
            values = tensor.detach().view(torch.uint8) if is_code else tensor.detach()
            values = fresh_copy(values) if is_strided else values
            replaced[name] = values if as_bytes else values.view(tensor.dtype)
    return replaced


def suits_kernels(plan: Plan, found: Attributes) -> bool:
    """Whether `for_kernels` would find nothing to replace."""
    kind = plan["weight_dtype"]
    tensors = tensors_in(found, TENSORS[kind]).items()
    return not any(any(_faults(kind, name, tensor)) or tensor.dtype in _BYTES for name, tensor in tensors)


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) and value.ndim == 3 else None


def _layout(plan: Plan, layer: Layer, found: Attributes) -> dict[str, _Expected]:
    kind, layout = layer.weight_dtype, {}
    for name in PROJECTIONS:
        (parts, rows, columns), scaling = layer.sizes(name), layer.scaling(name)
        weight, scale, rows = f"{name}_weight", scale_name(found.get, name, kind), parts * rows
        if kind in INTEGERS:
            layout[f"{weight}_order"] = _Expected((torch.int32,), [(scaling.order or columns,)], False)
        stored = rows, ceil_div(scaling.order or columns, _packing(kind))
        layout[weight] = _Expected(_VALUES.get(kind) or (plan["input_dtype"],), [stored])
        if kind == "fp8":
            layout[scale] = _Expected(_FP8_SCALES, scale_shapes(layer, name, scaling))
        elif kind in INTEGERS:
            layout[scale] = _Expected(_INTEGER_SCALES, scale_shapes(layer, name, scaling))
            layout[f"{weight}_zero_point"] = _Expected((torch.int8,), layout[scale].shapes, False)
        elif kind in FORMATS:
            is_nvfp4 = kind == "nvfp4"
            factors: list[tuple[int, ...]] = [(2,)] if is_nvfp4 and parts == 2 else [()]
            factors += [(1,)] if name == "w13" and parts == 1 else []
            layout[scale] = _Expected(_E4M3 if is_nvfp4 else _E8M0, [(rows, columns // FORMATS[kind].block)])
            if is_nvfp4:
                layout[f"{weight}_scale_2"] = _Expected(_FP32, factors)
            layout[f"{name}_input_scale"] = _Expected(_FP32, factors, False)
        layout[f"{weight}_bias"] = _Expected(FLOAT_DTYPES, [(rows,)], False)
    return layout
