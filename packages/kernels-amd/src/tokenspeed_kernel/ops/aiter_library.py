"""Registering and calling AMD's aiter, which builds each of its modules with hipcc on first use."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable
from typing import Any

import torch

from tokenspeed_kernel.ops.core.kernel import WRAPPED, kernel
from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority

Chips = tuple[tuple[int, int], ...]

GFX942: Chips = ((9, 4),)
GFX950: Chips = ((9, 5),)
BOTH = GFX942 + GFX950
# The one FP8 type that aiter takes on each chip, and the end of its kernels' names.
FP8_FORMS = ((GFX942, torch.float8_e4m3fnuz, "_fnuz"), (GFX950, torch.float8_e4m3fn, ""))
# aiter's kernels compute many offsets in 32 bits.
MAX_BYTES = 2**31 - 1


def requiring(chips: Chips, *, with_triton: bool = False) -> CapabilityRequirement:
    return CapabilityRequirement(
        vendors=frozenset({"amd"}),
        min_arch_version=min(chips),
        max_arch_version=max(chips),
        required_features=frozenset({"lib:aiter", "lib:triton"} if with_triton else {"lib:aiter"}),
    )


# By default it ranks above the portable kernels and BLAS.
aiter_kernel = functools.partial(
    kernel, solution="aiter", on=requiring(BOTH), shown=WRAPPED, priority=Priority.PERFORMANT + 2, tags={"throughput"}
)


def _find(path: str) -> Any:
    module, _, name = f"aiter.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def call(path: str, variant: tuple[Hashable, ...], tensor: torch.Tensor, /, **keywords: Any) -> Any:
    """`aiter.<path>(**keywords)` on the tensor's device. `variant` holds whatever makes aiter build another module."""
    with calling("aiter", (path, *variant), tensor):
        return _find(path)(**keywords)


def constant(path: str, tensor: torch.Tensor, *attributes: str) -> Any:
    """`aiter.<path>`, or one of its attributes."""
    with calling("aiter", (path, *attributes), tensor):
        return functools.reduce(getattr, attributes, _find(path))
