"""Registering a FlashInfer expert kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.ops.moe.formats import signature
from tokenspeed_kernel.ops.moe.padding import narrowed, refusal, widened
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import register_kernel

__all__ = ["LIBRARY", "narrowed", "refusal", "register", "widened"]

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

LIBRARY = "flashinfer_moe"

_TRAITS: dict[str, set[Any]] = {
    "activation": {"silu", "swiglu"},
    "routing_mode": {"kernel_routing", "precomputed_topk"},
    "internal_activation_dtype": {"input", "fp8"},
    "supports_bias": {False, True},
    "supports_ep": {False, True},
    "supports_all_to_all_ep": {False},
    "supports_deferred_finalize": {False},
}


def register(
    module: str,
    capability: CapabilityRequirement,
    priority: int,
    prepare: Callable[..., None],
    *,
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    features: Iterable[str] = (),
    **traits: set[Any],
) -> Callable[[Kernel], Kernel]:
    """No alignment is declared: a plan does not know the hidden size, so each kernel pads the layer instead."""
    return register_kernel(
        "moe",
        "apply",
        name=f"flashinfer_{module}_moe_apply",
        solution="flashinfer",
        features=features,
        capability=capability,
        evidence=wrapper_evidence(capability),
        signatures=[signature(dtype) for dtype in dtypes],
        traits=_TRAITS | {"weight_dtype": {module.rpartition("_")[2]}} | traits,
        priority=priority,
        tags={"throughput"},
        weight_preprocessor=prepare,
    )
