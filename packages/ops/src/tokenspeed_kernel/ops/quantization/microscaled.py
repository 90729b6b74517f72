"""`quantize_mxfp8`, `quantize_mxfp4` and `quantize_nvfp4`.

In all three, x is [..., K] with K a multiple of the block, and M is the product of its leading axes. Elements round to
nearest even. A block that holds inf or NaN gets the NaN scale and zero elements, since FP4 can express neither.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.mutation import without_grad
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.calling import as_rows, check_input, checked_scale, dispatcher, invoke
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS

Quantized = tuple[torch.Tensor, torch.Tensor]

_NVFP4_MAX = 6 * 448  # the largest element times the largest block scale
_LEAST_GLOBAL_SCALE = 2.0**-117  # times the least block scale, 2^-9, it is still a normal float32


def quantize_mxfp8(
    x: torch.Tensor, enable_pdl: bool = False, override: str | None = None, solution: str | None = None
) -> Quantized:
    """Return (float8_e4m3fn in x's shape, UE8M0 bytes [M, K / 32]).

    A block's scale is the least power of two with which nothing overflows.
    """
    if not are_plain(x):
        return call_plain(quantize_mxfp8, locals())
    return _quantize("mxfp8", x, None, 32, "linear", enable_pdl, override, solution)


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
    if not are_plain(x, scale):
        return call_plain(quantize_nvfp4, locals())
    if scale is None:
        raise TypeError(
            "quantize_nvfp4: without a global scale the block scales of small values underflow; "
            "pass scale=nvfp4_global_scale(x) or a calibrated one, and give it to mm in alpha"
        )
    return _quantize("nvfp4", x, scale, 16, scale_layout, enable_pdl, override, solution)


def nvfp4_global_scale(x: torch.Tensor) -> torch.Tensor:
    """The `scale` with which `quantize_nvfp4` uses its whole range: amax(x) / (6 * 448), as float32 [1].

    amax skips inf and NaN. The result is always positive, and is never read on the host.
    """
    if not are_plain(x):
        return call_plain(nvfp4_global_scale, locals())
    check_input("nvfp4_global_scale", x)
    amax = x.detach().abs().nan_to_num_(0.0, 0.0).amax() if x.numel() else x.new_zeros(())
    return (amax.float() / _NVFP4_MAX).clamp_min(_LEAST_GLOBAL_SCALE).reshape(1)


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
    if not are_plain(x, global_scale):
        return call_plain(quantize_mxfp4, locals())
    if not isinstance(scale_size, int) or scale_size not in formats.SCALE_SIZES:
        raise ValueError(f"quantize_mxfp4: scale_size must be one of {formats.SCALE_SIZES}, got {scale_size!r}")
    return _quantize("mxfp4", x, global_scale, scale_size, scale_layout, enable_pdl, override, solution)


def _quantize(
    name: str,
    x: torch.Tensor,
    scale: torch.Tensor | float | None,
    block: int,
    layout: str,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> Quantized:
    op = f"quantize_{name}"
    check_input(op, x)
    if x.shape[-1] % block:
        raise ValueError(f"{op}: x's last axis must be a multiple of {block}, got {x.shape[-1]}; pad it with zeros")
    if layout not in formats.SCALE_LAYOUTS[name]:
        raise ValueError(f"{op}: unknown scale_layout {layout!r}; use one of {formats.SCALE_LAYOUTS[name]}")
    factor = checked_scale(op, "global_scale" if name == "mxfp4" else "scale", scale, x)
    run = _traced if is_compiling() else _run
    return run(without_grad(x), factor, name, block, layout, enable_pdl, override, solution)


def _run(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    name: str,
    block: int,
    layout: str,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if x.numel() == 0:
        return _allocate(x, scale, name, block, layout)
    rows = as_rows(x)
    args = (rows,) if name == "mxfp8" else (rows, scale)
    options: dict[str, Any] = {} if name == "mxfp8" else {"scale_layout": layout}
    if name == "mxfp4":
        options["scale_size"] = block
    traits = formats.microscaled_traits(name, scale is not None, block, layout)
    values, scales = dispatcher(name, rows, traits, override, solution).run(invoke, (args, options, enable_pdl, False))
    return (values if x.ndim == 2 else values.reshape(*x.shape[:-1], -1)).contiguous(), scales.contiguous()


_traced = torch.library.custom_op("tskernel::quantize_microscaled", _run, mutates_args=())


def _allocate(x: torch.Tensor, _scale: object, name: str, block: int, layout: str, *_: object) -> Quantized:
    stored, (*leading, K) = FORMATS[name], x.shape
    shape = formats.block_scale_shape(math.prod(leading), K // block, layout)
    return x.new_empty((*leading, K // stored.per_byte), dtype=stored.dtype), x.new_empty(
        shape, dtype=stored.scale_dtype
    )


_traced.register_fake(_allocate)
