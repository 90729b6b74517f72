"""Declaring a portable kernel that treats every row alike and can start early."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.triton_support.runtime import TRITON
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature


def declare(
    op: str,
    kernel: Callable[..., Any],
    signature: Callable[[torch.dtype], FormatSignature],
    capability: CapabilityRequirement = TRITON,
    traits: Mapping[str, Any] | None = None,
    suffix: str = "",
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32),
) -> None:
    """Register `kernel` for the op "family.mode" as `triton_<mode><suffix>`."""
    family, mode = op.split(".")
    register_kernel(
        family,
        mode,
        name=f"triton_{mode}{suffix}",
        solution="triton",
        features={"pdl"},
        capability=capability,
        evidence=portable_evidence(capability),
        signatures=[signature(dtype) for dtype in dtypes],
        traits=traits,
        priority=Priority.PORTABLE,
        tags={"determinism", "portability"},
    )(kernel)
