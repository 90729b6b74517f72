"""References of the `quantize` family: the stored FP8 values of a dynamic quantizer, as float32."""

from collections.abc import Callable

import torch

from tokenspeed_kernel.numerics.reference.quantization import torch_quantize_fp8_with_scale
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import format_signatures

__all__ = ["torch_fp8_tensor", "torch_fp8_token", "torch_fp8_token_group_128"]

_Kernel = Callable[[torch.Tensor], torch.Tensor]


def _reference(mode: str) -> Callable[[_Kernel], _Kernel]:
    return register_kernel(
        "quantize",
        mode,
        name=f"torch_{mode}",
        solution="reference",
        signatures=format_signatures("x", "dense", {torch.bfloat16, torch.float16, torch.float32}),
        priority=Priority.REFERENCE,
        tags={"determinism", "portability"},
    )


def _stored(x: torch.Tensor, granularity: str, group_size: int | None = None) -> torch.Tensor:
    dtype = platform_for_device(x.device).fp8e4m3fn.dtype
    return torch_quantize_fp8_with_scale(x, granularity=granularity, group_size=group_size, dtype=dtype)[0].float()


@_reference("fp8_token_group_128")
def torch_fp8_token_group_128(x: torch.Tensor) -> torch.Tensor:
    return _stored(x, "token_group", 128)


@_reference("fp8_token")
def torch_fp8_token(x: torch.Tensor) -> torch.Tensor:
    return _stored(x, "token")


@_reference("fp8_tensor")
def torch_fp8_tensor(x: torch.Tensor) -> torch.Tensor:
    return _stored(x, "tensor")
