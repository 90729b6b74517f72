"""Declaring the Triton products. Vendor packages declare them again for other FP8 types, or at a measured rank."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.triton import choices, configs, tiling
from tokenspeed_kernel.ops.gemm.triton.launch import triton_gemm
from tokenspeed_kernel.ops.gemm.triton.microscaled import triton_microscaled
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature

_FEATURES = frozenset({"bias", "out", "pdl"})
_SPLIT_K_CLASSES = ("tiny", "small", "medium")
# One object under every name, so that tuning times it once.
_split_k = partial(triton_gemm, choose=tiling.split_k)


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
        evidence=portable_evidence(capability),
        signatures=signatures,
        priority=Priority.PORTABLE,
        tags={"determinism", "portability"},
        launch_configs=choices.whole_k_configs,
    )(partial(triton_gemm, choose=tiling.whole_k))


def register_split_k(
    name: str,
    signatures: Collection[FormatSignature],
    capability: CapabilityRequirement,
    m_classes: Collection[str] = _SPLIT_K_CLASSES,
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
        evidence=portable_evidence(capability),
        signatures=signatures,
        traits={"m_class": set(m_classes)},
        priority=priority,
        tags={"latency", "portability"},
        launch_configs=choices.split_k_configs,
    )(_split_k)


def register_fp8(
    dtype: torch.dtype, capability: CapabilityRequirement, suffix: str = "", mixes_with: torch.dtype | None = None
) -> None:
    """Every FP8 product for one FP8 type. Either operand may instead have the type that it `mixes_with`."""
    pairs = [(dtype, dtype), *([(dtype, mixes_with), (mixes_with, dtype)] if mixes_with else [])]
    kinds = {
        "fp8_scaled": [form(b, a_dtype=a) for form in (formats.per_tensor, formats.per_channel) for a, b in pairs],
        "fp8_blockscale": [formats.per_block(b, a_dtype=a) for a, b in pairs],
    }
    for kind, signatures in kinds.items():
        for mode in "mm", "bmm":
            register_whole_k(f"triton_{mode}_{kind}{suffix}", mode, signatures, capability)
        register_split_k(f"triton_mm_{kind}_splitk{suffix}", signatures, capability)


def register_microscaled(name: str) -> None:
    """Both products for one of MXFP8, MXFP4 and NVFP4. They use no narrow instruction, so any GPU runs them."""
    declare = partial(
        register_kernel,
        "gemm",
        "mm",
        solution="triton",
        features=_FEATURES,
        capability=TRITON,
        evidence=portable_evidence(TRITON),
        signatures=[formats.microscaled(name, dtype) for dtype in (None, torch.bfloat16, torch.float16)],
    )
    layouts = {"block_scale_layout": {"linear", "swizzled"}}
    declare(name=f"triton_mm_{name}", traits=layouts, priority=Priority.PORTABLE, tags={"determinism", "portability"})(
        partial(triton_microscaled, name=name, choose=configs.microscaled_whole_k)
    )
    declare(
        name=f"triton_mm_{name}_splitk",
        traits=layouts | {"m_class": set(_SPLIT_K_CLASSES)},
        priority=Priority.PORTABLE + 2,
        tags={"latency", "portability"},
    )(partial(triton_microscaled, name=name, choose=configs.microscaled_split_k))
