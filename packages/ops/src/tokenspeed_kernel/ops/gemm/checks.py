"""The argument checks of `mm` and `bmm`. An error names the argument at fault and what to pass instead.

They work out the sizes, and leave on the call `batch`, `b_is_kn`, `scaling`, the layouts of any one-byte scales, and
the `block_size` and `out_dtype` that kernels get.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenspeed_kernel.ops.core.arguments import Call, Sizes
from tokenspeed_kernel.ops.core.scalars import describe, float32
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.ops.gemm.scaled_formats import ACTIVATIONS
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, swizzled_shape, tiled_shape
from tokenspeed_kernel.ops.tensors import ceil_div, check_tensors

Shape = tuple[int, ...]

_QUANTS = ("none", "fp8", "int8", "mxfp8", "mxfp4", "nvfp4")
_PACKED = (torch.uint8, torch.float4_e2m1fn_x2)
_UE8M0 = (torch.uint8, torch.float8_e8m0fnu)
# The dtypes that each format's elements and scales may come in. FlashInfer returns NVFP4's scales as bytes.
_ACCEPTED = {
    "mxfp8": ((torch.float8_e4m3fn,), _UE8M0),
    "mxfp4": (_PACKED, _UE8M0),
    "nvfp4": (_PACKED, (torch.float8_e4m3fn, torch.uint8)),
}


class ScaleLayout(NamedTuple):
    """How the caller's one-byte scales for an operand lie."""

    name: str  # "linear", "swizzled", or one of the tilings that `quantize_mxfp4` gives
    rows: int
    groups: int
    transposed: bool = False

    @property
    def swizzled(self) -> bool:
        return self.name in ("swizzled", "128x4")


def alpha_number(op: str, name: str, value: object) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{op}: {name} must be a torch.Tensor or a number, not {type(value).__name__}")
    return float32(op, name, value)


def check_prepared(A: torch.Tensor, B: QuantizedWeight, A_scales: object, *own: object) -> None:
    """It runs on every call, before A is reordered or quantized. `own` are the arguments that B stands for."""
    for name, value in zip(("B_scales", "block_size", "quant", "b_layout", "scale_layout"), own, strict=True):
        if value is not None:
            raise ValueError(f"mm: B is a prepared weight, which has its own format and scales; drop {name}")
    if not isinstance(A, torch.Tensor) or A.device != B.values.device:
        check_tensors("mm", {"A": A, "B": B.values}, {})
    if A.ndim == 0 or A.shape[-1] != B.shape[1]:
        raise ValueError(f"mm: A must be [..., {B.shape[1]}] for a weight of {list(B.shape)}, got {list(A.shape)}")
    if A_scales is not None and not (B.quantizes_here and B.format in ("fp8", "int8")):
        raise ValueError(f"mm: this {B.format} weight takes A in bfloat16 or float16 here, without A_scales")
    if A_scales is None and A.dtype not in (formats.FLOAT_DTYPES if B.scales is None else ACTIVATIONS):
        raise ValueError(f"mm: A must be bfloat16 or float16 for a {B.format} weight, got {A.dtype}")


def both_biases(own: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    check_tensors("mm", {"B": own, "bias": given}, {})
    if given.shape != own.shape or given.dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"mm: bias must be a float tensor of shape {list(own.shape)}, got {describe(given)}")
    return own.float() + given


def check_mm(a: Call, size: Sizes) -> None:
    if a.A.ndim < 1 or a.B.ndim != 2:
        hint = "; use bmm for a batch of B" if a.B.ndim == 3 else ""
        raise ValueError(f"mm: A must be [..., K] and B a matrix, got {list(a.A.shape)} and {list(a.B.shape)}{hint}")
    a.batch = ()
    if a.weight_only is None:
        return _check("mm", a, size, _microscaled_format(a))
    size.M, size.N, size.K = math.prod(a.A.shape[:-1]), a.B.shape[0], a.A.shape[-1]  # `prepare_weight` has checked B.
    a.scaling, a.b_is_kn = "weight-only", False
    _check_epilogue("mm", a, size.N, "weight-only")


