"""Declaring kernels that need an NVIDIA GPU or library.

Two of FlashInfer's functions cannot serve their op. `append_paged_kv_cache` neither skips a negative slot nor converts
to FP8. The samplers seed their generator with the row's index, so a draw would depend on its place in the batch.
"""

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
