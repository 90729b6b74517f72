"""`quantize_mxfp8`, `quantize_mxfp4` and `quantize_nvfp4`.

In all three, x is [..., K] with K a multiple of the block, and M is the product of its leading axes. Elements round to
nearest even. A block that holds inf or NaN gets the NaN scale and zero elements, since FP4 can express neither.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.quantization import formats
from tokenspeed_kernel.ops.quantization.calling import as_rows, check_input, checked_scale, dispatcher, invoke
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS

Quantized = tuple[torch.Tensor, torch.Tensor]


def quantize_mxfp8(
    x: torch.Tensor, enable_pdl: bool = False, override: str | None = None, solution: str | None = None
) -> Quantized:
    """Return (float8_e4m3fn in x's shape, UE8M0 bytes [M, K / 32]).

    A block's scale is the least power of two with which nothing overflows.
    """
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

    `scale` is normally amax(x) / (6 * 448). FlashInfer takes its reciprocal. The block scales are [M, K / 16] if
    "linear". "swizzled" pads them with zeros to multiples of [128, 4], in the order that `mm` expects.
    """
    return _quantize("nvfp4", x, scale, 16, scale_layout, enable_pdl, override, solution)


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
    return run(x.detach(), factor, name, block, layout, enable_pdl, override, solution)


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
