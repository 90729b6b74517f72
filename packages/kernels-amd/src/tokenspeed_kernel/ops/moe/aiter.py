"""Fused MoE through aiter's `fused_moe`, on 16-bit, block FP8 and MXFP4 weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch
from torch.nn.functional import pad

from tokenspeed_kernel.ops.aiter_library import FP8_FORMS, GFX950, MAX_BYTES, aiter_kernel, call, constant, requiring
from tokenspeed_kernel.ops.core.vendor import ON_REQUEST, dense
from tokenspeed_kernel.ops.moe.formats import BF16, FP16, kernel_traits
from tokenspeed_kernel.ops.moe.layer import Activation, layer_of, scales_of
from tokenspeed_kernel.ops.moe.padding import (
    Projection,
    pad_hidden,
    projections,
    refusal,
    replace_weights,
    unpad_hidden,
)
from tokenspeed_kernel.ops.moe.topk_ids import routes_of
from tokenspeed_kernel.platform import platform_for_device

# aiter's own tuned shapes all keep to these.
_HIDDEN_STEP, _INNER_STEP = 256, 128
# Some shapes are tuned, up to 16 tokens, to kernels that skip the sort and with it the mask of experts.
LEAST_MASKED_TOKENS = 32
# Nothing shows that its kernels reach further into the weights, so a larger layer runs as groups of experts.
_MAX_WEIGHT_BYTES = 2**32 - 1
_SIGN, _MAGNITUDE = 0x80, 0x7F  # of an FP8 byte
_MXFP4_ACTIVATION = Activation(alpha=1.702, limit=7.0, beta=1.0)  # GPT-OSS's
_MXFP4_K_TILE = 256


@attrs.frozen(kw_only=True)
class Format:
    """How aiter takes the weights of one format."""

    arrange: Callable[[Any], tuple[Projection, Projection]]  # from the checkpoint's `w`, which it leaves as it is
    quant_type: str = "No"
    activation: str = "Silu"
    gate_mode: str = "separated"
    values_dtype: torch.dtype | None = None


class _Experts(NamedTuple):
    """The weights of one call of aiter."""

    form: Format
    first: Projection
    second: Projection
    mask: torch.Tensor | None


def _shuffled(values: torch.Tensor) -> torch.Tensor:
    """[E, rows, K] in the order in which a matrix instruction loads 16 rows."""
    result: torch.Tensor = call("ops.shuffle.shuffle_weight", (), values, x=values, layout=(16, 16))
    return result


def _arrange_unquant(w: Any) -> tuple[Projection, Projection]:
    first, second = projections(w, _HIDDEN_STEP, _INNER_STEP, gate_first=True)
    return first.map(_shuffled), second.map(_shuffled)


def _for_chip(projection: Projection, dtype: torch.dtype) -> Projection:
    """The bytes keep the checkpoint's dtype, so that a loader can copy new weights over them."""
    codes, scales, _ = projection
    assert scales is not None
    if dtype == torch.float8_e4m3fnuz:
        # A byte means half as much in e4m3fnuz, whose only NaN is e4m3fn's negative zero.
        for expert in codes:
            expert.masked_fill_(expert == _SIGN, 0).masked_fill_(expert & _MAGNITUDE == _MAGNITUDE, _SIGN)
        scales = scales * 2
    return Projection(_shuffled(codes).view(torch.float8_e4m3fn), scales, None)


def _arrange_fp8(dtype: torch.dtype, w: Any) -> tuple[Projection, Projection]:
    if layer_of(w).interleaved:
        raise refusal("interleaved FP8 rows have a scale for each 64 gate rows, and aiter takes one for each 128")
    first, second = projections(w, _HIDDEN_STEP, _INNER_STEP, gate_first=True)
    return _for_chip(first, dtype), _for_chip(second, dtype)


