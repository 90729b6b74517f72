"""What the references of the row-wise ops share. They work in fp32, or in float64 if that is their output's dtype."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def reference(
    family: str, mode: str, signature: Callable[[torch.dtype], FormatSignature] = formats.signature
) -> Callable[[Kernel], Kernel]:
    """None is tagged determinism: torch's sums and vectorised functions round by the shape of the whole tensor."""
    return register_kernel(
        family,
        mode,
        name=f"torch_{mode}",
        solution="reference",
        signatures=[signature(dtype) for dtype in formats.FLOAT_DTYPES],
        priority=Priority.REFERENCE,
        tags={"portability"},
    )


def widened(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return x.detach().to(torch.float64 if out.dtype == torch.float64 else torch.float32)
