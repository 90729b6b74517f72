"""The definition of `moe.apply`, the fused MoE layer, and its cost."""

import ast
import math
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import (
    Cost,
    OpDefinition,
    Params,
    dtype_name,
    register_definition,
    sized,
)
from tokenspeed_kernel.numerics.moe.bound import apply_tolerance, evaluate
from tokenspeed_kernel.numerics.moe.edge_cases import GPU_BATCHES, adapt, canonical, edge_cases, for_reference, prepare
from tokenspeed_kernel.numerics.moe.inputs import MoeInputGenerator
from tokenspeed_kernel.numerics.moe.problem import SHAPE_KEYS, LayerProblem, layer_problem, selection_problem
from tokenspeed_kernel.numerics.quantization.fp8 import stored_dtype
from tokenspeed_kernel.ops.moe.formats import (
    BF16,
    FP8_BLOCK,
    FP16,
    FP32,
    INTEGERS,
    WEIGHT_DTYPES,
)
from tokenspeed_kernel.ops.moe.layer import PROJECTIONS
from tokenspeed_kernel.ops.moe.scaling import scale_shapes
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature


def _projection_bytes(problem: LayerProblem, name: str, dtype: torch.dtype) -> int:
    """Of one expert, with its scales and its bias."""
    layer, scaling = problem.layer, problem.layer.scaling(name)
    (parts, rows, columns), kind = layer.sizes(name), layer.weight_dtype
    bias = parts * rows * problem.bias.itemsize if problem.bias else 0
    if kind == "unquant":
        return bias + parts * rows * columns * dtype.itemsize
    if kind in FORMATS:
        return bias + parts * rows * (columns // FORMATS[kind].per_byte + columns // FORMATS[kind].block)
    codes = parts * rows * ceil_div(scaling.order or columns, 2 if kind == "int4" else 1)
    per_block = 4 if kind == "fp8" else problem.scale_dtype.itemsize + scaling.zeros
    return bias + codes + per_block * math.prod(scale_shapes(layer, name, scaling)[0]) + 4 * scaling.order


def layer_cost(signature: FormatSignature, params: Params) -> Cost:
    """For tokens that choose evenly: only the experts that some token is expected to choose are read."""
    problem, dtype = layer_problem(params), stored_dtype(signature)
    layer, tokens = problem.layer, problem.router.tokens
    H, inner, chance = layer.hidden, layer.inner, layer.routing.top_k / layer.experts
    used = layer.local_experts * (1 - (1 - chance) ** tokens)
    expert = sum(_projection_bytes(problem, name, dtype) for name in PROJECTIONS)
    routing = layer.experts * (problem.logits_dtype or dtype).itemsize
    if problem.ids:
        routing = layer.routing.top_k * (problem.ids_dtype.itemsize + problem.weights_dtype.itemsize)
    moved = {"w": round(used * expert), "routing": tokens * routing}
    moved |= dict.fromkeys(("x", "out"), tokens * H * dtype.itemsize)
    flops = round(tokens * chance * layer.local_experts * 2 * (layer.activation.parts + 1) * H * inner)
    on_fp8 = layer.weight_dtype == "fp8" and layer.scalings[0].block == FP8_BLOCK
    return Cost(flops, moved, "fp8" if on_fp8 else dtype_name(dtype))


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """The shape keys that make a call request a shape class's options. An older capture has none of them."""
    keys = {name: call[name] for name in ("weight_dtype", "internal_activation_dtype", "activation") if name in call}
    if (block := str(call.get("fp8_scale_block_shape", FP8_BLOCK))) != str(FP8_BLOCK):  # A class holds it as text.
        keys["fp8_scale_block_shape"] = ast.literal_eval(block)
    if "group_size" in call:
        keys |= {name: call[f"supports_{name}"] for name in ("zero_points", "act_order") if f"supports_{name}" in call}
        keys["group_size"] = call["group_size"]
    elif call.get("weight_dtype") in INTEGERS:  # A plan does not say, so its kernel is checked with both.
        keys |= {"zero_points": True, "act_order": True}
    return keys | ({"bias": "fp32"} if call.get("supports_bias") else {})


@attrs.frozen(kw_only=True)
class _LayerDefinition(OpDefinition):
    def shapes_for(self, spec: KernelSpec, shapes: Iterable[Params]) -> list[dict[str, Any]]:
        """A kernel that always quantizes its activations takes only a layer that allows it."""
        quantizes = "input" not in spec.traits.get("internal_activation_dtype", ["input"])
        allowed = {"internal_activation_dtype": "fp8"} if quantizes else {}
        return [shape | allowed | shape for shape in super().shapes_for(spec, shapes)]


register_definition(
    _LayerDefinition(
        family="moe",
        mode="apply",
        generator=MoeInputGenerator,
        tolerance=apply_tolerance,
        standard_shapes=sized(
            [(tokens, 32, 4, 1024, 768) for tokens in (1, *GPU_BATCHES[1:])],
            cpu=[(1, 8, 2, 128, 128), (19, 8, 3, 256, 160)],
            interpreter=[(1, 4, 2, 256, 128)],
            keys=SHAPE_KEYS,
        ),
        # Qwen3-30B-A3B's layer.
        timing_shapes=sized(
            [(tokens, 128, 8, 2048, 768) for tokens in (1, 64, 4096)],
            cpu=[(tokens, 8, 2, 256, 128) for tokens in (1, 64)],
            interpreter=[(1, 4, 2, 128, 64)],
            keys=SHAPE_KEYS,
        ),
        hazards=edge_cases,
        formats=lambda platform: {"bf16": BF16, "fp16": FP16, "fp32": FP32},
        headline=("bf16",),
        variant_trait="weight_dtype",
        variants=WEIGHT_DTYPES,
        problem=selection_problem,
        keys_for=_keys_for,
        planned=True,
        cost=layer_cost,
        # The reference declares these for `moe_plan` to read. It judges a kernel that has any part of them.
        layout_traits=frozenset(
            {"weight_dtype", "fp8_scale_block_shape", "routing_mode"}
            | {"supports_all_to_all_ep", "supports_deferred_finalize"}
        ),
        adapt=adapt,
        prepare=prepare,
        canonical=canonical,
        for_reference=for_reference,
        output_dtypes=lambda inputs: (inputs["x"].dtype,),
        evaluate=evaluate,
    )
)