def check_bmm(a: Call, size: Sizes) -> None:
    A, B = a.A, a.B
    if A.ndim != 3 or B.ndim != 3 or A.shape[0] != B.shape[0]:
        raise ValueError(f"bmm: A must be [batch, M, K] and B [batch, N, K], got {list(A.shape)} and {list(B.shape)}")
    if micro := _microscaled_format(a):
        raise ValueError(f"bmm: {micro} with one-byte scales has no batched form; call mm for each matrix")
    if B.dtype == torch.int8:
        raise ValueError("bmm: int8 has no batched form; call mm for each matrix")
    a.b_layout = a.scale_layout = a.expected_kernel_name = a.B_zeros = None
    a.batch, size.B = (A.shape[0],), A.shape[0]
    _check("bmm", a, size, None)


def _check(op: str, a: Call, size: Sizes, micro: str | None) -> None:
    """`scaling` becomes None, "tensor", "channel", "block", or the microscaled format `micro`."""
    A, B, batch, quant = a.A, a.B, a.batch, micro or _quant(op, a)
    if micro:
        _check_microscaled(a, micro)
    else:
        _check_dtypes(op, a, quant)
        if a.scale_layout is not None:
            raise ValueError(f"{op}: scale_layout is for the one-byte scales of {formats.MICROSCALED}; drop it")

    K = A.shape[-1] * (2 if micro and A.dtype in _PACKED else 1)
    a.b_is_kn = _b_is_kn(op, a, quant, K, 2 if micro and B.dtype in _PACKED else 1)
    M, N = math.prod(A.shape[len(batch) : -1]), B.shape[-1 if a.b_is_kn else -2]
    size.M, size.N, size.K = M, N, K
    if micro:
        a.a_scale_layout, a.b_scale_layout = _scale_layouts(a, micro, M, N, K)
        a.scaling, a.block_size = micro, (1, FORMATS[micro].block)
    elif quant == "mxfp8":
        a.scaling, a.block_size = "block", _block(op, a)
        _check_block_scales(op, a, batch, (M, N, K), a.block_size)
    elif quant == "none":
        a.scaling = None
    else:
        a.scaling = "channel" if _has_channel_scales(op, a, batch, M, N) or quant == "int8" else "tensor"
    _check_epilogue(op, a, N, quant)


def _check_epilogue(op: str, a: Call, N: int, quant: str) -> None:
    if a.bias is not None:
        _check_shape(op, "bias", a.bias, [(N,), (*a.batch, N)])
        if a.bias.dtype not in formats.FLOAT_DTYPES:
            raise ValueError(f"{op}: bias must be bfloat16, float16 or float32, got {a.bias.dtype}")
    if isinstance(a.alpha, torch.Tensor):
        if a.alpha.numel() != 1:
            raise ValueError(f"{op}: alpha must be a number or have one element, got shape {list(a.alpha.shape)}")
        if a.alpha.is_complex():
            raise ValueError(f"{op}: alpha must be real, got {a.alpha.dtype}")
    if quant == "nvfp4" and a.alpha is None:
        raise ValueError(
            "mm: NVFP4 needs its global scales; pass alpha=a_scale * b_scale, or b_scale alone for a 16-bit A, "
            "or 1.0 to apply them yourself"
        )
    a.out_dtype = _out_dtype(op, a, quant)


def _quant(op: str, a: Call) -> str:
    """The caller's `quant`, or the one that the scales imply."""
    if a.quant is not None:
        if a.quant not in _QUANTS:
            raise ValueError(f"{op}: unknown quant {a.quant!r}; use one of {_QUANTS}, or None to infer it")
        if a.block_size is not None and a.quant != "mxfp8":
            raise ValueError(f"{op}: block_size needs quant='mxfp8', got quant={a.quant!r}")
        return str(a.quant)
    if a.block_size is not None:
        return "mxfp8"
    if a.B.dtype == torch.int8:
        return "int8"
    if a.B_scales is None:
        return "none" if a.A_scales is None else "fp8"
    # A row or column of scales goes with channels. A grid of them goes with blocks, whose size `_block` asks for.
    grid = a.B_scales.shape[-2:]
    is_grid = a.B_scales.ndim == a.B.ndim and math.prod(grid) not in (1, *a.B.shape[-2:])
    return "mxfp8" if is_grid else "fp8"