def _shuffled_mxfp4(projection: Projection, gate_up: bool) -> Projection:
    """With `gate_up`, 16 gate rows alternate with their 16 up rows. The bias stays in halves."""
    values, scales, bias = projection
    assert scales is not None
    experts, rows = values.shape[:2]
    codes = call("ops.shuffle.shuffle_weight_a16w4", (), values, src=values, NLane=16, gate_up=gate_up)
    flat = scales.flatten(0, 1)
    flat = call("ops.shuffle.shuffle_scale_a16w4", (), values, src=flat, experts_cnt=experts, gate_up=gate_up)
    bias = values.new_zeros((experts, rows), dtype=torch.float32) if bias is None else bias
    return Projection(codes, flat.view_as(scales), bias)


def _arrange_mxfp4(w: Any) -> tuple[Projection, Projection]:
    if (activation := layer_of(w).activation) != _MXFP4_ACTIVATION:
        raise refusal(f"aiter's MXFP4 kernels compute {_MXFP4_ACTIVATION}, but this layer has {activation}")
    first, second = projections(w, _HIDDEN_STEP, _MXFP4_K_TILE, gate_first=True)
    return _shuffled_mxfp4(first, gate_up=True), _shuffled_mxfp4(second, gate_up=False)


def _prepare(form: Format, plan: Mapping[str, Any], w: Any) -> None:
    layer, (first, second) = layer_of(w), form.arrange(w)
    device, top_k = first.values.device, layer.routing.top_k
    # The last entry stands for every expert that is not here.
    mask = (torch.arange(layer.local_experts + 1, device=device) < layer.local_experts).int()
    if platform_for_device(device).is_amd:
        # If aiter cannot build its kernels, find out while another kernel can still have the weights.
        x = torch.zeros((1, second.values.shape[1]), dtype=plan["input_dtype"], device=device)
        ids = torch.arange(top_k, dtype=torch.int32, device=device)[None]
        _with_mask(_Experts(form, first, second, mask), x, ids, torch.zeros_like(ids, dtype=torch.float32))
    replace_weights(w, first, second, {"aiter_expert_mask": mask})


def _apply(
    form: Format,
    *,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    enable_pdl: bool = False,
    **_: object,
) -> torch.Tensor:
    layer, routes = layer_of(w), routes_of(w, router_logits, topk_weights, topk_ids, enable_pdl)
    first, second = (_stored(w, prefix) for prefix in ("w13", "w2"))
    tokens, ids = pad_hidden(x, second.values.shape[1]), routes.ids.int()
    # aiter's sort follows any id without a check, so it runs bare only on our routers' choices among local experts.
    if topk_ids is None and layer.local_experts == layer.experts and first.values.nbytes <= _MAX_WEIGHT_BYTES:
        out = _in_batches(_Experts(form, first, second, None), tokens, ids, routes.weights)
    else:
        experts = _Experts(form, first, second, w.aiter_expert_mask)
        out = _with_mask(experts, tokens, ids - layer.first_expert, routes.weights)
    return unpad_hidden(out, layer.hidden)


def _stored(w: Any, prefix: str) -> Projection:
    return Projection(getattr(w, f"{prefix}_weight"), scales_of(w, prefix), getattr(w, f"{prefix}_weight_bias"))


