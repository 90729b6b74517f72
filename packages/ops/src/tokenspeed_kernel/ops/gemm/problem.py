"""Argument checks for `mm` and `bmm`: from what the caller passed to the problem that it describes.

No tensor's contents are read, so this also runs on the fake tensors of `torch.compile`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.ops.gemm import formats, microscaled
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, check_tensors
from tokenspeed_kernel.signature import FormatSignature

Shape = tuple[int, ...]

_QUANTS = ("none", "fp8", "mxfp8", "mxfp4", "nvfp4")


class Arguments(NamedTuple):
    """The arguments of one call that determine its result."""

    op: str  # "mm" or "bmm"
    A: torch.Tensor
    B: torch.Tensor
    A_scales: torch.Tensor | None
    B_scales: torch.Tensor | None
    bias: torch.Tensor | None
    out: torch.Tensor | None
    out_dtype: torch.dtype | None
    alpha: torch.Tensor | float | None
    block_size: Sequence[int] | None
    quant: str | None
    b_layout: str | None
    scale_layout: str | None


@attrs.frozen
class Problem:
    batch: Shape  # () for mm, (batch,) for bmm
    M: int  # for mm, the product of A's leading axes
    N: int
    K: int
    b_is_kn: bool
    scaling: str | None  # None, "tensor", "channel", "block", or the name of a microscaled format
    block: tuple[int, int] | None
    signature: FormatSignature
    out_shape: Shape
    out_dtype: torch.dtype
    microscales: tuple[microscaled.Scales | None, microscaled.Scales] | None


def describe(args: Arguments) -> Problem:
    """Check the arguments. An error names the one at fault and how to mend it."""
    op, A, B = args.op, args.A, args.B
    optional: dict[str, object] = {name: getattr(args, name) for name in ("A_scales", "B_scales", "bias", "out")}
    if isinstance(args.alpha, int | float):
        float32(op, "alpha", args.alpha)
    else:
        optional["alpha"] = args.alpha
    check_tensors(op, {"A": A, "B": B}, optional)
    batch = _batch(op, A, B)
    micro = microscaled.format_of(args)
    quant = micro or _quant(op, args)
    if micro:
        microscaled.check(args, micro)
    else:
        _check_dtypes(op, args, quant)
        if args.scale_layout is not None:
            raise ValueError(f"{op}: scale_layout is for the one-byte scales of {formats.MICROSCALED}; drop it")

    K = A.shape[-1] * microscaled.per_byte(micro, A)
    b_is_kn = _b_is_kn(op, args, quant, K, microscaled.per_byte(micro, B))
    M, N = math.prod(A.shape[len(batch) : -1]), B.shape[-1 if b_is_kn else -2]
    block = microscales = None
    a_dtype = B.dtype if args.A_scales is None else A.dtype
    if micro:
        block, microscales = (1, FORMATS[micro].block), microscaled.describe_scales(args, micro, M, N, K, b_is_kn)
        scaling, signature = micro, formats.microscaled(micro, A.dtype if args.A_scales is None else None)
    elif quant == "mxfp8":
        block = _block(op, args)
        _check_block_scales(op, args, batch, (M, N, K), block)
        scaling, signature = "block", formats.per_block(B.dtype, block, a_dtype=a_dtype)
    elif quant == "none":
        scaling, signature = None, formats.dense(B.dtype)
    elif _has_channel_scales(op, args, batch, M, N):
        scaling, signature = "channel", formats.per_channel(B.dtype, a_dtype=a_dtype)
    else:
        scaling, signature = "tensor", formats.per_tensor(B.dtype, a_dtype=a_dtype)

    if args.bias is not None:
        _check_shape(op, "bias", args.bias, [(N,), (*batch, N)])
        if args.bias.dtype not in formats.FLOAT_DTYPES:
            raise ValueError(f"{op}: bias must be bfloat16, float16 or float32, got {args.bias.dtype}")
    if isinstance(args.alpha, torch.Tensor) and args.alpha.numel() != 1:
        raise ValueError(f"{op}: alpha must be a number or have one element, got shape {list(args.alpha.shape)}")
    if micro == "nvfp4" and args.alpha is None:
        raise ValueError(
            "mm: NVFP4 needs its global scales; pass alpha=a_scale * b_scale, or b_scale alone for a 16-bit A, "
            "or 1.0 to apply them yourself"
        )
    out_shape = (*A.shape[:-1], N)
    if args.out is not None:
        _check_shape(op, "out", args.out, [out_shape])
    return Problem(
        batch, M, N, K, b_is_kn, scaling, block, signature, out_shape, _out_dtype(op, args, quant), microscales
    )


def _batch(op: str, A: torch.Tensor, B: torch.Tensor) -> Shape:
    if op == "mm":
        if A.ndim < 1 or B.ndim != 2:
            hint = "; use bmm for a batch of B" if B.ndim == 3 else ""
            raise ValueError(f"mm: A must be [..., K] and B a matrix, got {list(A.shape)} and {list(B.shape)}{hint}")
        return ()
    if A.ndim != 3 or B.ndim != 3 or A.shape[0] != B.shape[0]:
        raise ValueError(f"bmm: A must be [batch, M, K] and B [batch, N, K], got {list(A.shape)} and {list(B.shape)}")
    return (A.shape[0],)


def _quant(op: str, args: Arguments) -> str:
    """The caller's `quant`, or the one that the scales imply."""
    if args.quant is not None:
        if args.quant not in _QUANTS:
            raise ValueError(f"{op}: unknown quant {args.quant!r}; use one of {_QUANTS}, or None to infer it")
        if args.block_size is not None and args.quant != "mxfp8":
            raise ValueError(f"{op}: block_size needs quant='mxfp8', got quant={args.quant!r}")
        return args.quant
    if args.block_size is not None:
        return "mxfp8"
    if args.B_scales is None:
        return "none" if args.A_scales is None else "fp8"
    # A row or column of scales goes with channels. A grid of them goes with blocks, whose size `_block` asks for.
    grid = args.B_scales.shape[-2:]
    is_grid = args.B_scales.ndim == args.B.ndim and math.prod(grid) not in (1, *args.B.shape[-2:])
    return "mxfp8" if is_grid else "fp8"


