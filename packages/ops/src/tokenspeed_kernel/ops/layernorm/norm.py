"""RMSNorm: of rows, fused with FP8 quantization, and of attention heads."""

from __future__ import annotations

from typing import Any, overload

import torch

from tokenspeed_kernel.ops.core.arguments import (
    FLAG,
    FLOATS,
    PDL,
    Call,
    Input,
    Output,
    Problem,
    Result,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import non_negative
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.quantization import fused

RMSNORM: Op[torch.Tensor | tuple[torch.Tensor, torch.Tensor]] = Op(
    "layernorm.rmsnorm",
    x=Input("*M K", FLOATS),
    weight=Input("K", FLOATS),
    eps=Static(float, non_negative),
    residual=Input(like="x", optional=True),
    out=Output(like="x", may_be=("x",)),
    residual_out=Output(like="x", may_be=("residual", "x"), given="residual"),
    gemma=FLAG,
    enable_pdl=PDL,
)


def _options(x: torch.Tensor, weight: torch.Tensor, gemma: bool, has_residual: bool) -> dict[str, object]:
    return {"same_weight_dtype": weight.dtype == x.dtype, "gemma": gemma, "has_residual": has_residual}


@RMSNORM.describe
def _(a: Call, size: Sizes) -> Problem:
    options = _options(a.x, a.weight, a.gemma, a.residual is not None)
    return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, options, formats.limits(size.K))


@overload
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: None = None,
    out: torch.Tensor | None = None,
    *,
    residual_out: None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor: ...
@overload
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    residual_out: torch.Tensor | None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    residual_out: torch.Tensor | None = None,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Return `x * rsqrt(mean(x^2) + eps) * weight` along the last axis. `gemma` multiplies by `1 + weight`.

    With a `residual` it normalises the unrounded `x + residual`, and returns (the norm, that sum). Inputs stay as they
    are unless passed as outputs: `out=x, residual_out=residual` works in place.
    """
    return RMSNORM.call(x, weight, eps, residual, out, residual_out, gemma, enable_pdl, override, solution)


RMSNORM_QUANTIZE_FP8: Op[Any] = Op(
    "layernorm.rmsnorm_quantize_fp8",
    x=Input("*M K", FLOATS),
    weight=Input("K", FLOATS),
    eps=Static(float, non_negative),
    residual=Input(like="x", optional=True),
    gemma=FLAG,
    **fused.ARGUMENTS,
    residual_out=Output(like="x", may_be=("residual", "x"), given="residual"),
    enable_pdl=PDL,
)
RMSNORM_QUANTIZE_FP8.adapt(fused.adapt)
RMSNORM_QUANTIZE_FP8.when_empty(fused.when_empty)


@RMSNORM_QUANTIZE_FP8.check
def _(a: Call, size: Sizes) -> None:
    fused.check_options(RMSNORM_QUANTIZE_FP8.name, a, size.K)


@RMSNORM_QUANTIZE_FP8.describe
def _(a: Call, size: Sizes) -> Problem:
    options = _options(a.x, a.weight, a.gemma, a.residual is not None) | fused.traits(a)
    return Problem(formats.signature(a.x.dtype), {"M": size.M, "K": size.K}, options, formats.limits(size.K))


def rmsnorm_quantize_fp8(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None = None,
    *,
    residual_out: torch.Tensor | None = None,
    gemma: bool = False,
    group_size: int | None = None,
    scale: torch.Tensor | float | None = None,
    scale_encoding: str = "float32",
    dtype: torch.dtype | None = None,
    column_major_scales: bool | None = None,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, ...]:
    """Quantize the unrounded result of `rmsnorm`. Return (FP8 values, scales), and then the sum if there is a residual.

    With M the product of x's leading axes, the scales are [M, 1], or [M, ceil(K / group_size)], or the given `scale`
    as float32 [1]. They multiply the stored values. `dtype` defaults to the platform's FP8 type, and
    `column_major_scales` to the layout that `mm` reads without a copy.
    """
    factor = None if scale is None else fused.given_scale("rmsnorm_quantize_fp8", scale, x)
    options = gemma, group_size, factor, scale_encoding, dtype, column_major_scales
    results = RMSNORM_QUANTIZE_FP8.call(
        x, weight, eps, residual, *options, residual_out, enable_pdl, override, solution
    )
    return results if factor is None else (results, factor) if residual is None else (results[0], factor, results[1])


QK_RMSNORM: Op[tuple[torch.Tensor, torch.Tensor]] = Op(
    "layernorm.qk_rmsnorm",
    q=Input(dtypes=FLOATS),
    k=Input(dtypes="q"),
    q_weight=Input("head_dim", FLOATS),
    k_weight=Input("head_dim", "q_weight"),
    eps=Static(float, non_negative),
    gemma=FLAG,
    q_out=Result(like="q"),
    k_out=Result(like="k"),
    enable_pdl=PDL,
    varying=("tokens",),
)


def _count_heads(name: str, x: torch.Tensor, D: int) -> int:
    whole_heads = x.shape[1] % D == 0 if x.ndim == 2 else x.ndim == 3 and x.shape[2] == D
    if not whole_heads or x.shape[1] == 0:
        raise ValueError(
            f"qk_rmsnorm: the weights have {D} channels, so {name} must be [tokens, heads * {D}] or "
            f"[tokens, heads, {D}] with at least one head, got {list(x.shape)}"
        )
    return x.shape[1] // D if x.ndim == 2 else x.shape[1]


@QK_RMSNORM.check
def _(a: Call, size: Sizes) -> None:
    if size.head_dim == 0:
        raise ValueError("qk_rmsnorm: q_weight and k_weight must both be [head size], got [0]")
    size.q_heads, size.k_heads = _count_heads("q", a.q, size.head_dim), _count_heads("k", a.k, size.head_dim)
    size.tokens = a.q.shape[0]
    if size.tokens != a.k.shape[0]:
        raise ValueError(f"qk_rmsnorm: q has {size.tokens} tokens but k has {a.k.shape[0]}")


@QK_RMSNORM.describe
def _(a: Call, size: Sizes) -> Problem:
    tokens, D = size.tokens, size.head_dim
    return Problem(
        formats.qk_signature(a.q.dtype),
        shape={"tokens": tokens, "num_q_heads": size.q_heads, "num_kv_heads": size.k_heads, "head_dim": D},
        options=_options(a.q, a.q_weight, a.gemma, has_residual=False),
        limits=formats.limits(D),
        views={"q": (tokens, size.q_heads, D), "k": (tokens, size.k_heads, D)},
    )


def qk_rmsnorm(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    *,
    gemma: bool = False,
    enable_pdl: bool = True,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rmsnorm` of each head of q and k, as new contiguous tensors of their shapes.

    Each is [tokens, heads * D] or [tokens, heads, D], where D is the length of the weights.
    """
    return QK_RMSNORM.call(q, k, q_weight, k_weight, eps, gemma, enable_pdl, override, solution)
