"""Declaring the Triton expert layer for one format of weights."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.moe import formats
from tokenspeed_kernel.ops.moe.triton import tiling
from tokenspeed_kernel.ops.moe.triton.launch import triton_moe
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.registry import Priority, register_kernel

TRAITS = {
    "activation": {"silu", "swiglu"},
    "routing_mode": {"kernel_routing", "precomputed_topk"},
    "internal_activation_dtype": {"input", "fp8"},
    "supports_all_to_all_ep": {False},
    "supports_bias": {False, True},
    "supports_deferred_finalize": {False, True},
    "supports_ep": {False, True},
}


def register_layer(weight_dtype: str, rounding: str = "input", **traits: object) -> None:
    """Two kernels: the fastest for each batch, and one whose result for a token does not depend on the batch."""
    for suffix, choose, rounds_to, priority, tags in (
        ("", tiling.fastest, rounding, Priority.PORTABLE + 2, {"latency", "throughput"}),
        ("_invariant", tiling.invariant, "input", Priority.PORTABLE, {"determinism"}),
    ):
        register_kernel(
            "moe",
            "apply",
            name=f"triton_{weight_dtype}_moe_apply{suffix}",
            solution="triton",
            capability=TRITON,
            evidence=portable_evidence(TRITON),
            signatures=[formats.signature(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)],
            traits={**TRAITS, "weight_dtype": {weight_dtype}, "activation_rounding": {rounds_to}, **traits},
            priority=priority,
            tags={"portability", *tags},
            launch_configs=tiling.launch_configs if choose is tiling.fastest else None,
        )(partial(triton_moe, choose=choose))
