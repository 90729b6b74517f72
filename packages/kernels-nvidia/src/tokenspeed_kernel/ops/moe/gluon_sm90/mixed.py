"""Fused MoE on INT4, MXFP4 or NVFP4 weights, which stay as the checkpoint has them.

The smallest batches, and layers that TMA cannot read, take the portable path.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.gluon_sm90.mixed_configs import LEAST_GROUP, Tile
from tokenspeed_kernel.ops.moe.formats import ALL, BF16, FP16, Result, portable_traits
from tokenspeed_kernel.ops.moe.gluon_sm90.stages import run_layer
from tokenspeed_kernel.ops.moe.layer import PROJECTIONS, Layer, layer_of, scales_of
from tokenspeed_kernel.ops.moe.triton.fused_moe import fastest_moe
from tokenspeed_kernel.ops.moe.triton.grouped_gemm import Projection
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.layouts import suits_tma
from tokenspeed_kernel.ops.triton_support import Chain
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG, Priority
from tokenspeed_kernel.signature import FormatSignature

_SMALL = (Tile(tokens, 64, 256, reorders=True) for tokens in (8, 16, 32))
TILES = {t.tokens: t for t in (*_SMALL, Tile(64, 64, 256), Tile(128, 128, 128))}
# The most rows of the average expert for each tile. A second tile dequantizes an expert's weights again.
_MOST_ROWS = {8: 5, 16: 12, 32: 26, 64: 96}


def _token_rows(tokens: int, top_k: int, experts: int) -> int:
    """The rows of a tile. With 0 they are not sorted, which pays while few of them share their weights."""
    if tokens == 1 or tokens * top_k <= min(experts // 4, 64):
        return 0
    return next((rows for rows, most in _MOST_ROWS.items() if tokens * top_k <= most * experts), 128)


def _launch_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    """The tiles on either side of the usual one."""
    ladder = [0, *TILES]
    here = ladder.index(_token_rows(call["tokens"], call["top_k"], call["num_experts"]))
    return [{"token_rows": rows} for step, rows in enumerate(ladder) if abs(step - here) == 1 and call["tokens"] > 1]


def _suits(x: torch.Tensor, w: Any, layer: Layer, name: str) -> bool:
    (_, N, K), scaling = layer.sizes(name), layer.scaling(name)
    group = scaling.block[1] if layer.weight_dtype == "int4" else ALL
    # In float16, a weight has the range of a float16 scale only.
    has_range = x.dtype == torch.bfloat16 or scales_of(w, name).dtype == x.dtype
    regular = N % 8 == (scaling.order or K) % 32 == 0 and (group == ALL or group % LEAST_GROUP == 0)
    return has_range and regular and suits_tma(getattr(w, f"{name}_weight"))


def gluon_mixed_moe(*, x: torch.Tensor, w: Any, config: Mapping[str, int] | None = None, **call: Any) -> Result:
    layer = layer_of(w)
    rows = config["token_rows"] if config else _token_rows(len(x), layer.routing.top_k, layer.experts)
    if not (rows and all(_suits(x, w, layer, name) for name in PROJECTIONS)):
        return fastest_moe(x=x, w=w, config=config, **call)
    t = TILES[rows]

    def experts(up: Projection, down: Projection, schedule: Schedule, chain: Chain) -> torch.Tensor:
        from tokenspeed_kernel.ops.moe.gluon_sm90.mixed_gemm import project

        return project(project(x, up, layer, schedule, t, chain), down, layer, schedule, t, chain)

    return run_layer(x, w, call, rows, experts)


for _weights in "int4", "mxfp4", "nvfp4":
    sm90_kernel(
        "moe.apply",
        name=f"gluon_sm90_{_weights}_moe_apply",
        formats=(BF16, FP16) if _weights == "int4" else (BF16,),
        priority=Priority.PORTABLE + 3,  # as in `layer.py`
        traits=portable_traits(_weights),
        tags={"latency", "throughput", MAY_HANG},
        launch_configs=_launch_configs,
    )(gluon_mixed_moe)
