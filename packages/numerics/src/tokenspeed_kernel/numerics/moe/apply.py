"""The definition of `moe.apply`, the fused MoE layer, and its cost."""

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
from tokenspeed_kernel.numerics.moe.problem import SHAPE_KEYS, layer_problem, selection_problem
from tokenspeed_kernel.numerics.quantization.fp8 import stored_dtype
from tokenspeed_kernel.ops.moe.formats import (
    BF16,
    FP8_BLOCK,
    FP16,
    FP32,
    WEIGHT_DTYPES,
)
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature


def _matrix_bytes(weight_dtype: str, rows: int, columns: int, dtype: torch.dtype) -> int:
    """With its scales."""
    if weight_dtype == "unquant":
        return rows * columns * dtype.itemsize
    if weight_dtype == "fp8":
        return rows * columns + 4 * ceil_div(rows, FP8_BLOCK[0]) * ceil_div(columns, FP8_BLOCK[1])
    return rows * (columns // 2 + columns // FORMATS[weight_dtype].block)


def layer_cost(signature: FormatSignature, params: Params) -> Cost:
    """For tokens that choose evenly: only the experts that some token is expected to choose are read."""
    problem, dtype = layer_problem(params), stored_dtype(signature)
    layer, tokens = problem.layer, problem.router.tokens
    H, inner, chance = layer.hidden, layer.inner, layer.routing.top_k / layer.experts
    used = layer.local_experts * (1 - (1 - chance) ** tokens)
    expert = 2 * _matrix_bytes(layer.weight_dtype, inner, H, dtype) + _matrix_bytes(layer.weight_dtype, H, inner, dtype)
    expert += (2 * inner + H) * problem.bias.itemsize if problem.bias else 0
    routing = layer.experts * (problem.logits_dtype or dtype).itemsize
    if problem.ids:
        routing = layer.routing.top_k * (problem.ids_dtype.itemsize + problem.weights_dtype.itemsize)
    moved = {"w": round(used * expert), "routing": tokens * routing}
    moved |= dict.fromkeys(("x", "out"), tokens * H * dtype.itemsize)
    flops = round(tokens * chance * layer.local_experts * 6 * H * inner)
    return Cost(flops, moved, "fp8" if layer.weight_dtype == "fp8" else dtype_name(dtype))


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """The shape keys that make a call request a shape class's options. An older capture has none of them."""
    keys = {name: call[name] for name in ("weight_dtype", "internal_activation_dtype", "activation") if name in call}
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
