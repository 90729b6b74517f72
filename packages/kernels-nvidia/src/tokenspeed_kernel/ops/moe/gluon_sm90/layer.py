"""Fused MoE on 16-bit or block FP8 weights, with TMA and warp specialisation for large batches.

The weights stay as the checkpoint has them. Small batches, and layers that TMA cannot read, take the portable path.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.formats import BF16, FP16, Result, kernel_traits
from tokenspeed_kernel.ops.moe.gluon_sm90.quantize import new_blocks, quantize_beside_sort
from tokenspeed_kernel.ops.moe.gluon_sm90.stages import run_layer
from tokenspeed_kernel.ops.moe.layer import Layer, layer_of
from tokenspeed_kernel.ops.moe.triton import configs
from tokenspeed_kernel.ops.moe.triton.fused_moe import fastest_moe
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.gathering import for_gathering
from tokenspeed_kernel.ops.sm90.layouts import suits_tma
from tokenspeed_kernel.ops.triton_support import Chain
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG, Priority
from tokenspeed_kernel.signature import FormatSignature

# With fewer rows for the average expert, the time goes into reading weights, which the portable kernel does as fast.
_LEAST_ROWS = 32


def _is_large(tokens: int, top_k: int, experts: int) -> bool:
    return tokens * top_k >= _LEAST_ROWS * experts


def _launch_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    """The other path near the threshold, and below it the portable kernel's tiles."""
    tokens, sizes = call["tokens"], (call["top_k"], call["num_experts"])
    large, near = _is_large(tokens, *sizes), _is_large(2 * tokens, *sizes) and not _is_large(tokens // 4, *sizes)
    other_path = [{"tma": int(not large)}] if near else []
    return other_path if large else other_path + configs.launch_configs(signature, call, platform)


def _suits(w: Any, layer: Layer) -> bool:
    """Each piece must be adjacent weight rows, and the activations need rows that start on 16 bytes too."""
    regular = layer.hidden % 16 == layer.inner % 16 == 0 and not layer.interleaved
    return regular and suits_tma(w.w13_weight) and suits_tma(w.w2_weight)


def gluon_moe(*, x: torch.Tensor, w: Any, config: Mapping[str, int] | None = None, **call: Any) -> Result:
    layer, tiles = layer_of(w), dict(config or {})
    large = tiles.pop("tma", False) if config else _is_large(len(x), layer.routing.top_k, layer.experts)
    if not (large and _suits(w, layer)):
        return fastest_moe(x=x, w=w, config=tiles, **call)

    codes, scales = new_blocks(x) if layer.weight_dtype == "fp8" else (for_gathering(x), None)

    def experts(up: Projection, down: Projection, schedule: Schedule, chain: Chain) -> torch.Tensor:
        from tokenspeed_kernel.ops.moe.gluon_sm90.grouped_gemm import project

        if scales is not None:
            quantize_beside_sort(x, codes, scales, chain)
        inner, inner_scales = project(codes, scales, up, layer, schedule, x.dtype, chain)
        return project(inner, inner_scales, down, layer, schedule, x.dtype, chain)[0]

    return run_layer(x, w, call, 128, experts)


for _weights, _rounding in ("unquant", "input"), ("fp8", "fp8"):
    sm90_kernel(
        "moe.apply",
        name=f"gluon_{_weights}_moe_apply",
        formats=(BF16, FP16),
        priority=Priority.PORTABLE + 3,  # below FlashInfer's kernels, which are there only for those who ask for them
        traits=kernel_traits(_weights, activation_rounding={_rounding}, supports_uneven_ep={False, True}),
        tags={"latency", "throughput", MAY_HANG},
        launch_configs=_launch_configs,
    )(gluon_moe)
