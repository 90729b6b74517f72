"""Declaring kernels that need an NVIDIA GPU or library."""

from __future__ import annotations

from functools import partial

from tokenspeed_kernel.ops.core.kernel import WRAPPED, kernel
from tokenspeed_kernel.platform import CapabilityRequirement

flashinfer_kernel = partial(kernel, solution="flashinfer", shown=WRAPPED)


def requiring(oldest: tuple[int, int], newest: tuple[int, int], *libraries: str) -> CapabilityRequirement:
    return CapabilityRequirement(
        vendors=frozenset({"nvidia"}),
        min_arch_version=oldest,
        max_arch_version=newest,
        required_features=frozenset(f"lib:{name}" for name in libraries),
    )
