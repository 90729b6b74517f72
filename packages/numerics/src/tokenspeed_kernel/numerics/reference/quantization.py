"""Reference FP8 quantizers. Their results are defined to the bit, on every device.

Every divisor is a tensor on the operand's device: on a GPU, torch divides by a Python number by multiplying with its
reciprocal, which rounds differently.
"""

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, signature
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = ["torch_quantize_fp8", "torch_quantize_fp8_with_scale"]

_SIGNATURES = [signature(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
_MANTISSA_BITS = 23


def _store(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype).contiguous()


@register_kernel(
    "quantization",
    "fp8",
    name="torch_quantize_fp8",
    solution="reference",
    signatures=_SIGNATURES,
    priority=Priority.REFERENCE,
    tags={"determinism", "portability"},
)
def torch_quantize_fp8(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    return _store(x.float() if scale is None else x.float() / scale, torch.float8_e4m3fn)


@register_kernel(
    "quantization",
    "fp8_with_scale",
    name="torch_quantize_fp8_with_scale",
    solution="reference",
    signatures=_SIGNATURES,
    priority=Priority.REFERENCE,
    tags={"determinism", "portability"},
)
def torch_quantize_fp8_with_scale(
    x: torch.Tensor,
    *,
    granularity: str = "tensor",
    group_size: int | None = None,
    scale_encoding: str = "float32",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = x.shape
    group = min(group_size, width) if granularity == "token_group" and group_size else width
    grouped = torch.nn.functional.pad(x.float(), (0, -width % group)).reshape(rows, -1, group)
    amax = grouped.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).abs().amax(dim=-1)
    if granularity == "tensor":
        amax = amax.amax().reshape(1)
    scales = encoded = (amax.clamp_min(1e-10) / amax.new_full((1,), FP8_MAX[dtype])).contiguous()
    if scale_encoding == "ue8m0":
        # Any mantissa bit carries into the exponent, which rounds up to a power of two.
        exponents = (scales.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
        scales, encoded = (exponents << _MANTISSA_BITS).view(torch.float32), exponents.to(torch.uint8)
    return _store((grouped / scales.unsqueeze(-1)).flatten(1)[:, :width], dtype), encoded
