"""`mm` and `bmm`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import PDL, Call, Input, Layout, Output, Problem, Scalar, Sizes, Static
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.gemm import checks, formats, scaled_formats
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.ops.quantization import (
    quantize_fp8,
    quantize_fp8_with_scale,
    quantize_int8,
    quantize_mxfp4,
    quantize_nvfp4,
)
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, swizzle, swizzled_shape, unswizzle, untile
from tokenspeed_kernel.ops.tensors import add_bias, as_factor
from tokenspeed_kernel.selection import SelectedKernel

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor]
"""A, B, A_scales and B_scales."""

_NAME = Static(str, keyword=None)
_SHARED: dict[str, Any] = {
    "A": Input(),
    "B": Input(),
    "A_scales": Input(optional=True),
    "B_scales": Input(optional=True),
    "bias": Input(optional=True),
    "out": Output(
        layout=lambda a, size: Layout((*a.A.shape[:-1], size.N), a.out_dtype),
        suits=lambda out: out.is_contiguous() or (out.stride(-1) == 1 and out.stride(-2) >= out.shape[-1]),
    ),
    "out_dtype": Static(torch.dtype, keyword=None),
    "alpha": Scalar(float, checks.alpha_number),
    "block_size": Static(list, keyword=None),
    "quant": _NAME,
    "enable_pdl": PDL,
    "keyed": ("A", "B"),
    "positional": ("A", "B", "A_scales", "B_scales", "bias", "alpha"),
    "kernel_allocates": True,
}
MM: Op[torch.Tensor] = Op(
    "gemm.mm",
    **_SHARED,
    b_layout=_NAME,
    scale_layout=_NAME,
    expected_kernel_name=_NAME,
    # Only a `QuantizedWeight` brings these two, so that its layout is free to change.
    weight_only=_NAME,
    B_zeros=Input(optional=True, omitted=True),
)
BMM: Op[torch.Tensor] = Op("gemm.bmm", **_SHARED)
MM.check(checks.check_mm)
BMM.check(checks.check_bmm)


def mm(
    A: torch.Tensor,
    B: torch.Tensor | QuantizedWeight,
    *,
    A_scales: torch.Tensor | None = None,
    B_scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: torch.Tensor | float | None = None,
    block_size: Sequence[int] | None = None,
    quant: str | None = None,
    b_layout: str | None = None,
    scale_layout: str | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
    expected_kernel_name: str | None = None,
    prepacked_scales: bool = False,
) -> torch.Tensor:
    """Return `alpha * dequant(A) @ dequant(B).T + bias` as [..., N], for A of [..., K].

    | quant   | B          | Scales  | A_scales                | B_scales                       |
    |---------|------------|---------|-------------------------|--------------------------------|
    | "none"  | [N, K]     |         |                         |                                |
    | "fp8"   | [K, N]     | float32 | one element, or per row | one element, or per column     |
    | "int8"  | [N, K]     | float32 | one element, or per row | one element, or per column     |
    | "mxfp8" | [N, K]     | float32 | [M, ceil(K / 128)]      | [ceil(N / 128), ceil(K / 128)] |
    | "mxfp8" | [N, K]     | uint8   | [M, K / 32]             | [N, K / 32]                    |
    | "mxfp4" | [N, K / 2] | uint8   | [M, K / 32]             | [N, K / 32]                    |
    | "nvfp4" | [K / 2, N] | e4m3    | [M, K / 16]             | [K / 16, N]                    |

    `quant=None` infers the row from the scales. Float32 block scales need `block_size=[128, 128]`. `b_layout` ("NK" or
    "KN") replaces what the table says, and a square B needs it unless K is its inner axis in memory. One-byte scales
    may be linear or swizzled, and need `scale_layout` if their shape fits both. An unquantized A without scales is
    quantized here if B has float32 scales, and is used as it is otherwise. NVFP4 needs its global scales in `alpha`.
    The result has `out`'s dtype, else `out_dtype`, else A's (bfloat16 for a quantized A).

    A B from `prepare_weight` brings its own format, scales and bias.
    """
    if prepacked_scales and flag("mm", "prepacked_scales", prepacked_scales):
        raise ValueError("mm: no kernel takes prepacked scales; pass plain scales, with any strides")
    weight_only = B_zeros = None
    if isinstance(B, QuantizedWeight):
        checks.check_prepared(A, B, A_scales, B_scales, block_size, quant, b_layout, scale_layout)
        if out is None and out_dtype is None and A_scales is None:
            out_dtype = A.dtype
        if B.bias is not None:
            bias = B.bias if bias is None else checks.both_biases(B.bias, bias)
        if A_scales is None:
            A, A_scales, alpha = _as_input_of(B, A, alpha, enable_pdl)
        if B.global_scale is not None:
            alpha = _times(alpha, B.global_scale)
        quant, block_size, scale_layout, weight_only = B.reading
        B_scales, B_zeros, b_layout = B.scales, B.zeros, "NK"
        B = B.values.to(A.dtype) if B_scales is None else B.values
    return MM.call(
        A,
        B,
        A_scales,
        B_scales,
        bias,
        out,
        out_dtype,
        alpha,
        block_size,
        quant,
        enable_pdl,
        b_layout,
        scale_layout,
        expected_kernel_name,
        weight_only,
        B_zeros,
        override,
        solution,
    )


def _as_input_of(
    weight: QuantizedWeight, x: torch.Tensor, alpha: torch.Tensor | float | None, enable_pdl: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | float | None]:
    """A, A_scales and alpha. The op itself quantizes an x whose FP8 or INT8 scales are dynamic."""
    scale = weight.input_scale
    if weight.order is not None:
        return x.index_select(-1, weight.order), None, alpha
    if not weight.quantizes_here or (scale is None and weight.format != "mxfp4"):
        return x, None, alpha
    if scale is None:
        return *quantize_mxfp4(x, scale_layout="linear", enable_pdl=enable_pdl), alpha
    if weight.format == "nvfp4":
        return *quantize_nvfp4(x, scale, scale_layout="linear", enable_pdl=enable_pdl), _times(alpha, scale)
    if weight.format == "int8":
        return *quantize_int8(x, scale, enable_pdl=enable_pdl), alpha
    return (quantize_fp8(x, scale, enable_pdl), scale, alpha) if weight.is_per_channel else (x, None, alpha)


def _times(alpha: torch.Tensor | float | None, factor: torch.Tensor) -> torch.Tensor:
    return factor if alpha is None else alpha * factor


def bmm(
    A: torch.Tensor,
    B: torch.Tensor,
    *,
    A_scales: torch.Tensor | None = None,
    B_scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: torch.Tensor | float | None = None,
    block_size: Sequence[int] | None = None,
    quant: str | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """`mm` for each matrix of a batch. A is [batch, M, K], and B is [batch, N, K] in every format.

    Scales are float32, and those per channel or block have a leading batch axis. `bias` is [N] or [batch, N].
    """
    return BMM.call(
        A, B, A_scales, B_scales, bias, out, out_dtype, alpha, block_size, quant, enable_pdl, override, solution
    )


@MM.describe
def _(a: Call, size: Sizes) -> Problem:
    if a.b_layout is None:
        checks.check_squares(a)
    traits = formats.mm_traits(size.M, size.N, size.K, a.out_dtype, has_alpha=a.alpha is not None)
    views = {} if a.A.ndim == 2 else {"A": (-1, a.A.shape[-1]), "out": (-1, size.N)}
    return _problem(a, size, traits, views)


@BMM.describe
def _(a: Call, size: Sizes) -> Problem:
    traits = formats.bmm_traits(size.B, size.M, size.N, size.K, a.out_dtype, has_alpha=a.alpha is not None)
    traits["a_inner_stride_one"] = a.A.stride(-1) == 1
    traits["b_n_stride_one"] = a.B.stride(-2) == 1
    traits["out_inner_stride_one"] = a.out is None or a.out.stride(-1) == 1
    return _problem(a, size, traits, {} if a.bias is None else {"bias": lambda bias: bias.expand(size.B, size.N)})


def _problem(a: Call, size: Sizes, traits: dict[str, object], views: dict[str, Any]) -> Problem:
    """Kernels take float32 scales in one shape for each granularity."""
    a.has_a_scales, a.b_dtype = a.A_scales is not None, a.B.dtype
    a.has_keywords = not (a.bias is a.out is a.B_zeros is None)
    a_dtype = a.A.dtype if a.has_a_scales else a.b_dtype
    options = {"out_dtype": traits.pop("out_dtype"), "has_alpha": traits.pop("has_alpha")}
    if a.scaling is None:
        signature = formats.dense(a.b_dtype)
    elif a.scaling == "weight-only":
        signature = scaled_formats.weight_only(a.weight_only, a.A.dtype, a.B_scales.dtype)
        for name, block, whole in zip(("block_n", "block_k"), a.block_size, (size.N, size.K), strict=True):
            options[name] = -1 if block >= whole else block
        options["has_zeros"] = a.B_zeros is not None
    elif a.scaling == "tensor":
        signature = formats.per_tensor(a.b_dtype, a_dtype=a_dtype)
        views["A_scales"] = views["B_scales"] = (1,)
    elif a.scaling == "channel":
        is_int8 = a.b_dtype == torch.int8
        signature = scaled_formats.W8A8 if is_int8 else formats.per_channel(a.b_dtype, a_dtype=a_dtype)
        for name, shape in ("A_scales", (*a.batch, size.M)), ("B_scales", (*a.batch, size.N)):
            if (scales := getattr(a, name)) is not None and scales.shape != shape:
                views[name] = _per_channel(scales.numel(), shape)
    elif a.scaling == "block":
        signature = formats.per_block(a.b_dtype, a.block_size, a_dtype=a_dtype)
        if a.has_a_scales and a.A_scales.ndim != len(a.batch) + 2:
            views["A_scales"] = (*a.batch, -1, a.A_scales.shape[-1])
        if a.b_is_kn:
            views["B_scales"] = attrgetter("mT")
    else:
        signature = formats.microscaled(a.scaling, None if a.has_a_scales else a.A.dtype)
    for name in ("A_scales", "B_scales") if a.scaling in ("tensor", "channel", "block") else ():
        if (scales := getattr(a, name)) is not None and scales.dtype != torch.float32:
            views[name] = partial(_widened, views.get(name))
    if a.alpha is not None:
        views["alpha"] = partial(as_factor, device=a.A.device)
    return Problem(
        signature, vars(size), options, traits, views, dtype=a.b_dtype, expected_kernel_name=a.expected_kernel_name
    )


def _widened(view: tuple[int, ...] | Callable[[Any], Any] | None, scales: torch.Tensor) -> Any:
    scales = scaled_formats.as_float32(scales)
    return scales if view is None else view(scales) if callable(view) else scales.reshape(view)


def _per_channel(count: int, shape: tuple[int, ...]) -> Any:
    """The view of scales that are given for each channel, for each matrix, or once."""
    if count == math.prod(shape):
        return *shape[:-1], -1
    given = (1,) if count == 1 else (count, 1)
    return lambda scales: scales.reshape(given).expand(shape)


@MM.when_empty
@BMM.when_empty
def _(a: Call, out: torch.Tensor) -> None:
    """There are no rows or no columns, or each result is a sum of nothing."""
    add_bias(torch.atleast_2d(out.zero_()), a.bias)


def _adapt(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., torch.Tensor]:
    """Give the operands the forms that the kernel declares, and add a bias that it does not take."""
    spec, convert = kernel.spec, None
    if a.scaling in FORMATS:
        layouts = formats.scale_layouts(spec.traits)
        swizzled = ("swizzled" in layouts,) * 2
        if len(layouts) > 1:
            swizzled = constants["swizzled"] = (a.has_a_scales and a.a_scale_layout.swizzled, a.b_scale_layout.swizzled)
        convert = partial(_microscaled, a, swizzled)
    elif a.scaling not in (None, "weight-only") and not a.has_a_scales:
        convert = partial(_quantized, a, "column_major_scales" in spec.features)
    swapped, fuses_bias = formats.swapped_operands(spec.traits), "bias" in spec.features
    transpose_a, transpose_b = "A" in swapped, ("B" in swapped) != a.b_is_kn
    impl, out_dtype, block_size = kernel.impl, a.out_dtype, a.block_size and list(a.block_size)

    def launch(
        A: Any, B: Any, A_scales: Any, B_scales: Any, bias: Any, alpha: Any, out: Any = None, B_zeros: Any = None
    ) -> Any:
        if convert is not None:
            A, B, A_scales, B_scales = convert(A, B, A_scales, B_scales)
        if transpose_a:
            A = A.mT
        if transpose_b:
            B = B.mT
        if bias is None and out is None and B_zeros is None:
            if constants:
                return impl(A, B, A_scales, B_scales, out_dtype, alpha=alpha, block_size=block_size, **constants)
            return impl(A, B, A_scales, B_scales, out_dtype, alpha=alpha, block_size=block_size)
        keywords = constants.copy()
        if out is not None:
            keywords["out"] = out
        if B_zeros is not None:
            keywords["B_zeros"] = B_zeros
        if bias is not None and fuses_bias:
            keywords["bias"], bias = bias, None
        result = impl(A, B, A_scales, B_scales, out_dtype, alpha=alpha, block_size=block_size, **keywords)
        return result if bias is None else add_bias(result, bias)

    if convert or transpose_a or transpose_b or constants or a.has_keywords:
        return launch
    return lambda A, B, A_scales, B_scales, bias, alpha: impl(
        A, B, A_scales, B_scales, out_dtype, alpha=alpha, block_size=block_size
    )


MM.adapt(_adapt)
BMM.adapt(_adapt)


def _quantized(a: Call, column_major: bool, A: Any, B: Any, _: None, B_scales: Any) -> Operands:
    """A in B's type, with a scale for each token, or for each of its blocks."""
    if a.b_dtype == torch.int8:
        A, scales = quantize_int8(A, enable_pdl=a.enable_pdl)
        return A, B, scales.reshape(-1), B_scales
    if a.block_size is None:
        A, scales = quantize_fp8_with_scale(A, "token", enable_pdl=a.enable_pdl, dtype=a.b_dtype)
        return A, B, scales.reshape(*a.batch, -1), B_scales
    A, scales = quantize_fp8_with_scale(
        A, "token_group", a.block_size[1], enable_pdl=a.enable_pdl, dtype=a.b_dtype, column_major_scales=column_major
    )
    return A, B, scales.reshape(*A.shape[:-1], -1) if a.batch else scales, B_scales


