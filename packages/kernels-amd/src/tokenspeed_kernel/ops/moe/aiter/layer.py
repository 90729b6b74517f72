"""Registering, preparing and running an expert layer through aiter's `fused_moe`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch.nn.functional import pad

from tokenspeed_kernel.ops import aiter_library
from tokenspeed_kernel.ops.aiter_library import MAX_BYTES, Chips, call, constant
from tokenspeed_kernel.ops.core.vendor import ON_REQUEST, dense
from tokenspeed_kernel.ops.moe.formats import signature
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, narrowed, replace_weights, widened
from tokenspeed_kernel.ops.moe.routes import routes_of
from tokenspeed_kernel.platform import platform_for_device

# aiter's own tuned shapes all keep to these.
HIDDEN_STEP, INNER_STEP = 256, 128
# Some shapes are tuned, up to 16 tokens, to kernels that skip the sort and with it the mask of experts.
LEAST_MASKED_TOKENS = 32
# Nothing shows that its kernels reach further into the weights, so a larger layer runs as groups of experts.
_MAX_WEIGHT_BYTES = 2**32 - 1

_TRAITS: dict[str, set[Any]] = {
    "activation": {"silu"},
    "routing_mode": {"kernel_routing", "precomputed_topk"},
    "internal_activation_dtype": {"input", "fp8"},
    "supports_bias": {False},
    "supports_ep": {False, True},
    "supports_all_to_all_ep": {False},
    "supports_deferred_finalize": {False},
}


@attrs.frozen(kw_only=True)
class Format:
    """How aiter takes the weights of one format."""

    arrange: Callable[[Any], tuple[Projection, Projection]]  # from the checkpoint's `w`, which it leaves as it is
    quant_type: str = "No"
    activation: str = "Silu"
    gate_mode: str = "separated"
    values_dtype: torch.dtype | None = None
    scales: str | None = None  # the end of their attributes' names


def register(
    name: str,
    chips: Chips,
    form: Format,
    dtypes: Iterable[torch.dtype],
    traits: Mapping[str, set[Any]],
) -> None:
    """No alignment is declared: a plan does not know the hidden size, so each kernel pads the layer instead."""
    aiter_library.register(
        "moe.apply",
        name,
        chips,
        signatures=[signature(dtype) for dtype in dtypes],
        features={"atomic_sums"},
        traits={**_TRAITS, **traits},
        weight_preprocessor=functools.partial(_prepare, form),
        # aiter adds into the result with 16-bit atomics. One route for each row would not avoid them: its one-stage
        # kernels also add up their slices of the intermediate size that way.
        priority=ON_REQUEST,
    )(functools.partial(_apply, form))


def shuffled(values: torch.Tensor) -> torch.Tensor:
    """[E, rows, K] in the order in which a matrix instruction loads 16 rows."""
    result: torch.Tensor = call("ops.shuffle.shuffle_weight", (), values, x=values, layout=(16, 16))
    return result


def _prepare(form: Format, plan: Mapping[str, Any], w: Any) -> None:
    layer, (first, second) = layer_of(w), form.arrange(w)
    device, top_k = first.values.device, layer.routing.top_k
    # The last entry stands for every expert that is not here.
    mask = (torch.arange(layer.local_experts + 1, device=device) < layer.local_experts).int()
    if platform_for_device(device).is_amd:
        # If aiter cannot build its kernels, find out while another kernel can still have the weights.
        x = torch.zeros((1, second.values.shape[1]), dtype=plan["input_dtype"], device=device)
        ids = torch.arange(top_k, dtype=torch.int32, device=device)[None]
        _with_mask(form, first, second, mask, x, ids, torch.zeros_like(ids, dtype=torch.float32))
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
    first, second = (_stored(form, w, prefix) for prefix in ("w13", "w2"))
    tokens, ids = widened(x, second.values.shape[1]), routes.ids.int()
    # aiter's sort follows any id without a check, so it runs bare only on our routers' choices among local experts.
    if topk_ids is None and layer.local_experts == layer.experts and first.values.nbytes <= _MAX_WEIGHT_BYTES:
        out = _in_batches(form, first, second, None, tokens, ids, routes.weights)
    else:
        out = _with_mask(form, first, second, w.aiter_expert_mask, tokens, ids - layer.first_expert, routes.weights)
    return narrowed(out, layer.hidden)


def _stored(form: Format, w: Any, prefix: str) -> Projection:
    scales = None if form.scales is None else getattr(w, f"{prefix}_{form.scales}")
    return Projection(getattr(w, f"{prefix}_weight"), scales, getattr(w, f"{prefix}_weight_bias"))


def _with_mask(
    form: Format,
    first: Projection,
    second: Projection,
    mask: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`ids` count from this rank's first expert, and may lie outside it."""
    experts, results = len(first.values), []
    step = max(_MAX_WEIGHT_BYTES // first.values[0].nbytes, 1)
    for start in range(0, experts, step):
        count = min(step, experts - start)
        here = (ids >= start) & (ids < start + count)
        # aiter expects one more slot, which is always masked, and looks up its tuning without it.
        slots = pad(torch.where(here, ids - start, count), (0, 1), value=count), pad(weights.where(here, 0.0), (0, 1))
        group = functools.partial(torch.narrow, dim=0, start=start, length=count)
        results.append(_in_batches(form, first.map(group), second.map(group), mask[-count - 1 :], x, *slots))
    return results[0] if len(results) == 1 else torch.stack(results).sum(0)


def _in_batches(
    form: Format,
    first: Projection,
    second: Projection,
    mask: torch.Tensor | None,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """As many tokens at a time as keep each token's rows for all of its experts within `MAX_BYTES`."""
    token_bytes = ids.shape[1] * max(x.shape[1], first.values.shape[1]) * x.itemsize
    step = 1 << (MAX_BYTES // token_bytes).bit_length() - 1
    batches = zip(x.split(step), ids.split(step), weights.split(step), strict=True)
    results = [_fused_moe(form, first, second, mask, *batch) for batch in batches]
    return results[0] if len(results) == 1 else torch.cat(results)


def _fused_moe(
    form: Format,
    first: Projection,
    second: Projection,
    mask: torch.Tensor | None,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    tokens = len(x)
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
