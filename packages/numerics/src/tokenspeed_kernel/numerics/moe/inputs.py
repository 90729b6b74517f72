"""The inputs of `moe.apply`.

Quantized weights are random codes and scales, which is fast and uses every code. A matrix keeps the size of what it
multiplies, give or take its scales: these vary several times over, so that a wrong one shows.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import pad

from tokenspeed_kernel.numerics.definition import (
    Inputs,
)
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.problem import (
    FP8_GROUP,
    FP8_MAX,
    LayerProblem,
    layer_problem,
    plan_request,
)
from tokenspeed_kernel.numerics.moe.routers import (
    router_inputs,
)
from tokenspeed_kernel.ops.moe.formats import ALL, INTEGERS
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, PROJECTIONS
from tokenspeed_kernel.ops.moe.scaling import scale_shapes
from tokenspeed_kernel.ops.tensors import ceil_div

# The root mean squares of evenly drawn codes: of e4m3, of e2m1, and of the e4m3 codes from 32 up that scale NVFP4.
_FP8_RMS, _FP4_RMS, _FP4_SCALE_RMS = 100.0, 2.93, 200.0
_INT4_RMS, _INT8_RMS = 4.6, 74.0


def _bytes(source: InputGenerator, low: int, high: int, *size: int) -> torch.Tensor:
    return torch.randint(low, high, size, generator=source.rng, device=source.device, dtype=torch.uint8)


def _factors(source: InputGenerator, *size: int) -> torch.Tensor:
    return (source.uniform(*size) * 2.5 - 1.5).exp2()


def _integers(source: InputGenerator, problem: LayerProblem, name: str) -> dict[str, torch.Tensor]:
    layer, scaling = problem.layer, problem.layer.scaling(name)
    (parts, rows, inputs), is_int4 = layer.sizes(name), layer.weight_dtype == "int4"
    codes = _bytes(source, 0, 256, layer.local_experts, parts * rows, ceil_div(scaling.order or inputs, 1 + is_int4))
    by_group = layer.local_experts, *scale_shapes(layer, name, scaling)[0]
    scales = _factors(source, *by_group) * inputs**-0.5 / (_INT4_RMS if is_int4 else _INT8_RMS)
    found = {"weight": codes if is_int4 else codes.view(torch.int8), "weight_scale": scales.to(problem.scale_dtype)}
    if scaling.zeros:
        found["weight_zero_point"] = _bytes(source, 0, 16 if is_int4 else 256, *by_group).view(torch.int8)
    if scaling.order:  # Its padding lies on either side of the inputs.
        order = source.uniform(layer.local_experts, scaling.order).argsort(dim=1)
        found["weight_order"] = (order - (scaling.order - inputs) // 2).int()
    return found


def _matrices(source: InputGenerator, problem: LayerProblem, name: str) -> dict[str, torch.Tensor]:
    """One projection's tensors, by the ends of their names."""
    layer, scaling = problem.layer, problem.layer.scaling(name)
    parts, rows, columns = layer.sizes(name)
    stacked, size = (layer.local_experts, parts * rows), columns**-0.5
    if layer.weight_dtype == "unquant":
        values = torch.empty((*stacked, columns), dtype=source.dtype, device=source.device)
        return {"weight": values.normal_(std=size, generator=source.rng)}
    if layer.weight_dtype in INTEGERS:
        return _integers(source, problem, name)
    if layer.weight_dtype.endswith("fp8"):
        codes = _bytes(source, 0, 254, *stacked, columns)
        codes += codes >= 127  # Skips the two NaNs.
        found = {"weight": codes.view(torch.float8_e4m3fn)}
        if layer.weight_dtype == "mxfp8":
            middle = 127 + math.floor(math.log2(size / _FP8_RMS))
            return found | {"weight_scale": _bytes(source, middle - 1, middle + 2, *stacked, columns // 32)}
        scales = _factors(source, layer.local_experts, *scale_shapes(layer, name, scaling)[0]) * size / _FP8_RMS
        return found | {"weight_scale" if ALL in scaling.block else "weight_scale_inv": scales}
    codes = _bytes(source, 0, 256, *stacked, columns // 2)
    if layer.weight_dtype == "mxfp4":
        middle = 127 + math.floor(math.log2(size / _FP4_RMS))
        return {"weight": codes, "weight_scale": _bytes(source, middle - 1, middle + 2, *stacked, columns // 32)}
    scales = _bytes(source, 0x60, 0x7F, *stacked, columns // 16).view(torch.float8_e4m3fn)
    second = _factors(source, layer.local_experts) * size / (_FP4_RMS * _FP4_SCALE_RMS)
    if parts == 2:
        second = torch.stack([second, second * 1.5 ** source.signs(layer.local_experts)], dim=1)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}


def _input_scales(source: InputGenerator, problem: LayerProblem, gain: float) -> dict[str, torch.Tensor]:
    """Static scales that leave x and h room, for the kernels that quantize by them."""
    layer, largest = problem.layer, {"w13": 32 * gain, "w2": 1024 * max(gain, 1) ** 2}
    if layer.weight_dtype == "nvfp4":
        scales = {name: (1 + source.uniform(layer.local_experts)) * top / (448 * 6) for name, top in largest.items()}
        return scales | {"w13": scales["w13"][:, None].repeat(1, layer.activation.parts)}
    if layer.weight_dtype == "mxfp4" and problem.internal_activation_dtype == "fp8":
        ones = torch.ones(layer.local_experts, device=source.device)
        return {name: ones * 2 ** math.ceil(math.log2(top / 448)) for name, top in largest.items()}
    return {}


def _settings(problem: LayerProblem, correction_bias: torch.Tensor | None) -> dict[str, Any]:
    layer = problem.layer
    routing, activation, swiglu = layer.routing, layer.activation, problem.activation == "swiglu"
    limit = activation.limit if math.isfinite(activation.limit) else None
    return {
        LAYER_ATTRIBUTE: layer,
        "top_k": routing.top_k,
        "num_experts": layer.experts,
        "num_local_experts": layer.local_experts,
        "hidden_size": layer.hidden,
        "intermediate_size": layer.inner,
        "tp_rank": 0,
        "tp_size": 1,
        "ep_rank": layer.rank,
        "ep_size": layer.ranks,
        "activation": problem.activation,
        "swiglu_arg": SimpleNamespace(alpha=activation.alpha, limit=limit) if swiglu else None,
        "swiglu_beta": activation.beta if swiglu else None,
        "group_size": max(each.block[1] for each in layer.scalings) if layer.weight_dtype in INTEGERS else None,
        "w13_input_layout": "interleaved" if layer.interleaved else "concatenated",
        "routing_config": {
            "routing_method_type": 2 if routing.scoring == "sigmoid" else int(routing.normalize),
            "correction_bias": correction_bias,
            "n_group": routing.groups,
            "topk_group": routing.chosen_groups,
            "routed_scaling_factor": routing.scale,
            "normalize_topk_weights": routing.normalize,
        },
    }


def expert_weights(
    source: InputGenerator, problem: LayerProblem, correction_bias: torch.Tensor | None, gain: float
) -> torch.nn.Module:
    """The module `w` as `moe_process_weights` hands it to a preprocessor, for an x of about the size `gain`."""
    layer, attributes = problem.layer, _settings(problem, correction_bias)
    for name in PROJECTIONS:
        parts, rows, _ = layer.sizes(name)
        attributes |= {f"{name}_{end}": value for end, value in _matrices(source, problem, name).items()}
        if problem.bias:
            attributes[f"{name}_weight_bias"] = source.normal(layer.local_experts, parts * rows).to(problem.bias)
    attributes |= {f"{name}_input_scale": value for name, value in _input_scales(source, problem, gain).items()}
    w = torch.nn.Module()
    vars(w).update(attributes)
    return w


def in_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, K] as [rows, groups, size], padded with zeros."""
    return pad(values, (0, -values.shape[1] % size)).reshape(len(values), -1, size)


def _held_by_fp8(groups: torch.Tensor) -> torch.Tensor:
    """Nearby values that quantize without error: FP8's own, times a power of two that makes the largest 448."""
    largest = groups.abs().amax(-1, keepdim=True)
    scale = (largest / FP8_MAX).log2().ceil().exp2()
    codes = (groups / scale).to(torch.float8_e4m3fn).float()
    return codes.where(groups.abs() < largest, FP8_MAX * groups.sign()) * scale


class MoeInputGenerator(InputGenerator):
    """Gates spread over the bend of the activation and past its limit. The plan names no kernel until it is adapted."""

    def generate(self, **shape: Any) -> Inputs:
        problem = layer_problem(shape)
        logits, correction_bias = router_inputs(self, problem.router, problem.logits_dtype or self.dtype)
        gain = self._gain(problem)
        x = self._tokens(problem, gain)
        weights, ids = self._given_routes(problem) if problem.ids else (None, None)
        if problem.values == "nan_rows":
            for tensor in x, logits, *([] if weights is None else [weights]):
                tensor[1::3] = math.nan
        return {
            "plan": plan_request(problem, self.dtype),
            "x": x,
            "w": expert_weights(self, problem, correction_bias, gain),
            "router_logits": None if problem.ids else logits,
            "topk_weights": weights,
            "topk_ids": ids,
            "num_tokens_global": None,
            "max_num_tokens_per_gpu": None,
            "do_finalize": problem.do_finalize,
            "enable_pdl": problem.router.enable_pdl,
        }

    def _gain(self, problem: LayerProblem) -> float:
        """The size of x. A gate's standard deviation is about one and a half times this."""
        limit = problem.layer.activation.limit
        if problem.values == "extreme":
            # Far enough for exp to overflow, unless h would then overflow too.
            return 4.0 if self.dtype == torch.float16 and limit > 16 else 64.0
        return min(limit * 0.75, 4.0) if math.isfinite(limit) else 1.25

    def _tokens(self, problem: LayerProblem, gain: float) -> torch.Tensor:
        """Each group of channels has a size of its own, so that a wrong activation scale shows."""
        groups = in_groups(self.normal(problem.router.tokens, problem.layer.hidden), FP8_GROUP)
        groups *= gain * (self.uniform(*groups.shape[:2], 1) * 2 - 1).exp2()
        if "fp8" in self.traits.get("activation_rounding", ()):
            # That halves the bound of these tokens.
            groups[::2] = _held_by_fp8(groups[::2])
        if problem.values == "extreme":
            groups[1::4] = 0
        return groups.flatten(1)[:, : problem.layer.hidden].to(self.dtype).contiguous()

    def _given_routes(self, problem: LayerProblem) -> tuple[torch.Tensor, torch.Tensor]:
        layer, tokens, top_k = problem.layer, problem.router.tokens, problem.layer.routing.top_k
        first, end = layer.first_expert, layer.first_expert + layer.local_experts
        ids = self.uniform(tokens, layer.experts).topk(top_k).indices
        if problem.ids in ("repeated", "absent"):
            ids[0, 0] = first  # Even the smallest batch gives this rank something to do.
            ids[::2, -1] = ids[::2, 0]
        if problem.ids == "one":
            ids.fill_(end - 1)
        if problem.ids in ("absent", "foreign"):
            limits = torch.iinfo(problem.ids_dtype)
            strays = [-1, end, first - 1, layer.experts, limits.max, limits.min]
            if problem.ids_dtype == torch.int64:
                strays.insert(1, 2**32 + first)  # A local expert, if it is cut to 32 bits.
            gone = torch.ones_like(ids, dtype=torch.bool)
            if problem.ids == "absent":
                # A third of the routes, in every slot, and all of the third token's.
                row, slot = (torch.arange(size, device=self.device) for size in ids.shape)
                gone = ((row[:, None] + slot) % 3 == 2) | (row[:, None] == 2)
            turns = (gone.flatten().cumsum(0).view_as(ids) - 1) % len(strays)
            ids = torch.tensor(strays, device=self.device)[turns].where(gone, ids)
        weights = (0.25 + self.uniform(tokens, top_k)).masked_fill((ids < first) | (ids >= end), math.nan)
        return weights.to(problem.weights_dtype), ids.to(problem.ids_dtype)
