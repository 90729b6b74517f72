"""What the references of the row-wise ops share. They work in fp32, or in float64 if that is their output's dtype."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.numerics.reference.quantization import to_fp8, torch_quantize_fp8_with_scale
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


def quantize_into(
    result: torch.Tensor,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if scales is None:
        assert scale is not None
        return out.copy_(to_fp8(result / scale, out.dtype)), None
    values, found = torch_quantize_fp8_with_scale(
        result,
        granularity="token" if group_size is None else "token_group",
        group_size=group_size,
        scale_encoding="ue8m0" if scales.dtype == torch.uint8 else "float32",
        dtype=out.dtype,
    )
    return out.copy_(values), scales.copy_(found)
