"""The gated activations, alone and fused with FP8 quantization.

Each takes [..., 2K], the gate and then up, and returns [..., K].
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch

from tokenspeed_kernel.ops.activation import formats
from tokenspeed_kernel.ops.core.arguments import (
    FLOATS,
    PDL,
    Call,
    Input,
    Output,
    Problem,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import check_range, describe, float32, is_number
from tokenspeed_kernel.ops.quantization import fused
from tokenspeed_kernel.ops.quantization.fp8 import one_of


def _half(op: str, name: str, width: int) -> int:
    if width % 2:
        raise ValueError(f"{op}: {name}'s last axis is the gate and then up, so it must be even, got {width}")
    return width // 2


def checked_limit(op: str, name: str, limit: float | None) -> float | None:
    if limit is not None and not (is_number(limit, Real) and limit > 0):
        raise ValueError(f"{op}: {name} must be a positive number, or math.inf for no clipping, got {describe(limit)}")
    check_range(op, name, limit)
    return None if limit is None else float(limit)


def _declare(mode: str, x: str = "x", **settings: Static) -> Op[torch.Tensor]:
    """`x` is the public name of the input."""
    arguments: dict[str, Any] = {x: Input("*M width", FLOATS, keyword="x"), "out": Output("*M K", x), **settings}
    op: Op[torch.Tensor] = Op(f"activation.{mode}", **arguments, enable_pdl=PDL)

    @op.check
    def _(a: Call, size: Sizes) -> None:
        size.K = _half(mode, x, size.width)

    @op.describe
    def _(a: Call, size: Sizes) -> Problem:
        signature = formats.signature(getattr(a, x).dtype)
        return Problem(signature, {"M": size.M, "K": size.K}, limits=formats.traits(size.K))

    return op


SILU_AND_MUL = _declare("silu_and_mul")
GELU_AND_MUL = _declare("gelu_and_mul")
GELU_TANH_AND_MUL = _declare("gelu_tanh_and_mul")
SWIGLU_OAI = _declare(
    "swiglu_oai",
    "gate_up",
    alpha=Static(float, float32),
    limit=Static(float, lambda op, name, limit: checked_limit(op, name, limit) or math.inf),
)


def silu_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `silu(gate) * up`, where gate and up are the two halves of x's last axis."""
    return SILU_AND_MUL.call(x, out, enable_pdl, override, solution)


def gelu_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `gelu(gate) * up` with the exact GELU, where gate and up are the two halves of x's last axis."""
    return GELU_AND_MUL.call(x, out, enable_pdl, override, solution)


def gelu_tanh_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """`gelu_and_mul` with GELU's tanh approximation, as in Gemma."""
    return GELU_TANH_AND_MUL.call(x, out, enable_pdl, override, solution)


def swiglu_oai(
    gate_up: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    alpha: float = formats.OAI_ALPHA,
    limit: float | None = formats.OAI_LIMIT,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return GPT-OSS's `gate * sigmoid(alpha * gate) * (up + 1)`, from the two halves of the last axis.

    First the gate is clipped to `limit` from above, and up to `limit` both ways. None turns that off.
    """
    return SWIGLU_OAI.call(gate_up, out, alpha, limit, enable_pdl, override, solution)


ACT_AND_MUL_QUANTIZE_FP8: Op[Any] = Op(
    "activation.act_and_mul_quantize_fp8",
    x=Input("*M width", FLOATS),
    activation=Static(str, one_of(*formats.MODES)),
    alpha=Static(float, lambda op, name, alpha: None if alpha is None else float32(op, name, alpha)),
    limit=Static(float, checked_limit),
    **fused.ARGUMENTS,
    enable_pdl=PDL,
)
ACT_AND_MUL_QUANTIZE_FP8.adapt(fused.adapt)
ACT_AND_MUL_QUANTIZE_FP8.when_empty(fused.when_empty)


def with_defaults(op: str, activation: str, alpha: float | None, limit: float | None) -> tuple[float, float]:
    """alpha and limit with the activation's defaults. Kernels take infinity for no limit."""
    if activation == "swiglu_oai":
        return formats.OAI_ALPHA if alpha is None else alpha, limit or formats.OAI_LIMIT
    if alpha is not None:
        raise ValueError(f"{op}: alpha is for activation='swiglu_oai', not {activation!r}; drop it")
    if limit is not None and activation != "silu":
        raise ValueError(f"{op}: limit is for the activations 'silu' and 'swiglu_oai', not {activation!r}; drop it")
    return 1.0, limit or math.inf


@ACT_AND_MUL_QUANTIZE_FP8.check
def _(a: Call, size: Sizes) -> None:
    op = ACT_AND_MUL_QUANTIZE_FP8.name
    size.K = _half(op, "x", size.width)
    a.alpha, a.limit = with_defaults(op, a.activation, a.alpha, a.limit)
    fused.check_options(op, a, size.K)


@ACT_AND_MUL_QUANTIZE_FP8.describe
def _(a: Call, size: Sizes) -> Problem:
    options = fused.traits(a) | {"activation": a.activation}
    shape = {"M": size.M, "K": size.K}
    return Problem(formats.signature(a.x.dtype), shape, options, formats.traits(size.K))


def act_and_mul_quantize_fp8(
    x: torch.Tensor,
    activation: str = "silu",
    *,
    alpha: float | None = None,
    limit: float | None = None,
    group_size: int | None = None,
    scale: torch.Tensor | float | None = None,
    scale_encoding: str = "float32",
    dtype: torch.dtype | None = None,
    column_major_scales: bool | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize the unrounded result of a gated activation, and return (FP8 values of [..., K], scales).

    x is [..., 2K], and `activation` is "silu", "gelu", "gelu_tanh" or "swiglu_oai". For the last, `alpha` and `limit`
    default to 1.702 and 7, and `limit=math.inf` turns clipping off. A `limit` clips "silu" in the same way. The scales
    and their options are those of `rmsnorm_quantize_fp8`.
    """
    factor = None if scale is None else fused.given_scale("act_and_mul_quantize_fp8", scale, x)
    options = group_size, factor, scale_encoding, dtype, column_major_scales
    results = ACT_AND_MUL_QUANTIZE_FP8.call(x, activation, alpha, limit, *options, enable_pdl, override, solution)
    return results if factor is None else (results, factor)
