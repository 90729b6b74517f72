"""What the wrappers of FlashInfer's norms, activations and rotary embeddings share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.core.vendor import ON_REQUEST
from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel, requiring
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

SINCE_AMPERE = requiring((8, 0), (12, 1), "flashinfer")
WITH_FP8 = requiring((8, 9), (12, 1), "flashinfer")
HALF_DTYPES = (torch.bfloat16, torch.float16)

pointwise_kernel = partial(
    flashinfer_kernel,
    on=SINCE_AMPERE,
    formats=tuple(map(signature, HALF_DTYPES)),
    priority=ON_REQUEST,
    features={"pdl"},
)


def register(
    op: str, name: str, signature: Callable[[torch.dtype], Any], traits: Mapping[str, Set[Any]], **spec: Any
) -> Callable[[Kernel], Kernel]:
    """A kernel of `op` ("family.mode") in bf16 and fp16. It takes `enable_pdl` unless `spec` has other features."""
    family, mode = op.split(".")
    capability = spec.pop("capability", SINCE_AMPERE)
    return register_kernel(
        family,
        mode,
        name=f"flashinfer_{name}",
        solution="flashinfer",
        signatures=[signature(torch.bfloat16), signature(torch.float16)],
        traits=traits,
        priority=ON_REQUEST,
        capability=capability,
        evidence=wrapper_evidence(capability),
        **{"features": {"pdl"}, **spec},
    )


def pdl(enable_pdl: bool, tensor: torch.Tensor) -> bool:
    """FlashInfer's `enable_pdl`. Left out, it is on for Hopper. Given, it is not always checked against the chip."""
    return enable_pdl and platform_for_device(tensor.device).is_hopper_plus


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For an output and an input, which the ops hand over either identical or apart."""
    return a.data_ptr() == b.data_ptr()


@contextmanager
def writing(out: torch.Tensor, directly: bool, start: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
    """Where FlashInfer writes: `out` itself, or a contiguous tensor that is copied there afterwards.

    For a kernel that works in place, it holds the values of `start`.
    """
    out = out.detach()
    target = out if directly else out.new_empty(out.shape)
    if start is not None and not is_same(target, start):
        target.copy_(start.detach())
    yield target
    if not directly:
        out.copy_(target)