def _with_mask(experts: _Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`ids` count from this rank's first expert, and may lie outside it."""
    (form, first, second, mask), results = experts, []
    assert mask is not None
    step = max(_MAX_WEIGHT_BYTES // first.values[0].nbytes, 1)
    for start in range(0, len(first.values), step):
        count = min(step, len(first.values) - start)
        here = (ids >= start) & (ids < start + count)
        # aiter expects one more slot, which is always masked, and looks up its tuning without it.
        slots = pad(torch.where(here, ids - start, count), (0, 1), value=count), pad(weights.where(here, 0.0), (0, 1))
        group = partial(torch.narrow, dim=0, start=start, length=count)
        results.append(_in_batches(_Experts(form, first.map(group), second.map(group), mask[-count - 1 :]), x, *slots))
    return results[0] if len(results) == 1 else torch.stack(results).sum(0)


def _in_batches(experts: _Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """As many tokens at a time as keep each token's rows for all of its experts within `MAX_BYTES`."""
    token_bytes = ids.shape[1] * max(x.shape[1], experts.first.values.shape[1]) * x.itemsize
    step = 1 << (MAX_BYTES // token_bytes).bit_length() - 1
    batches = zip(x.split(step), ids.split(step), weights.split(step), strict=True)
    results = [_fused_moe(experts, *batch) for batch in batches]
    return results[0] if len(results) == 1 else torch.cat(results)


def _fused_moe(experts: _Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (form, first, second, mask), tokens = experts, len(x)
    if mask is not None and form.quant_type == "per_1x128" and tokens < LEAST_MASKED_TOKENS:
        below = 0, 0, 0, LEAST_MASKED_TOKENS - tokens
        x, ids, weights = pad(x, below), pad(ids, below, value=len(mask) - 1), pad(weights, below)
    result: torch.Tensor = call(
        "fused_moe.fused_moe",
        (form.quant_type, x.dtype),
        x,
        hidden_states=x,
        w1=_marked(first.values, form),
        w2=_marked(second.values, form),
        topk_weight=dense(weights),
        topk_ids=dense(ids),
        expert_mask=mask,
        activation=constant("ActivationType", x, form.activation),
        quant_type=constant("QuantType", x, form.quant_type),
        w1_scale=_scales(first),
        w2_scale=_scales(second),
        bias1=first.bias,
        bias2=second.bias,
        gate_mode=form.gate_mode,
    )
    return result[:tokens]


def _marked(values: torch.Tensor, form: Format) -> torch.Tensor:
    """aiter picks its kernels by an attribute, which a parameter, a copy and a view all lose. So each call sets it."""
    values = values.detach().view(form.values_dtype or values.dtype)
    vars(values)["is_shuffled"] = True
    return values


def _scales(projection: Projection) -> torch.Tensor | None:
    scales = projection.scales
    if scales is not None and scales.dtype == torch.uint8:
        return scales.flatten(0, 1).view(torch.float8_e8m0fnu)
    return scales


_UNQUANT = Format(arrange=_arrange_unquant)
# From 256 tokens on, aiter rounds the activations to MXFP8. Its other MXFP4 forms round them to FP4, which the op does
# not allow.
_MXFP4 = Format(
    arrange=_arrange_mxfp4,
    quant_type="per_1x32",
    activation="Swiglu",
    gate_mode="interleave",
    values_dtype=torch.float4_e2m1fn_x2,
)

# No alignment is declared: a plan does not know the hidden size, so each kernel pads the layer instead.
# aiter adds into the result with 16-bit atomics, hence the priority. One route for each row would not avoid them: its
# one-stage kernels also add up their slices of the intermediate size that way.
_moe_kernel = partial(aiter_kernel, "moe.apply", formats=BF16, features={"atomic_sums"}, priority=ON_REQUEST)
_traits = partial(kernel_traits, activation={"silu"}, supports_bias={False}, supports_deferred_finalize={False})

_moe_kernel(
    name="aiter_unquant_moe_apply",
    formats=(BF16, FP16),
    traits=_traits("unquant"),
    weight_preprocessor=partial(_prepare, _UNQUANT),
)(partial(_apply, _UNQUANT))

for _chips, _dtype, _suffix in FP8_FORMS:
    _fp8 = Format(arrange=partial(_arrange_fp8, _dtype), quant_type="per_1x128", values_dtype=_dtype)
    _moe_kernel(
        name=f"aiter_fp8_moe_apply{_suffix}",
        on=requiring(_chips),
        traits=_traits("fp8", activation_rounding={"fp8"}),
        weight_preprocessor=partial(_prepare, _fp8),
    )(partial(_apply, _fp8))

_moe_kernel(
    name="aiter_mxfp4_moe_apply",
    on=requiring(GFX950),
    traits=_traits(
        "mxfp4",
        activation={"swiglu"},
        internal_activation_dtype={"fp8"},
        activation_rounding={"fp8"},
        supports_bias={False, True},
    ),
    weight_preprocessor=partial(_prepare, _MXFP4),
)(partial(_apply, _MXFP4))