def _check_dtypes(op: str, a: Call, quant: str) -> None:
    A, B = a.A.dtype, a.B.dtype
    if quant == "none":
        if a.A_scales is not None or a.B_scales is not None:
            raise ValueError(f"{op}: quant='none' takes no scales; drop them, or drop quant to have it inferred")
        if A in formats.FP8_DTYPES or B in formats.FP8_DTYPES:
            raise ValueError(f"{op}: FP8 operands need their scales; pass B_scales, and A_scales if A is FP8")
        if A != B:
            raise ValueError(f"{op}: A is {A} but B is {B}; convert one of them")
        return
    narrow, name = ((torch.int8,), "int8") if quant == "int8" else (formats.FP8_DTYPES, "an e4m3 type")
    if B not in narrow:
        wanted = "int8" if quant == "int8" else "float8_e4m3fn or float8_e4m3fnuz"
        hint = "" if B.is_floating_point else "; pass a checkpoint's integer weights through prepare_weight"
        raise ValueError(f"{op}: a scaled GEMM needs B in {wanted}, got {B}{hint}")
    if a.B_scales is None:
        raise ValueError(f"{op}: B is {B}, so B_scales is required")
    if A in formats.FLOAT_DTYPES:
        if a.A_scales is not None:
            raise ValueError(f"{op}: A is {A} but has A_scales; drop them to have A quantized, or pass A in {name}")
    elif A not in narrow:
        raise ValueError(f"{op}: A is {A} but B is {B}; quantize A to {name}, or pass it unquantized")
    elif a.A_scales is None:
        raise ValueError(f"{op}: A is {A}, so A_scales is required")
    for name, scales in ("A_scales", a.A_scales), ("B_scales", a.B_scales):
        if scales is not None and scales.dtype not in (*formats.FLOAT_DTYPES, *(_UE8M0 if quant == "mxfp8" else ())):
            raise ValueError(f"{op}: {name} must be float32, bfloat16 or float16, got {scales.dtype}")


def _b_is_kn(op: str, a: Call, quant: str, K: int, per_byte: int) -> bool:
    """The stated orientation, or the format's. B's shape confirms it, unless that is left to `check_squares`."""
    layout: str | None = a.b_layout
    if layout is None:
        layout = "KN" if op == "mm" and quant in ("fp8", "nvfp4") else "NK"
    if layout not in ("NK", "KN"):
        raise ValueError(f"{op}: b_layout must be 'NK' or 'KN', got {layout!r}")
    b_k, b_n = (size * per_byte for size in (a.B.shape[-2:] if layout == "KN" else a.B.shape[:-3:-1]))
    if b_k != K:
        fix = f"; pass B.mT{f' or b_layout={layout[::-1]!r}' if op == 'mm' else ''}" if b_n == K else ""
        raise ValueError(
            f"{op}: A {list(a.A.shape)} has K={K}, but B {list(a.B.shape)}, read as "
            f"[{', '.join(layout)}] for quant={quant!r}, has K={b_k}{fix}"
        )
    return layout == "KN"


def check_squares(a: Call) -> None:
    """Without `b_layout`, a square shows its orientation by its strides: weights have K as the inner axis."""
    B, B_scales, b_is_kn = a.B, a.B_scales, a.b_is_kn
    if _is_square_across_k(B, b_is_kn):
        usual, form = ("weight.T", "[K, N]") if b_is_kn else ("the weight itself, not weight.T", "[N, K]")
        raise ValueError(
            f"mm: B {list(B.shape)} is square, and its strides {B.stride()} do not show the {form} that this format "
            f"takes; pass b_layout='NK' if its rows are the outputs or b_layout='KN' if its columns are, "
            f"or for a weight stored as [N, K] pass {usual}"
        )
    if a.scaling in FORMATS and a.b_scale_layout.transposed and _is_square_across_k(B_scales, b_is_kn):
        raise ValueError(
            f"mm: B_scales {list(B_scales.shape)} is square and must lie as B does, but is no transposed view; "
            "pass B_scales.T, or b_layout='KN' if it was transposed and then copied"
        )


