"""Requiring and calling NVIDIA libraries."""

from __future__ import annotations

from tokenspeed_kernel.ops.vendor_libraries import (
    ON_REQUEST,
    calling,
    dense,
    first_devices,
    has_aligned_heads,
    is_dense,
    with_aligned_heads,
)
from tokenspeed_kernel.platform import CapabilityRequirement

__all__ = [
    "ON_REQUEST",
    "calling",
    "dense",
    "first_devices",
    "has_aligned_heads",
    "is_dense",
    "requiring",
    "with_aligned_heads",
]


def requiring(oldest: tuple[int, int], newest: tuple[int, int], *libraries: str) -> CapabilityRequirement:
    return CapabilityRequirement(
        vendors=frozenset({"nvidia"}),
        min_arch_version=oldest,
        max_arch_version=newest,
        required_features=frozenset(f"lib:{name}" for name in libraries),
    )
