"""Choosing how to run a fused MoE, for a batch and a GPU.

The thresholds were fitted on an H100 and an H200, over the layers of Qwen3-30B-A3B, GPT-OSS and DeepSeek-V3. Other
chips get tiles that fit their shared memory, and have not been timed. Nor have those of MXFP8, of integers, or of FP8
in blocks other than 128 x 128.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.gemm.triton.configs import (
    Operands,
    Tile,
    fit,
    microscaled,
    order_for,
    token_tile,
    without_wgmma,
)
from tokenspeed_kernel.ops.gemm.triton.scaled import tiled_as
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.layer import PROJECTIONS, Layer
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature


class Strategy(NamedTuple):
    up: Tile
    down: Tile  # with the same number of tokens, and the same order of K
    sort: bool = True
    fp8_activations: bool = False


def fastest(layer: Layer, x: torch.Tensor, platform: PlatformInfo, token_rows: int | None = None) -> Strategy:
    """A tuned `token_rows` is the number of sorted rows in a tile, or 0 for no sorting."""
    rows, (up, down) = len(x) * layer.routing.top_k, _operands(layer, x)
    if x.dtype == torch.float32:
        return invariant(layer, x, platform)
    if platform.is_cpu:
        return _with_whole_groups(_interpreted(rows, up, down, platform), layer, up, down)
    if token_rows is None:
        token_rows = _token_rows(len(x), layer.routing.top_k, layer.experts, platform)
    if not token_rows:
        here = rows * layer.local_experts / layer.experts
        tiles = _decode_tile(here * 2 * layer.inner, up, platform), _decode_tile(here * layer.hidden, down, platform)
        return _with_whole_groups(Strategy(*tiles, sort=False), layer, up, down)
    if up.weights == "fp8" and token_rows > 16 and "tensor_core:f8" in platform.features:
        t = fit(Tile(64, 128, 128, stages=4), 1, platform, token_bytes=1)
        return Strategy(t, t._replace(stages=min(t.stages, 3)), fp8_activations=True)
    return Strategy(_sorted_tile(token_rows, up, platform), _sorted_tile(token_rows, down, platform))


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The tiles on either side of the one that `fastest` picks for the largest batch of a class."""
    if platform.is_cpu or call["tokens"] == 1 or signature == formats.FP32:
        return []
    ladder = [0, *dict.fromkeys(token_tile(rows, 128, platform) for rows in (8, 16, 32, 64, 128))]
    here = ladder.index(_token_rows(call["tokens"], call["top_k"], call["num_experts"], platform))
    return [{"token_rows": rows} for step, rows in enumerate(ladder) if abs(step - here) == 1]


def _token_rows(tokens: int, top_k: int, experts: int, platform: PlatformInfo) -> int:
    # Sorting costs a launch, and pays once enough rows share their weights.
    if tokens == 1 or tokens * top_k <= min(experts // 4, 64):
        return 0
    # A second tile reads an expert's weights again, so the first has room for nearly every expert's rows.
    mean = tokens * top_k / experts
    return token_tile(mean + 2 * math.sqrt(mean), 128, platform)


def invariant(layer: Layer, x: torch.Tensor, platform: PlatformInfo) -> Strategy:
    """One tile for every batch, so that each sum has the same terms in the same order."""
    up, down = (_sorted_tile(16 if platform.is_cpu else 64, o, platform) for o in _operands(layer, x))
    return Strategy(up, down, sort=len(x) > 1)


def _operands(layer: Layer, x: torch.Tensor) -> tuple[Operands, Operands]:
    """Those that `mainloop_scaled` reads count as the microscaled format of their width."""
    kind = layer.weight_dtype
    is_scaled = kind in formats.INTEGERS or layer.scalings[0].block != formats.FP8_BLOCK
    columns = (layer.scaling(name).order or layer.sizes(name)[2] for name in PROJECTIONS)
    up, down = ((tiled_as if is_scaled else Operands)(kind, K, x.dtype) for K in columns)
    return up, down


def _with_whole_groups(strategy: Strategy, layer: Layer, *operands: Operands) -> Strategy:
    """No slice of K may start within a group of columns that share a scale, unless there is only one group."""
    tiles = []
    for t, o, scaling in zip(strategy[:2], operands, layer.scalings, strict=True):
        while t.slices > 1 and o.K // t.slices % scaling.block[1]:
            t = t._replace(slices=t.slices // 2)
        tiles.append(t)
    return strategy._replace(up=tiles[0], down=tiles[1])


def _sorted_tile(tokens: int, o: Operands, platform: PlatformInfo) -> Tile:
    if o.dtype == torch.float32:  # NVIDIA's tensor cores cannot do it, and each thread then holds whole rows of a step.
        # With 64 rows, Triton 3.6 multiplies dequantized weights in TF32 on sm_100, whatever `input_precision` says.
        rows = 128 if platform.is_cpu else 32 if platform.is_blackwell else 64
        return Tile(16, rows, 32 if o.weights == "unquant" else 128, stages=2)
    if o.weights in FORMATS:
        t = microscaled(tokens, o, platform)
        # Experts give enough programs for two warp groups to be two programs, which need not wait for each other.
        return t._replace(warps=4) if t.order == "wgmma" and tokens == 64 and o.dtype == torch.bfloat16 else t
    if platform.is_cpu:
        return Tile(tokens, 128, 128, stages=2)
    if o.weights == "fp8":  # Two warps are too few for wgmma, which is slower here.
        t = Tile(tokens, 64, 128, stages=4, warps=2 if tokens in (16, 32) else 4)
        return fit(without_wgmma(t, platform) if tokens == 8 else t, 1, platform)
    if tokens <= 32:
        return fit(Tile(max(tokens, 16), 64, 128, stages=4), 2, platform)
    return fit(Tile(tokens, 2 * tokens, 64, stages=4, warps=tokens // 16), 2, platform)


def _decode_tile(weight_rows: float, o: Operands, platform: PlatformInfo) -> Tile:
    """K is sliced until each SM has 8 warps. A warp takes 16 weight rows, or 32 packed ones if there are enough."""
    packed, tokens, wanted = o.weights in FORMATS, token_tile(1, 16, platform), 8 * platform.sm_count
    per_warp = 32 if packed and (o.K % 256 == 0 or weight_rows >= 32 * wanted) else 16
    slices = 1
    while slices < 4 and weight_rows * slices < per_warp * wanted and o.K % (256 * slices) == 0:
        slices *= 2
    if packed:
        t = Tile(tokens, 4 * per_warp, 128, 3 if slices > 1 else 4, 4, slices, order_for(tokens, o.weights, platform))
        return fit(without_wgmma(t, platform), 1 / FORMATS[o.weights].per_byte, platform)
    fp8, warps = o.weights == "fp8", max(slices, 2)
    return fit(Tile(tokens, 16 * warps, 128, 5 if fp8 else 4, warps, slices), 1 if fp8 else 2, platform)


def _interpreted(rows: int, up: Operands, down: Operands, platform: PlatformInfo) -> Strategy:
    """Few, large programs, and thresholds low enough for small tests to reach each path."""
    t = _sorted_tile(16, up, platform)
    if up.weights == "mxfp8":  # as on every GPU
        t = t._replace(order="natural")
    if rows <= 8:
        return Strategy(t._replace(slices=1 if up.K % 256 else 2), t._replace(slices=1 if down.K % 256 else 2), False)
    if rows > 32 and t.order != "natural":
        t = t._replace(order="wgmma")
    return Strategy(t, t, fp8_activations=up.weights == "fp8" and rows > 32)
