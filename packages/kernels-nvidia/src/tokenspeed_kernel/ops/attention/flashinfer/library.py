"""Registering a FlashInfer kernel, and calling a library that compiles each variant with nvcc on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tokenspeed_kernel.ops import nvidia_libraries
from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.core import vendor
from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.registry import register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# FA3 accepts sinks and ignores them, takes no scale from the device, and caps with a tanh that is good to 11 bits.
_NO_OPTIONS: dict[str, set[Any]] = {
    name: {False} for name in ("sliding_window", "support_logit_cap", "support_sinks", "support_scales")
}

ON_REQUEST = vendor.ON_REQUEST
calling = functools.partial(vendor.calling, "flashinfer")
first_devices = vendor.first_devices


def register(
    mode: str, priority: int, *, library: str = "flashinfer_fa3", **traits: set[Any]
) -> Callable[[Kernel], Kernel]:
    """The kernel is refused every option but `return_lse`, unless `traits` says otherwise."""
    capability = nvidia_libraries.requiring((9, 0), (9, 0), library, "triton")
    return register_kernel(
        "attention",
        mode,
        name=f"flashinfer_{mode.removesuffix('_with_kvcache')}",
        solution="flashinfer",
        capability=capability,
        evidence=wrapper_evidence(capability),
        signatures=plain_signatures(mode),
        traits=_NO_OPTIONS | traits,
        priority=priority,
        tags={"throughput"},
    )