def _check_dtypes(op: str, args: Arguments, quant: str) -> None:
    a, b = args.A.dtype, args.B.dtype
    if quant == "none":
        if args.A_scales is not None or args.B_scales is not None:
            raise ValueError(f"{op}: quant='none' takes no scales; drop them, or drop quant to have it inferred")
        if a in formats.FP8_DTYPES or b in formats.FP8_DTYPES:
            raise ValueError(f"{op}: FP8 operands need their scales; pass B_scales, and A_scales if A is FP8")
        if a != b:
            raise ValueError(f"{op}: A is {a} but B is {b}; convert one of them")
        return
    if b not in formats.FP8_DTYPES:
        raise ValueError(f"{op}: a scaled product needs B in float8_e4m3fn or float8_e4m3fnuz, got {b}")
    if args.B_scales is None:
        raise ValueError(f"{op}: B is {b}, so B_scales is required")
    if a in formats.FLOAT_DTYPES:
        if args.A_scales is not None:
            raise ValueError(f"{op}: A is {a} but has A_scales; drop them to have A quantized, or pass A in FP8")
    elif a not in formats.FP8_DTYPES:
        raise ValueError(f"{op}: A is {a} but B is {b}; quantize A to an e4m3 type, or pass it unquantized")
    elif args.A_scales is None:
        raise ValueError(f"{op}: A is {a}, so A_scales is required")
    for name, scales in ("A_scales", args.A_scales), ("B_scales", args.B_scales):
        if scales is not None and scales.dtype != torch.float32:
            raise ValueError(f"{op}: {name} must be float32, got {scales.dtype}; convert it once with .float()")


def _b_is_kn(op: str, args: Arguments, quant: str, K: int, per_byte: int) -> bool:
    """The stated orientation, or the format's. B's shape confirms it, unless that is left to `check_squares`."""
    layout = args.b_layout
    if layout is None:
        layout = "KN" if op == "mm" and quant in ("fp8", "nvfp4") else "NK"
    if layout not in ("NK", "KN"):
        raise ValueError(f"{op}: b_layout must be 'NK' or 'KN', got {layout!r}")
    b_k, b_n = (size * per_byte for size in (args.B.shape[-2:] if layout == "KN" else args.B.shape[:-3:-1]))
    if b_k != K:
        fix = f"; pass B.mT{f' or b_layout={layout[::-1]!r}' if op == 'mm' else ''}" if b_n == K else ""
        raise ValueError(
            f"{op}: A {list(args.A.shape)} has K={K}, but B {list(args.B.shape)}, read as "
            f"[{', '.join(layout)}] for quant={quant!r}, has K={b_k}{fix}"
        )
    return layout == "KN"