def _is_square_across_k(matrix: torch.Tensor, is_kn: bool) -> bool:
    rows, columns = matrix.shape
    k_stride, n_stride = matrix.stride() if is_kn else matrix.stride()[::-1]
    return rows == columns > 1 and not (k_stride == 1 or 0 < k_stride <= n_stride)


def _block(op: str, a: Call) -> tuple[int, int]:
    size = a.block_size
    if size is None:
        cause = "quant='mxfp8'" if a.quant else "B_scales has neither one element nor one per channel; block FP8"
        raise ValueError(f"{op}: {cause} requires block_size, normally [128, 128]")
    if not isinstance(size, Sequence) or len(size) != 2 or not all(isinstance(n, int) and n > 0 for n in size):
        raise ValueError(f"{op}: block_size must be two positive integers [block_n, block_k], got {size!r}")
    return size[0], size[1]


def _check_block_scales(op: str, a: Call, batch: Shape, sizes: Shape, block: tuple[int, int]) -> None:
    M, N, K = sizes
    blocks = ceil_div(N, block[0]), ceil_div(K, block[1])
    if a.A_scales is not None:
        _check_shape(op, "A_scales", a.A_scales, _row_shapes(a.A, batch, M, blocks[1]))
    if a.B_scales is not None:  # they lie as B does
        _check_shape(op, "B_scales", a.B_scales, [(*batch, *(blocks[::-1] if a.b_layout == "KN" else blocks))])


def _has_channel_scales(op: str, a: Call, batch: Shape, M: int, N: int) -> bool:
    """Check scales per tensor or channel. An A that the op quantizes gets a scale per token."""
    per_batch = [(*batch, 1, 1)] if batch else []
    a_shapes = [*_row_shapes(a.A, batch, M, 1), (*batch, M), tuple(a.A.shape[:-1]), *per_batch]
    b_shapes = [(*batch, N), (*batch, 1, N), (*batch, N, 1), *per_batch]
    per_channel = a.A_scales is None
    for name, scales, shapes in ("A_scales", a.A_scales, a_shapes), ("B_scales", a.B_scales, b_shapes):
        if scales is not None and scales.numel() != 1:
            _check_shape(op, name, scales, shapes, ", or one element (block scales need block_size)")
            per_channel = True
    return per_channel


def _row_shapes(A: torch.Tensor, batch: Shape, M: int, groups: int) -> list[Shape]:
    """Scales follow A's leading axes, or are flat as `quantize_fp8_with_scale` returns them."""
    return [(*A.shape[:-1], groups), (math.prod(batch) * M, groups)]


def _check_shape(op: str, name: str, tensor: torch.Tensor, shapes: list[Shape], note: str = "") -> None:
    if tuple(tensor.shape) not in shapes:
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{op}: {name} must have shape {wanted}{note}, got {list(tensor.shape)}")


def _out_dtype(op: str, a: Call, quant: str) -> torch.dtype:
    dtype: torch.dtype | None = a.out_dtype
    if a.out is not None:
        if dtype not in (None, a.out.dtype):
            raise ValueError(f"{op}: out is {a.out.dtype} but out_dtype is {dtype}; drop out_dtype")
        dtype = a.out.dtype
    if dtype is None:
        dtype = a.A.dtype if quant == "none" or a.A_scales is None else torch.bfloat16
    if dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{op}: the result must be bfloat16, float16 or float32, not {dtype}; convert A and B or out")
    return dtype


def _microscaled_format(a: Call) -> str | None:
    """The microscaled format that the caller names or that the dtypes imply, if any."""
    scales = None if a.B_scales is None else a.B_scales.dtype
    if a.quant in ("mxfp4", "nvfp4"):
        return str(a.quant)
    if a.quant is None and a.B.dtype in _PACKED and scales is not None:
        return "nvfp4" if scales == torch.float8_e4m3fn else "mxfp4"
    # DeepSeek stores the scales of its square blocks as UE8M0 too.
    is_tall = isinstance(a.block_size, Sequence) and len(a.block_size) == 2 and a.block_size[0] != 1
    return "mxfp8" if a.quant in (None, "mxfp8") and scales in _UE8M0 and not is_tall else None


