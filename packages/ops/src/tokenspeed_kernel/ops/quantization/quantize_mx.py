"""`quantize_mxfp8`, `quantize_mxfp4` and `quantize_nvfp4`.

In all three, x is [..., K] with K a multiple of the block, and M is the product of its leading axes. Elements round to
nearest even. A block that holds inf or NaN gets the NaN scale and zero elements, since FP4 can express neither.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import (
    FLOATS,
    PDL,
    Call,
    Input,
    Layout,
    Problem,
    Result,
    Scalar,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.mutation import without_grad
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.shapes import check_dtype
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.fp8 import Quantized, as_scale, check_tensor_scale, one_of, positive_scale
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import check_tensors
from tokenspeed_kernel.selection import SelectedKernel

_NVFP4_MAX = 6 * 448  # the largest element times the largest block scale
_LEAST_GLOBAL_SCALE = 2.0**-117  # times the least block scale, 2^-9, it is still a normal float32


def _scale_size(op: str, name: str, size: Any) -> int:
    if not isinstance(size, int) or size not in formats.SCALE_SIZES:
        raise ValueError(f"{op}: {name} must be one of {formats.SCALE_SIZES}, got {size!r}")
    return size


def _declare(mode: str, scale: str | None = None, **options: Static) -> Op[Quantized]:
    """`scale` is the name of the format's global scale, if it has one."""
    stored = FORMATS[mode]
    arguments: dict[str, Any] = {scale: Scalar(float, positive_scale), **options} if scale else {}

    def scales_layout(a: Call, size: Sizes) -> Layout:
        shape = formats.block_scale_shape(size.M, size.groups, getattr(a, "scale_layout", "linear"))
        return Layout(shape, stored.scale_dtype)

    op: Op[Quantized] = Op(
        f"quantization.{mode}",
        name=f"quantize_{mode}",
        x=Input("*M K", FLOATS),
        **arguments,
        enable_pdl=PDL,
        values=Result("*M bytes", stored.dtype),
        scales=Result(layout=scales_layout),
        positional=("x", scale) if scale else ("x",),
        kernel_allocates=True,
    )

    @op.check
    def _(a: Call, size: Sizes) -> None:
        block = getattr(a, "scale_size", stored.block)
        if size.K % block:
            raise ValueError(f"{op.name}: x's last axis must be a multiple of {block}, got {size.K}; pad it with zeros")
        if scale:
            check_tensor_scale(op.name, scale, getattr(a, scale))
        size.bytes, size.groups = size.K // stored.per_byte, size.K // block

    @op.describe
    def _(a: Call, size: Sizes) -> Problem:
        traits = {name: getattr(a, name) for name in options}
        if scale:
            traits[f"has_{scale}"] = getattr(a, scale) is not None
        if mode == "mxfp4":
            traits["scale_encoding"] = "ue8m0"
        return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, traits)

    @op.adapt
    def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., Any]:
        def launch(x: torch.Tensor, factor: torch.Tensor | float | None = None) -> Quantized:
            operands = (without_grad(x), as_scale(factor, x)) if scale else (without_grad(x),)
            values, scales = kernel.impl(*operands, **constants)
            return values.contiguous(), scales.contiguous()

        return launch

    return op


QUANTIZE_MXFP8 = _declare("mxfp8")
QUANTIZE_MXFP4 = _declare(
    "mxfp4",
    "global_scale",
    scale_size=Static(int, _scale_size),
    scale_layout=Static(str, one_of(*formats.SCALE_LAYOUTS["mxfp4"])),
)
QUANTIZE_NVFP4 = _declare("nvfp4", "scale", scale_layout=Static(str, one_of(*formats.SCALE_LAYOUTS["nvfp4"])))


def quantize_mxfp8(
    x: torch.Tensor, enable_pdl: bool = False, override: str | None = None, solution: str | None = None
) -> Quantized:
    """Return (float8_e4m3fn in x's shape, UE8M0 bytes [M, K / 32]).

    A block's scale is the least power of two with which nothing overflows.
    """
    return QUANTIZE_MXFP8.call(x, enable_pdl, override, solution)


def quantize_mxfp4(
    x: torch.Tensor,
    global_scale: torch.Tensor | float | None = None,
    scale_size: int = 32,
    scale_layout: str = "128x4",
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> Quantized:
    """Return (packed uint8 [..., K / 2], UE8M0 bytes), such that x is about element * block scale * `global_scale`.

    With G = K / `scale_size`, the block scales are [M, G] if "linear", [M / 128, G / 4, 32, 4, 4] if "128x4" and
    [M / 8, G / 4, 8, 4] if "8x4", rounded up and padded with zeros. `mm` takes all three, for a `scale_size` of 32.
    """
    return QUANTIZE_MXFP4.call(x, global_scale, scale_size, scale_layout, enable_pdl, override, solution)


def quantize_nvfp4(
    x: torch.Tensor,
    scale: torch.Tensor | float | None = None,
    scale_layout: str = "swizzled",
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> Quantized:
    """Return (packed uint8 [..., K / 2], float8_e4m3fn scales), such that x is about element * block scale * `scale`.

    `scale` must be given: `nvfp4_global_scale(x)`, or a calibrated one. FlashInfer takes its reciprocal. The block
    scales are [M, K / 16] if "linear". "swizzled" pads them with zeros to multiples of [128, 4], and reorders them.
    """
    if scale is None:
        raise TypeError(
            "quantize_nvfp4: without a global scale the block scales of small values underflow; "
            "pass scale=nvfp4_global_scale(x) or a calibrated one, and give it to mm in alpha"
        )
    return QUANTIZE_NVFP4.call(x, scale, scale_layout, enable_pdl, override, solution)


def nvfp4_global_scale(x: torch.Tensor) -> torch.Tensor:
    """The `scale` with which `quantize_nvfp4` uses its whole range: amax(x) / (6 * 448), as float32 [1].

    amax skips inf and NaN. The result is always positive, and is never read on the host.
    """
    if not are_plain(x):
        return call_plain(nvfp4_global_scale, locals())
    op = "nvfp4_global_scale"
    check_tensors(op, {"x": x}, {})
    check_dtype(op, "x", x, FLOATS, {})
    if x.ndim == 0:
        raise ValueError(f"{op}: x must have at least one axis; use x.reshape(1)")
    amax = x.detach().abs().nan_to_num_(0.0, 0.0).amax() if x.numel() else x.new_zeros(())
    return (amax.float() / _NVFP4_MAX).clamp_min(_LEAST_GLOBAL_SCALE).reshape(1)
