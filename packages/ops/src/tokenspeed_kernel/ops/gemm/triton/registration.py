"""Declaring the Triton products. Vendor packages declare them again for other FP8 types, or at a measured rank."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import torch

from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.triton import tiling
from tokenspeed_kernel.ops.gemm.triton.launch import triton_gemm
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature

_FEATURES = frozenset({"bias", "out", "pdl"})


def register_whole_k(
    name: str, mode: str, signatures: Collection[FormatSignature], capability: CapabilityRequirement
) -> None:
    """Any M. Each sum runs over K in one order, so a row's bits do not depend on the other rows."""
    register_kernel(
        "gemm",
        mode,
        name=name,
        solution="triton",
        features=_FEATURES,
        capability=capability,
        signatures=signatures,
        priority=Priority.PORTABLE,
        tags={"determinism", "portability"},
    )(partial(triton_gemm, choose=tiling.whole_k))


def register_split_k(
    name: str,
    signatures: Collection[FormatSignature],
    capability: CapabilityRequirement,
    m_classes: Collection[str] = ("tiny", "small", "medium"),
    priority: int = Priority.PORTABLE + 2,
) -> None:
    """Small M, where the result alone has too few tiles to fill the GPU."""
    register_kernel(
        "gemm",
        "mm",
        name=name,
        solution="triton",
        features=_FEATURES,
        capability=capability,
        signatures=signatures,
        traits={"m_class": set(m_classes)},
        priority=priority,
        tags={"latency", "portability"},
    )(partial(triton_gemm, choose=tiling.split_k))


def register_fp8(dtype: torch.dtype, capability: CapabilityRequirement, suffix: str = "") -> None:
    """Every FP8 product for one FP8 type."""
    kinds = {
        "fp8_scaled": [formats.per_tensor(dtype), formats.per_channel(dtype)],
        "fp8_blockscale": [formats.per_block(dtype)],
    }
    for kind, signatures in kinds.items():
        for mode in "mm", "bmm":
            register_whole_k(f"triton_{mode}_{kind}{suffix}", mode, signatures, capability)
        register_split_k(f"triton_mm_{kind}_splitk{suffix}", signatures, capability)