def _check_microscaled(a: Call, name: str) -> None:
    """Check all but the shapes."""
    elements, scales = _ACCEPTED[name]
    _check_dtype(name, "B", a.B, elements)
    _check_dtype(name, "A", a.A, (*elements, *ACTIVATIONS))
    if a.B_scales is None:
        raise ValueError(f"mm: quant={name!r} requires B_scales")
    _check_dtype(name, "B_scales", a.B_scales, scales)
    if a.A.dtype in ACTIVATIONS:
        if a.A_scales is not None:
            raise ValueError(f"mm: A is {a.A.dtype} but has A_scales; drop them, or pass A from quantize_{name}")
    elif a.A_scales is None:
        raise ValueError(f"mm: A is {a.A.dtype}, so A_scales is required")
    else:
        _check_dtype(name, "A_scales", a.A_scales, scales)
    size, block = a.block_size, [1, FORMATS[name].block]
    if size is not None and not (isinstance(size, Sequence) and list(size) == block):
        other = "; other blocks of one row need float32 scales" if name == "mxfp8" else ""
        raise ValueError(f"mm: block_size must be {block} or None for {name} with one-byte scales, got {size!r}{other}")
    if a.scale_layout not in (None, "linear", "swizzled"):
        raise ValueError(f"mm: scale_layout must be 'linear' or 'swizzled', got {a.scale_layout!r}")


def _check_dtype(name: str, argument: str, tensor: torch.Tensor, accepted: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in accepted:
        raise ValueError(f"mm: for {name}, {argument} must be {' or '.join(map(str, accepted))}, got {tensor.dtype}")


def _scale_layouts(a: Call, name: str, M: int, N: int, K: int) -> tuple[ScaleLayout | None, ScaleLayout]:
    block = FORMATS[name].block
    if K % block:
        raise ValueError(f"mm: {name} needs K to be a multiple of {block}, got K={K}; pad A and B with zeros")
    stated, groups = a.scale_layout, K // block
    could_be_nvfp4 = a.quant is None and name == "mxfp4" and a.B_scales.dtype == torch.uint8
    hint = "; for NVFP4 scales as bytes pass quant='nvfp4'" if could_be_nvfp4 else ""
    b = _scale_layout("B_scales", a.B_scales, (N, groups), stated, a.b_is_kn, hint)
    if could_be_nvfp4 and b.name == "swizzled" and 0 < K <= 64 and a.block_size is None:
        raise ValueError(f"mm: at K={K} swizzled uint8 scales fit both mxfp4 and nvfp4; pass quant")
    if a.A_scales is None:
        return None, b
    # Only linear scales keep A's leading axes. With more than two of those, they could have the shape of tiled ones.
    if stated != "swizzled" and a.A.ndim in (1, 3) and a.A_scales.shape == (*a.A.shape[:-1], groups):
        return ScaleLayout("linear", M, groups), b
    return _scale_layout("A_scales", a.A_scales, (M, groups), stated), b


def _scale_layout(
    argument: str,
    tensor: torch.Tensor,
    size: tuple[int, int],
    stated: str | None,
    transposed: bool = False,
    hint: str = "",
) -> ScaleLayout:
    """Scales name their layout by their shape, except for a matrix of whole tiles, which fits both."""
    shape = tuple(tensor.shape)
    tiling = {4: "8x4", 5: "128x4"}.get(tensor.ndim)
    if tiling is not None and shape == tiled_shape(*size, tiling):
        return ScaleLayout(tiling, *size)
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
        return ScaleLayout(fitting[0], *size, transposed)
    if other := next((layout for layout in matrices if shape == matrices[layout]), None):
        hint = f"; for {other} scales pass scale_layout={other!r}"
    elif argument == "B_scales" and shape[::-1] in matrices.values():
        hint = "; they lie as B does, so pass B_scales.mT"
    wanted = " or ".join(f"{list(matrices[layout])} if {layout}" for layout in allowed)
    raise ValueError(f"mm: {argument} must have shape {wanted}, got {list(shape)}{hint}")
