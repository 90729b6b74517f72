"""`mm` and `bmm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.dispatch import PlanCache
from tokenspeed_kernel.ops.gemm.plan import Operands, Plan, stride_traits
from tokenspeed_kernel.ops.gemm.problem import Arguments, check_squares, describe
from tokenspeed_kernel.ops.scalars import LARGEST, flag, float32
from tokenspeed_kernel.ops.tensors import as_factor

# op, out_dtype, quant, b_layout, override, expected_kernel_name, scale_layout
Options = tuple[str, torch.dtype | None, str | None, str | None, str | None, str | None, str | None]

_NO_OPTIONS: Options = ("mm", None, None, None, None, None, None)
_NUMBER = (int, float)

_plans: PlanCache[Plan] = PlanCache()


def mm(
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
    b_layout: str | None = None,
    scale_layout: str | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    expected_kernel_name: str | None = None,
    prepacked_scales: bool = False,
) -> torch.Tensor:
    """Return `alpha * dequant(A) @ dequant(B).T + bias` as [..., N], for A of [..., K].

    | quant   | B          | Scales  | A_scales                | B_scales                       |
    |---------|------------|---------|-------------------------|--------------------------------|
    | "none"  | [N, K]     |         |                         |                                |
    | "fp8"   | [K, N]     | float32 | one element, or per row | one element, or per column     |
    | "mxfp8" | [N, K]     | float32 | [M, ceil(K / 128)]      | [ceil(N / 128), ceil(K / 128)] |
    | "mxfp8" | [N, K]     | uint8   | [M, K / 32]             | [N, K / 32]                    |
    | "mxfp4" | [N, K / 2] | uint8   | [M, K / 32]             | [N, K / 32]                    |
    | "nvfp4" | [K / 2, N] | e4m3    | [M, K / 16]             | [K / 16, N]                    |

    `quant=None` infers the row from the scales. Float32 block scales need `block_size=[128, 128]`. `b_layout` ("NK" or
    "KN") replaces what the table says, and a square B needs it unless K is its inner axis in memory. One-byte scales
    may be linear or swizzled, and need `scale_layout` if their shape fits both. An unquantized A without scales is
    quantized here if B has float32 scales, and is used as it is otherwise. NVFP4 needs its global scales in `alpha`.
    The result has `out`'s dtype, else `out_dtype`, else A's (bfloat16 for a quantized A).
    """
    if prepacked_scales and flag("mm", "prepacked_scales", prepacked_scales):
        raise ValueError("mm: no kernel takes prepacked scales; pass plain scales, with any strides")
    operands = (out, A, B, A_scales, B_scales, bias, alpha, enable_pdl)
    if out_dtype is None and quant is b_layout is override is expected_kernel_name is scale_layout is None:
        options = _NO_OPTIONS  # A key that holds the same tuple is quicker to compare.
    else:
        options = ("mm", out_dtype, quant, b_layout, override, expected_kernel_name, scale_layout)
    return (_trace if is_compiling() else _run)(operands, block_size, options)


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
) -> torch.Tensor:
    """`mm` for each matrix of a batch. A is [batch, M, K], and B is [batch, N, K] in every format.

    Scales are float32, and those per channel or block have a leading batch axis. `bias` is [N] or [batch, N].
    """
    operands = (out, A, B, A_scales, B_scales, bias, alpha, enable_pdl)
    options = ("bmm", out_dtype, quant, None, override, None, None)
    return (_trace if is_compiling() else _run)(operands, block_size, options)


def _run(operands: Operands, block_size: Sequence[int] | None, options: Options) -> torch.Tensor:
    out, A, B, A_scales, B_scales, bias, alpha, _ = operands
    try:
        # Everything that `Plan` reads, spelt out because a helper call for each tensor would double the cost.
        key: tuple[object, ...] = (A.shape, A.dtype, A.device, B.shape, B.dtype, B.device, options)
        if not (A_scales is B_scales is bias is out is alpha is block_size is None):
            key += (
                A_scales is None or (A_scales.shape, A_scales.dtype, A_scales.device),
                B_scales is None or (B_scales.shape, B_scales.dtype, B_scales.device),
                bias is None or (bias.shape, bias.dtype, bias.device),
                out is None or (out.shape, out.dtype, out.device),
                alpha is None
                or ((abs(alpha) <= LARGEST,) if isinstance(alpha, _NUMBER) else (alpha.shape, alpha.device)),
                block_size is None or tuple(block_size),
            )
        if options[0] == "bmm":
            key += tuple(stride_traits(A, B, out).values())
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        describe(_arguments(operands, block_size, options))  # names the argument at fault
        raise
    if plan is None:
        plan = _plans.keep(key, Plan(_arguments(operands, block_size, options), options[4], options[5]))
    # Strides are no part of the key, so that only a call with a square pays for reading them.
    if plan.squares and (plan.is_kn or not B.is_contiguous()):
        check_squares(B, B_scales, plan.squares, plan.is_kn)
    return plan.dispatcher.run(plan.invoke, operands) if plan.direct else plan.run(operands)


def _arguments(operands: Operands, block_size: Sequence[int] | None, options: Options) -> Arguments:
    out, A, B, A_scales, B_scales, bias, alpha, _ = operands
    op, out_dtype, quant, b_layout, _, _, scale_layout = options
    return Arguments(
        op, A, B, A_scales, B_scales, bias, out, out_dtype, alpha, block_size, quant, b_layout, scale_layout
    )


def _trace(operands: Operands, block_size: Sequence[int] | None, options: Options) -> torch.Tensor:
    """Under `torch.compile`, the whole op is one opaque call."""
    out, A, B, A_scales, B_scales, bias, alpha, enable_pdl = operands
    op, out_dtype, *rest = options
    if out is not None:
        if out_dtype is not None and out_dtype != out.dtype:
            raise ValueError(f"{op}: out is {out.dtype} but out_dtype is {out_dtype}; drop out_dtype")
        out_dtype = out.dtype
    if isinstance(alpha, _NUMBER):
        float32(op, "alpha", alpha)
    alpha = None if alpha is None else as_factor(alpha, A.device)
    tensors = [None if x is None else x.detach() for x in (A, B, A_scales, B_scales, bias, alpha)]
    result: torch.Tensor = _traced(*tensors, enable_pdl, block_size, op, out_dtype, *rest)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"{op}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    return result if out is None else out.copy_(result)


@torch.library.custom_op("tskernel::gemm", mutates_args=())
def _traced(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    alpha: torch.Tensor | None,
    enable_pdl: bool,
    block_size: Sequence[int] | None,
    op: str,
    out_dtype: torch.dtype | None,
    quant: str | None,
    b_layout: str | None,
    override: str | None,
    expected_kernel_name: str | None,
    scale_layout: str | None,
) -> torch.Tensor:
    operands = (None, A, B, A_scales, B_scales, bias, alpha, enable_pdl)
    options = (op, out_dtype, quant, b_layout, override, expected_kernel_name, scale_layout)
    return _run(operands, block_size, options).contiguous()


@_traced.register_fake
def _(*args: Any) -> torch.Tensor:
    arguments = _arguments((None, *args[:7]), args[7], args[8:])
    problem = describe(arguments)
    return arguments.A.new_empty(problem.out_shape, dtype=problem.out_dtype)
