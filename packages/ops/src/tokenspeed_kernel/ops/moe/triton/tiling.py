"""Choosing how to run an expert layer, for a batch and a GPU.

The thresholds were fitted on an H100 and an H200, over the layers of Qwen3-30B-A3B, GPT-OSS and DeepSeek-V3. Other
chips get tiles that fit their shared memory, and have not been timed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.triton.sweep_tiling import Tile, fit, microscaled, token_tile
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.platform import PlatformInfo


class Strategy(NamedTuple):
    up: Tile
    down: Tile  # with the same number of tokens
    sort: bool = True
    fp8_activations: bool = False


def fastest(layer: Layer, tokens: int, platform: PlatformInfo) -> Strategy:
    rows = tokens * layer.routing.top_k
    if platform.is_cpu:
        return _interpreted(layer, rows, platform)
    # Sorting costs a launch, and pays once enough rows share their weights.
    if tokens == 1 or rows <= min(layer.experts // 4, 64):
        here = rows * layer.local_experts / layer.experts
        up = _decode_tile(layer.weight_dtype, here * 2 * layer.inner, layer.hidden, platform)
        return Strategy(up, _decode_tile(layer.weight_dtype, here * layer.hidden, layer.inner, platform), sort=False)
    # A second tile reads an expert's weights again, so the first has room for nearly every expert's rows.
    mean = rows / layer.experts
    most = mean + 2 * math.sqrt(mean)
    if layer.weight_dtype == "fp8" and most > 16 and _has_e4m3fn(platform):
        t = fit(Tile(64, 128, 128, stages=4), 1, platform, token_bytes=1)._replace(rows=128)
        return Strategy(t, t, fp8_activations=True)
    t = _sorted_tile(layer.weight_dtype, token_tile(most, 128, platform), platform)
    return Strategy(t, t)


def invariant(layer: Layer, tokens: int, platform: PlatformInfo) -> Strategy:
    """One tile for every batch, so that each sum has the same terms in the same order."""
    t = _sorted_tile(layer.weight_dtype, 16 if platform.is_cpu else 64, platform)
    return Strategy(t, t, sort=tokens > 1)


def _has_e4m3fn(platform: PlatformInfo) -> bool:
    return "tensor_core:f8" in platform.features and platform.fp8e4m3fn.dtype == torch.float8_e4m3fn


def _sorted_tile(weight_dtype: str, tokens: int, platform: PlatformInfo) -> Tile:
    if weight_dtype == "unquant":
        if tokens <= 32:
            return fit(Tile(max(tokens, 16), 128 if platform.is_cpu else 64, 128, stages=4), 2, platform)
        return fit(Tile(tokens, 2 * tokens, 64, stages=4, warps=tokens // 16), 2, platform)
    if weight_dtype == "fp8":
        small = tokens <= 32 and not platform.is_cpu
        return fit(Tile(tokens, 64 if small else 128, 128, stages=3, warps=2 if small else 4), 1, platform)
    return microscaled(tokens, weight_dtype, platform)


def _decode_tile(weight_dtype: str, weight_rows: float, K: int, platform: PlatformInfo) -> Tile:
    """Two warps with 16 weight rows each. Few rows in all are spread over more warps by slicing K."""
    packed, slices = weight_dtype.endswith("fp4"), 1
    while slices < 4 and weight_rows / 16 * slices < 8 * platform.sm_count and K % (256 * slices) == 0:
        slices *= 2
    warps = max(slices, 2)
    t = Tile(token_tile(1, 16, platform), 16 * warps, 128, 5 if weight_dtype == "fp8" else 4, warps, slices)
    if packed:
        order = microscaled(t.tokens, weight_dtype, platform).order
        t = t._replace(block_k=256 if K // slices >= 1024 else 128, order=order)
    return fit(t, 2, platform)


def _interpreted(layer: Layer, rows: int, platform: PlatformInfo) -> Strategy:
    """Few, large programs, and thresholds low enough for small tests to reach each path."""
    t = _sorted_tile(layer.weight_dtype, 16, platform)
    if rows <= 8:
        up, down = (t._replace(slices=1 if K % 256 else 2) for K in (layer.hidden, layer.inner))
        return Strategy(up, down, sort=False)
    if rows > 32 and t.order != "natural":
        t = t._replace(order="wgmma")
    return Strategy(t, t, fp8_activations=layer.weight_dtype == "fp8" and rows > 32)
