"""`mm` and `bmm`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.dispatch import PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, check_traced, made_plain
from tokenspeed_kernel.ops.core.scalars import LARGEST, flag, float32
from tokenspeed_kernel.ops.gemm.plan import Operands, Plan, stride_traits
from tokenspeed_kernel.ops.gemm.problem import Arguments, check_squares, describe
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.tensors import as_factor

# op, out_dtype, quant, b_layout, override, expected_kernel_name, scale_layout
Options = tuple[str, torch.dtype | None, str | None, str | None, str | None, str | None, str | None]

_NO_OPTIONS: Options = ("mm", None, None, None, None, None, None)
_NUMBER = (int, float)
_NAMES = ("out", "A", "B", "A_scales", "B_scales", "bias", "alpha", "enable_pdl")

_plans: PlanCache[Plan] = PlanCache()
_recent: RecentPlans[Plan] = RecentPlans()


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
    tensors: tuple[torch.Tensor, ...] = A, B
    try:
        hint: tuple[object, ...] = (A.shape, B.shape, options)
        if not (A_scales is B_scales is bias is out is alpha is block_size is None):
            for x in A_scales, B_scales, bias, out:
                if x is not None:
                    tensors += (x,)
            block = block_size is None or tuple(block_size)
            hint += (A_scales is None, B_scales is None, bias is None, out is None, block)
            if alpha is not None and isinstance(alpha, _NUMBER):
                hint += (abs(alpha) <= LARGEST,)
            elif alpha is not None:
                hint, tensors = (*hint, None), (*tensors, alpha)
        known = _recent.get(hint, ())
    except (AttributeError, RuntimeError, TypeError):  # These name the argument at fault.
        describe(_arguments(_made_plain(operands, options), block_size, options))
        raise
    for fits, plan in known:  # `find`, less the cost of calling it
        # A weight whose storage has been freed keeps its layout.
        if fits(*tensors) and B.data_ptr():
            return plan.dispatcher.run(plan.invoke, operands) if plan.direct else plan.run(operands)
    if not are_plain(*tensors):
        return _run(_made_plain(operands, options), block_size, options)
    plan = _plan(operands, block_size, options, (hint, *map(_kind, tensors)))
    if B.data_ptr():
        _recent.remember(hint, tensors, plan)
    return plan.run(operands)


def _made_plain(operands: Operands, options: Options) -> Operands:
    return tuple(made_plain(options[0], dict(zip(_NAMES, operands, strict=True))).values())


def _kind(x: object) -> Hashable:
    return (x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None


def _plan(operands: Operands, block_size: Sequence[int] | None, options: Options, key: tuple[object, ...]) -> Plan:
    out, A, B, _, B_scales, *_ = operands
    if options[0] == "bmm":
        try:
            key += tuple(stride_traits(A, B, out).values())
        except (AttributeError, IndexError):
            describe(_arguments(operands, block_size, options))  # names the argument at fault
            raise
    plan = _plans.get(key) or _plans.keep(key, Plan(_arguments(operands, block_size, options), options[4], options[5]))
    check_squares(B, B_scales, plan.squares, plan.is_kn)
    return plan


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
    check_traced(*operands)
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
    return copy_into(op, "out", out, result)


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
