"""Registering a FlashInfer kernel, and calling a library that compiles each variant with nvcc on first use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.tensors import on_device_of
from tokenspeed_kernel.platform import (
    ArchVersion,
    CapabilityRequirement,
    LibraryUnavailableError,
    load_library,
    mark_library_failed,
)
from tokenspeed_kernel.registry import Priority, register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

ON_REQUEST = Priority.PORTABLE - 1
"""Below the portable kernels, for wrappers that are slower or that synchronise."""

_HOPPER = CapabilityRequirement(
    vendors=frozenset({"nvidia"}),
    min_arch_version=ArchVersion(9, 0),
    max_arch_version=ArchVersion(9, 0),
    required_features=frozenset({"lib:flashinfer", "lib:triton"}),
)
# FA3 accepts sinks and ignores them, takes no scale from the device, and caps with a tanh that is good to 11 bits.
_NO_OPTIONS: dict[str, set[Any]] = {
    name: {False} for name in ("sliding_window", "support_logit_cap", "support_sinks", "support_scales")
}

# The device on which each variant first ran.
first_devices: dict[Hashable, torch.device] = {}


def register(mode: str, priority: int, **traits: set[Any]) -> Callable[[Kernel], Kernel]:
    """The kernel is refused every option but `return_lse`, unless `traits` says otherwise."""
    return register_kernel(
        "attention",
        mode,
        name=f"flashinfer_{mode.removesuffix('_with_kvcache')}",
        solution="flashinfer",
        capability=_HOPPER,
        signatures=plain_signatures(mode),
        traits=_NO_OPTIONS | traits,
        priority=priority,
        tags={"throughput"},
    )


@contextmanager
def calling(variant: Hashable, tensor: torch.Tensor) -> Iterator[ModuleType]:
    """FlashInfer, on the tensor's device. If a variant fails before it has ever run, the library leaves selection."""
    flashinfer = load_library("flashinfer")
    try:
        with on_device_of(tensor):
            yield flashinfer
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if variant in first_devices:
            raise
        reason = f"its kernel for {variant} did not build or run: {error}"
        mark_library_failed("flashinfer", reason)
        raise LibraryUnavailableError("flashinfer", reason) from error
    first_devices.setdefault(variant, tensor.device)
