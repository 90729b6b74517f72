"""`mm` and `bmm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.dispatch import PlanCache
from tokenspeed_kernel.ops.gemm.plan import Plan
from tokenspeed_kernel.ops.gemm.problem import Arguments, describe
from tokenspeed_kernel.ops.tensors import as_factor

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
    enable_pdl: bool = False,
    override: str | None = None,
    expected_kernel_name: str | None = None,
    prepacked_scales: bool = False,
) -> torch.Tensor:
    """Return `alpha * dequant(A) @ dequant(B).T + bias` as [..., N], for A of [..., K].

    | quant   | B      | A_scales                 | B_scales                       |
    |---------|--------|--------------------------|--------------------------------|
    | "none"  | [N, K] |                          |                                |
    | "fp8"   | [K, N] | one element, or per row  | one element, or per column     |
    | "mxfp8" | [N, K] | [M, ceil(K / 128)]       | [ceil(N / 128), ceil(K / 128)] |

    `quant=None` infers the row from the scales. "mxfp8" takes `block_size=[128, 128]`. `b_layout` ("NK" or "KN")
    replaces the orientation in the table. With an FP8 B, an unquantized A without scales is quantized here.
    The result has `out`'s dtype, else `out_dtype`, else A's (bfloat16 for an FP8 A).
    """
    if prepacked_scales:
        raise ValueError("mm: no kernel takes prepacked scales; pass plain scales, with any strides")
    args = (A, B, A_scales, B_scales, bias, out, out_dtype, alpha, block_size, quant, b_layout)
    return (_trace if is_compiling() else _run)("mm", args, enable_pdl, override, expected_kernel_name)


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

    Scales per channel or block have a leading batch axis. `bias` is [N] or [batch, N].
    """
    args = (A, B, A_scales, B_scales, bias, out, out_dtype, alpha, block_size, quant, None)
    return (_trace if is_compiling() else _run)("bmm", args, enable_pdl, override, None)


def _run(
    op: str, args: tuple[Any, ...], enable_pdl: bool, override: str | None, expected_kernel_name: str | None
) -> torch.Tensor:
    """`args` holds the fields of `Arguments`. Building that record would cost a tenth of a repeat call."""
    A, B, A_scales, B_scales, bias, out, out_dtype, alpha, block_size, quant, b_layout = args
    try:
        # Everything that `Plan` reads, spelt out because a helper call per tensor would double the cost.
        key = (
            op,
            A.shape,
            A.dtype,
            A.device,
            B.shape,
            B.dtype,
            B.device,
            A_scales is None or (A_scales.shape, A_scales.dtype, A_scales.device),
            B_scales is None or (B_scales.shape, B_scales.dtype, B_scales.device),
            bias is None or (bias.shape, bias.dtype, bias.device),
            out is None or (out.shape, out.dtype, out.device),
            alpha is None or (float if isinstance(alpha, int | float) else (alpha.shape, alpha.device)),
            block_size is None or tuple(block_size),
            op == "mm" or (A.stride(-1) == 1, B.stride(-2) == 1, out is None or out.stride(-1) == 1),
            out_dtype,
            quant,
            b_layout,
            override,
            expected_kernel_name,
        )
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        describe(op, Arguments(*args))  # names the argument at fault
        raise
    if plan is None:
        plan = _plans.keep(key, Plan(op, Arguments(*args), override, expected_kernel_name))
    return plan.run(A, B, A_scales, B_scales, bias, out, alpha, enable_pdl)


def _trace(
    op: str, args: tuple[Any, ...], enable_pdl: bool, override: str | None, expected_kernel_name: str | None
) -> torch.Tensor:
    """Under `torch.compile`, the whole op is one opaque call."""
    A, B, A_scales, B_scales, bias, out, out_dtype, alpha, *options = args
    if out is not None:
        if out_dtype is not None and out_dtype != out.dtype:
            raise ValueError(f"{op}: out is {out.dtype} but out_dtype is {out_dtype}; drop out_dtype")
        out_dtype = out.dtype
    alpha = None if alpha is None else as_factor(alpha, A.device)
    tensors = [None if x is None else x.detach() for x in (A, B, A_scales, B_scales, bias, alpha)]
    result: torch.Tensor = _traced(op, *tensors, out_dtype, *options, enable_pdl, override, expected_kernel_name)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"{op}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    return result if out is None else out.copy_(result)


@torch.library.custom_op("tskernel::gemm", mutates_args=())
def _traced(
    op: str,
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    alpha: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    block_size: Sequence[int] | None,
    quant: str | None,
    b_layout: str | None,
    enable_pdl: bool,
    override: str | None,
    expected_kernel_name: str | None,
) -> torch.Tensor:
    args = (A, B, A_scales, B_scales, bias, None, out_dtype, alpha, block_size, quant, b_layout)
    return _run(op, args, enable_pdl, override, expected_kernel_name).contiguous()


@_traced.register_fake
def _(op: str, *args: Any) -> torch.Tensor:
    A, B, A_scales, B_scales, bias, alpha, out_dtype, block_size, quant, b_layout, *_ = args
    p = describe(op, Arguments(A, B, A_scales, B_scales, bias, None, out_dtype, alpha, block_size, quant, b_layout))
    return torch.empty(p.out_shape, dtype=p.out_dtype, device=A.device)
