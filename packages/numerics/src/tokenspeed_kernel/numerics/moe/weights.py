"""Random expert weights in each format, with the attributes that an engine's layer has.

Quantized weights are random codes and scales, which is fast and uses every code. A matrix keeps the size of what it
multiplies, give or take its scales: these vary several times over, so that a wrong one shows.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.moe.problem import LayerProblem
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, Layer
from tokenspeed_kernel.ops.tensors import ceil_div

# The root mean squares of evenly drawn codes: of e4m3, of e2m1, and of the e4m3 codes from 32 up that scale NVFP4.
_FP8_RMS, _FP4_RMS, _FP4_SCALE_RMS = 100.0, 2.93, 200.0


def _bytes(source: InputGenerator, low: int, high: int, *size: int) -> torch.Tensor:
    return torch.randint(low, high, size, generator=source.rng, device=source.device, dtype=torch.uint8)


def _factors(source: InputGenerator, *size: int) -> torch.Tensor:
    return (source.uniform(*size) * 2.5 - 1.5).exp2()


def _matrices(source: InputGenerator, layer: Layer, parts: int, rows: int, columns: int) -> dict[str, torch.Tensor]:
    """One projection's tensors, by the ends of their names. It is made of `parts` matrices of rows by columns."""
    stacked, size = (layer.local_experts, parts * rows), columns**-0.5
    if layer.weight_dtype == "unquant":
        values = torch.empty((*stacked, columns), dtype=source.dtype, device=source.device)
        return {"weight": values.normal_(std=size, generator=source.rng)}
    if layer.weight_dtype == "fp8":
        codes = _bytes(source, 0, 254, *stacked, columns)
        codes += codes >= 127  # Skips the two NaNs.
        blocks = parts * ceil_div(rows, FP8_BLOCK[0]), ceil_div(columns, FP8_BLOCK[1])
        scales = _factors(source, layer.local_experts, *blocks) * size / _FP8_RMS
        return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}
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
        return scales | {"w13": scales["w13"][:, None].repeat(1, 2)}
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
        "ep_rank": layer.first_expert // layer.local_experts,
        "ep_size": layer.experts // layer.local_experts,
        "activation": problem.activation,
        "swiglu_arg": SimpleNamespace(alpha=activation.alpha, limit=limit) if swiglu else None,
        "swiglu_beta": activation.beta if swiglu else None,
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
    for name, (parts, rows, columns) in (
        ("w13", (2, layer.inner, layer.hidden)),
        ("w2", (1, layer.hidden, layer.inner)),
    ):
        attributes |= {f"{name}_{end}": value for end, value in _matrices(source, layer, parts, rows, columns).items()}
        if problem.bias:
            attributes[f"{name}_weight_bias"] = source.normal(layer.local_experts, parts * rows).to(problem.bias)
    attributes |= {f"{name}_input_scale": value for name, value in _input_scales(source, problem, gain).items()}
    w = torch.nn.Module()
    vars(w).update(attributes)
    return w