def _microscaled(a: Call, swizzled: Sequence[bool], A: Any, B: Any, A_scales: Any, B_scales: Any) -> Operands:
    """The operands in the dtypes of the signature, and their scales in the kernel's layouts."""
    stored = FORMATS[a.scaling]
    if A_scales is not None:
        A, A_scales = _as_dtype(A, stored.dtype), _arranged(A_scales, a.a_scale_layout, stored.scale_dtype, swizzled[0])
    B, B_scales = _as_dtype(B, stored.dtype), _arranged(B_scales, a.b_scale_layout, stored.scale_dtype, swizzled[1])
    return A, B, A_scales, B_scales


def _arranged(scales: torch.Tensor, given: checks.ScaleLayout, dtype: torch.dtype, swizzled: bool) -> torch.Tensor:
    """One-byte scales as a kernel takes them. Only a change of layout copies them."""
    scales, shape = _as_dtype(scales.mT if given.transposed else scales, dtype), (given.rows, given.groups)
    if given.name == "8x4":
        scales = untile(scales, *shape)
    elif scales.ndim != 2:
        scales = scales.reshape(swizzled_shape(*shape) if given.swizzled else shape)
    if given.swizzled:
        return scales.contiguous() if swizzled else unswizzle(scales, *shape)
    return swizzle(scales) if swizzled else scales


def _as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
