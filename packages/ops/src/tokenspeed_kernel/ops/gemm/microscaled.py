"""What is particular to a product in MXFP8, MXFP4 or NVFP4: its checks, and the layouts of its scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import torch

from tokenspeed_kernel.ops.quantization import microscaling
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, swizzled_shape, tiled_shape

if TYPE_CHECKING:
    from tokenspeed_kernel.ops.gemm.problem import Arguments

_PACKED = (torch.uint8, torch.float4_e2m1fn_x2)
_UE8M0 = (torch.uint8, torch.float8_e8m0fnu)
_ACTIVATIONS = (torch.bfloat16, torch.float16)
# The dtypes that each format's elements and scales may come in. FlashInfer returns NVFP4's scales as bytes.
_ACCEPTED = {
    "mxfp8": ((torch.float8_e4m3fn,), _UE8M0),
    "mxfp4": (_PACKED, _UE8M0),
    "nvfp4": (_PACKED, (torch.float8_e4m3fn, torch.uint8)),
}


@attrs.frozen
class Scales:
    """How the caller's scales for one operand are laid out."""

    layout: str  # "linear", "swizzled", or one of the tilings that `quantize_mxfp4` gives
    rows: int
    groups: int
    transposed: bool = False

    @property
    def swizzled(self) -> bool:
        return self.layout in ("swizzled", "128x4")

    def arrange(self, scales: torch.Tensor, dtype: torch.dtype, swizzled: bool) -> torch.Tensor:
        """The scales as a kernel takes them. Only a change of layout copies them."""
        scales = as_dtype(scales.mT if self.transposed else scales, dtype)
        if self.layout == "8x4":
            scales = microscaling.untile(scales, self.rows, self.groups)
        elif scales.ndim != 2:
            shape = (self.rows, self.groups)
            scales = scales.reshape(swizzled_shape(*shape) if self.swizzled else shape)
        if self.swizzled:
            return scales.contiguous() if swizzled else microscaling.unswizzle(scales, self.rows, self.groups)
        return microscaling.swizzle(scales) if swizzled else scales


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def format_of(args: Arguments) -> str | None:
    """The microscaled format that the caller names or that the dtypes imply, if any."""
    scales = None if args.B_scales is None else args.B_scales.dtype
    if args.quant in ("mxfp4", "nvfp4"):
        return args.quant
    if args.quant is None and args.B.dtype in _PACKED and scales is not None:
        return "nvfp4" if scales == torch.float8_e4m3fn else "mxfp4"
    return "mxfp8" if args.quant in (None, "mxfp8") and scales in _UE8M0 else None


def check(args: Arguments, name: str) -> None:
    """Check all but the shapes."""
    if args.op != "mm":
        raise ValueError(f"{args.op}: {name} with one-byte scales has no batched form; call mm for each matrix")
    elements, scales = _ACCEPTED[name]
    _check_dtype(name, "B", args.B, elements)
    _check_dtype(name, "A", args.A, (*elements, *_ACTIVATIONS))
    if args.B_scales is None:
        raise ValueError(f"mm: quant={name!r} requires B_scales")
    _check_dtype(name, "B_scales", args.B_scales, scales)
    if args.A.dtype in _ACTIVATIONS:
        if args.A_scales is not None:
            raise ValueError(f"mm: A is {args.A.dtype} but has A_scales; drop them, or pass A from quantize_{name}")
    elif args.A_scales is None:
        raise ValueError(f"mm: A is {args.A.dtype}, so A_scales is required")
    else:
        _check_dtype(name, "A_scales", args.A_scales, scales)
    size, block = args.block_size, [1, FORMATS[name].block]
    if size is not None and not (isinstance(size, Sequence) and list(size) == block):
        other = "; other blocks need float32 scales" if name == "mxfp8" else ""
        raise ValueError(f"mm: block_size must be {block} or None for {name} with one-byte scales, got {size!r}{other}")
    if args.scale_layout not in (None, "linear", "swizzled"):
        raise ValueError(f"mm: scale_layout must be 'linear' or 'swizzled', got {args.scale_layout!r}")


def _check_dtype(name: str, argument: str, tensor: torch.Tensor, accepted: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in accepted:
        raise ValueError(f"mm: for {name}, {argument} must be {' or '.join(map(str, accepted))}, got {tensor.dtype}")


def per_byte(name: str | None, operand: torch.Tensor) -> int:
    """How many elements along K each entry of an operand holds."""
    return 2 if name is not None and operand.dtype in _PACKED else 1


def describe_scales(args: Arguments, name: str, M: int, N: int, K: int, b_is_kn: bool) -> tuple[Scales | None, Scales]:
    block = FORMATS[name].block
    if K % block:
        raise ValueError(f"mm: {name} needs K to be a multiple of {block}, got K={K}; pad A and B with zeros")
    assert args.B_scales is not None
    stated, groups = args.scale_layout, K // block
    could_be_nvfp4 = args.quant is None and name == "mxfp4" and args.B_scales.dtype == torch.uint8
    hint = "; for NVFP4 scales as bytes pass quant='nvfp4'" if could_be_nvfp4 else ""
    b = _read("B_scales", args.B_scales, (N, groups), stated, b_is_kn, hint)
    if could_be_nvfp4 and b.layout == "swizzled" and 0 < K <= 64 and args.block_size is None:
        raise ValueError(f"mm: at K={K} swizzled uint8 scales fit both mxfp4 and nvfp4; pass quant")
    if args.A_scales is None:
        return None, b
    # Only linear scales keep A's leading axes. With more than two of those, they could have the shape of tiled ones.
    if stated != "swizzled" and args.A.ndim in (1, 3) and args.A_scales.shape == (*args.A.shape[:-1], groups):
        return Scales("linear", M, groups), b
    return _read("A_scales", args.A_scales, (M, groups), stated), b


def _read(
    argument: str,
    tensor: torch.Tensor,
    size: tuple[int, int],
    stated: str | None,
    transposed: bool = False,
    hint: str = "",
) -> Scales:
    """Scales name their layout by their shape, except for a matrix of whole tiles, which fits both."""
    shape = tuple(tensor.shape)
    tiling = {4: "8x4", 5: "128x4"}.get(tensor.ndim)
    if tiling is not None and shape == tiled_shape(*size, tiling):
        return Scales(tiling, *size)
    matrices = {"linear": size, "swizzled": swizzled_shape(*size)}
    if transposed:
        matrices = {layout: (groups, rows) for layout, (rows, groups) in matrices.items()}
    allowed = list(matrices) if stated is None else [stated]
    fitting = [layout for layout in allowed if shape == matrices[layout]]
    if len(fitting) > 1 and tensor.numel():
        raise ValueError(
            f"mm: {argument} of shape {list(shape)} could be linear or swizzled; pass scale_layout='linear' for "
            "row-major scales, as checkpoints store them, or scale_layout='swizzled' for those that quantize_nvfp4 "
            "gives by default. It applies to both A_scales and B_scales"
        )
    if fitting:
        return Scales(fitting[0], *size, transposed)
    if other := next((layout for layout in matrices if shape == matrices[layout]), None):
        hint = f"; for {other} scales pass scale_layout={other!r}"
    elif argument == "B_scales" and shape[::-1] in matrices.values():
        hint = "; they lie as B does, so pass B_scales.mT"
    wanted = " or ".join(f"{list(matrices[layout])} if {layout}" for layout in allowed)
    raise ValueError(f"mm: {argument} must have shape {wanted}, got {list(shape)}{hint}")
