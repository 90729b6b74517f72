"""Reference quantizers. Their results are defined to the bit, on every device.

Every divisor is a tensor on the operand's device: on a GPU, torch divides by a Python number by multiplying with its
reciprocal, which rounds differently.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, signature
from tokenspeed_kernel.ops.quantization.microscaling import pack_e2m1, swizzle, tile, ue8m0_to_float
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = [
    "torch_quantize_fp8",
    "torch_quantize_fp8_with_scale",
    "torch_quantize_mxfp4",
    "torch_quantize_mxfp8",
    "torch_quantize_nvfp4",
]

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_SIGNATURES = [signature(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
_MANTISSA_BITS = 23


def _reference(mode: str) -> Callable[[Kernel], Kernel]:
    return register_kernel(
        "quantization",
        mode,
        name=f"torch_quantize_{mode}",
        solution="reference",
        signatures=_SIGNATURES,
        priority=Priority.REFERENCE,
        tags={"determinism", "portability"},
    )


def to_fp8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype).contiguous()


@_reference("fp8")
def torch_quantize_fp8(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    return to_fp8(x.float() if scale is None else x.float() / scale, torch.float8_e4m3fn)


@_reference("fp8_with_scale")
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
    return to_fp8((grouped / scales.unsqueeze(-1)).flatten(1)[:, :width], dtype), encoded


def _blocks(x: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x as float32 [M, groups, size], each block's largest magnitude, and whether it is finite, or else zeroed."""
    blocks = x.float().unflatten(1, (-1, size))
    finite = blocks.isfinite().all(dim=-1)
    blocks = blocks.where(finite[..., None], 0)
    return blocks, blocks.abs().amax(dim=-1), finite


def _with_ue8m0(x: torch.Tensor, size: int, top: int, carry: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x over its scales, and their bytes. They put amax in the octave of 2^top, or below if `carry` carries."""
    blocks, amax, finite = _blocks(x, size)
    exponents = (((amax.view(torch.int32) + carry) >> _MANTISSA_BITS) - top).clamp_min(0).to(torch.uint8)
    return (blocks / ue8m0_to_float(exponents)[..., None]).flatten(1), exponents.where(finite, 255).contiguous()


@_reference("mxfp8")
def torch_quantize_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # A significand above 1.75 carries, since 448 is 1.75 * 2^8.
    elements, scales = _with_ue8m0(x, 32, top=8, carry=2 ** (_MANTISSA_BITS - 2) - 1)
    return to_fp8(elements, torch.float8_e4m3fn), scales


@_reference("mxfp4")
def torch_quantize_mxfp4(
    x: torch.Tensor, global_scale: torch.Tensor | None = None, *, scale_size: int = 32, scale_layout: str = "128x4"
) -> tuple[torch.Tensor, torch.Tensor]:
    x = x if global_scale is None else x.float() / global_scale
    # A significand of 1.75 or more carries.
    elements, scales = _with_ue8m0(x, scale_size, top=2, carry=2 ** (_MANTISSA_BITS - 2))
    return pack_e2m1(elements), scales if scale_layout == "linear" else tile(scales, scale_layout)


@_reference("nvfp4")
def torch_quantize_nvfp4(
    x: torch.Tensor, scale: torch.Tensor | None = None, *, scale_layout: str = "swizzled"
) -> tuple[torch.Tensor, torch.Tensor]:
    blocks, amax, finite = _blocks(x, 16)
    scale = amax.new_ones(1) if scale is None else scale
    wanted = (amax / (6 * scale.abs())).where(amax > 0, 0)
    scales = to_fp8(wanted.where(finite & (scale >= 0), torch.nan), torch.float8_e4m3fn)
    steps = (scales.float() * scale)[..., None]
    elements = (blocks / steps).where(steps > 0, 0).flatten(1)
    return pack_e2m1(elements), swizzle(scales) if scale_layout == "swizzled" else scales