def squares(args: Arguments, problem: Problem) -> tuple[str, ...]:
    """Those of B and its scales whose orientation is not stated, and whose shape would also fit the other one."""
    if args.op != "mm" or args.b_layout is not None:
        return ()
    has_transposed_scales = problem.microscales is not None and problem.microscales[1].transposed
    shapes = {name: getattr(args, name).shape for name in (("B", "B_scales") if has_transposed_scales else ("B",))}
    return tuple(name for name, (rows, columns) in shapes.items() if rows == columns > 1)


def check_squares(B: torch.Tensor, B_scales: torch.Tensor, which: tuple[str, ...], b_is_kn: bool) -> None:
    """A square shows its orientation by its strides: weights are stored with K as the inner axis."""
    if "B" in which and not _k_is_inner(B, b_is_kn):
        usual, form = ("weight.T", "[K, N]") if b_is_kn else ("the weight itself, not weight.T", "[N, K]")
        raise ValueError(
            f"mm: B {list(B.shape)} is square, and its strides {B.stride()} do not show the {form} that this format "
            f"takes; pass b_layout='NK' if its rows are the outputs or b_layout='KN' if its columns are, "
            f"or for a weight stored as [N, K] pass {usual}"
        )
    if "B_scales" in which and not _k_is_inner(B_scales, b_is_kn):
        raise ValueError(
            f"mm: B_scales {list(B_scales.shape)} is square and must lie as B does, but is no transposed view; "
            "pass B_scales.T, or b_layout='KN' if it was transposed and then copied"
        )


def _k_is_inner(matrix: torch.Tensor, is_kn: bool) -> bool:
    k_stride, n_stride = matrix.stride() if is_kn else matrix.stride()[::-1]
    return k_stride == 1 or 0 < k_stride <= n_stride


def _block(op: str, args: Arguments) -> tuple[int, int]:
    size = args.block_size
    if size is None:
        cause = "quant='mxfp8'" if args.quant else "B_scales has neither one element nor one per channel; block FP8"
        raise ValueError(f"{op}: {cause} requires block_size, normally [128, 128]")
    if not isinstance(size, Sequence) or len(size) != 2 or not all(isinstance(n, int) and n > 0 for n in size):
        raise ValueError(f"{op}: block_size must be two positive integers [block_n, block_k], got {size!r}")
    return size[0], size[1]


def _check_block_scales(op: str, args: Arguments, batch: Shape, sizes: Shape, block: tuple[int, int]) -> None:
    M, N, K = sizes
    blocks = ceil_div(N, block[0]), ceil_div(K, block[1])
    if args.A_scales is not None:
        _check_shape(op, "A_scales", args.A_scales, _row_shapes(args.A, batch, M, blocks[1]))
    if args.B_scales is not None:  # they lie as B does
        _check_shape(op, "B_scales", args.B_scales, [(*batch, *(blocks[::-1] if args.b_layout == "KN" else blocks))])


def _has_channel_scales(op: str, args: Arguments, batch: Shape, M: int, N: int) -> bool:
    """Check scales per tensor or channel. An A that the op quantizes gets a scale per token."""
    per_batch = [(*batch, 1, 1)] if batch else []
    a_shapes = [*_row_shapes(args.A, batch, M, 1), (*batch, M), tuple(args.A.shape[:-1]), *per_batch]
    b_shapes = [(*batch, N), (*batch, 1, N), (*batch, N, 1), *per_batch]
    per_channel = args.A_scales is None
    for name, scales, shapes in ("A_scales", args.A_scales, a_shapes), ("B_scales", args.B_scales, b_shapes):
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


def _out_dtype(op: str, args: Arguments, quant: str) -> torch.dtype:
    dtype = args.out_dtype
    if args.out is not None:
        if dtype not in (None, args.out.dtype):
            raise ValueError(f"{op}: out is {args.out.dtype} but out_dtype is {dtype}; drop out_dtype")
        dtype = args.out.dtype
    if dtype is None:
        dtype = args.A.dtype if quant == "none" or args.A_scales is None else torch.bfloat16
    if dtype not in formats.FLOAT_DTYPES:
        raise ValueError(f"{op}: the result must be bfloat16, float16 or float32, not {dtype}; convert A and B or out")
    return dtype
