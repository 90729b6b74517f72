"""RMSNorm through FlashInfer, which reads the weight as x's dtype and adds a residual in place only.

It has its norms in the CuTe DSL and, where that is missing, in CUDA. Which one runs is not ours to choose, so operands
meet the assumptions of both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.vendor import calling, has_aligned_heads, is_same, writing
from tokenspeed_kernel.ops.flashinfer_pointwise import HALF_DTYPES, WITH_FP8, pdl, pointwise_kernel
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.ops.tensors import fresh_copy

_TRAITS: dict[str, set[Any]] = {name: {True} for name in ("k_align_8", "k_max_32768", "same_weight_dtype")}
_STATIC_FP8: dict[str, set[Any]] = {"granularity": {"static"}, "dtype": {torch.float8_e4m3fn}, "gemma": {False}}
_PLAIN, _ADDING = _TRAITS | {"has_residual": {False}}, _TRAITS | {"has_residual": {True}}
# With a residual, a row is kept in shared memory as float32. That takes up to 128 KiB, which 8.6, 8.9 and 12.x lack.
_LARGE_SHARED_MEMORY = requiring((9, 0), (11, 0), "flashinfer")
_FP8_NAN = 0x7F
# The CUDA kernels compute offsets in 32 bits.
_MAX_ELEMENTS = 2**31


def _fits(tensor: torch.Tensor) -> bool:
    if not has_aligned_heads(tensor):
        return False
    if tensor.is_contiguous():
        # The CuTe kernels assume that a contiguous matrix starts as well aligned as its rows are long.
        return tensor.data_ptr() % math.gcd(128, tensor.shape[-1] * tensor.itemsize) == 0
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) < _MAX_ELEMENTS


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if _fits(tensor) else fresh_copy(tensor)


def _in_parts(*tensors: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    """Tensors of one shape, cut along the first axis so that a contiguous part can be addressed."""
    first = tensors[0]
    if first.numel() <= _MAX_ELEMENTS:
        return (tensors,)
    rows = _MAX_ELEMENTS // first[0].numel()
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _call(name: str, x: torch.Tensor, enable_pdl: bool = False, **arguments: Any) -> None:
    with calling("flashinfer", (name, x.dtype), x) as flashinfer:
        getattr(flashinfer, name)(input=x, enable_pdl=pdl(enable_pdl, x), **arguments)


def _summing(
    x: torch.Tensor, residual: torch.Tensor, residual_out: torch.Tensor
) -> AbstractContextManager[torch.Tensor]:
    """The residual, where FlashInfer may add x to it. x stays whole until then, also for the next kernel's sake."""
    return writing(residual_out, _fits(residual_out) and not is_same(residual_out, x), residual)


def _normalize(x: torch.Tensor, out: torch.Tensor, gemma: bool, **arguments: Any) -> None:
    for rows, out_rows in _in_parts(x, out):
        if gemma and x.ndim == 3:  # Its CUDA kernel takes no heads.
            with writing(out_rows, out_rows.is_contiguous()) as result:
                _normalize(rows.detach().flatten(0, 1), result.flatten(0, 1), gemma, **arguments)
        else:
            with writing(out_rows, _fits(out_rows)) as result:
                _call("gemma_rmsnorm" if gemma else "rmsnorm", _readable(rows), out=result, **arguments)


@pointwise_kernel("layernorm.rmsnorm", traits=_PLAIN)
@pointwise_kernel("layernorm.rmsnorm", name="flashinfer_add_rmsnorm", traits=_ADDING, on=_LARGE_SHARED_MEMORY)
def flashinfer_rmsnorm(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    residual_out: torch.Tensor | None,
    enable_pdl: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    weight = _readable(weight)
    if residual is None or residual_out is None:
        _normalize(x, out, gemma, weight=weight, eps=eps, enable_pdl=enable_pdl)
        return out
    name = "gemma_fused_add_rmsnorm" if gemma else "fused_add_rmsnorm"
    for rows, out_rows, *residuals in _in_parts(x, out, residual, residual_out):
        with _summing(rows, *residuals) as total, writing(out_rows, _fits(out_rows), rows) as result:
            _call(name, result, enable_pdl, residual=total, weight=weight, eps=eps)
    return out, residual_out


@pointwise_kernel(
    "layernorm.qk_rmsnorm", formats=[formats.qk_signature(dtype) for dtype in HALF_DTYPES], traits=_TRAITS
)
def flashinfer_qk_rmsnorm(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    gemma: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    for x, weight, out in (q, q_weight, q_out), (k, k_weight, k_out):
        if x.numel():
            _normalize(x, out, gemma, weight=_readable(weight), eps=eps, enable_pdl=enable_pdl)
    return q_out, k_out


def _restore_nan(codes: torch.Tensor, values: torch.Tensor) -> None:
    codes.view(torch.uint8).masked_fill_(values.isnan(), _FP8_NAN)


# FlashInfer reads the scale before it waits for the previous kernel, so these must not start early.
_quantizing_kernel = partial(pointwise_kernel, "layernorm.rmsnorm_quantize_fp8", features=())


@_quantizing_kernel(traits=_PLAIN | _STATIC_FP8, on=WITH_FP8)
@_quantizing_kernel(name="flashinfer_add_rmsnorm_quantize_fp8", traits=_ADDING | _STATIC_FP8, on=_LARGE_SHARED_MEMORY)
def flashinfer_rmsnorm_quantize_fp8(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    out: torch.Tensor,
    scales: None,
    scale: torch.Tensor,
    group_size: None,
) -> tuple[torch.Tensor | None, ...]:
    """FlashInfer's clamp turns NaN into 448. Its unquantized norm runs too, to show where."""
    shared: dict[str, Any] = {"weight": _readable(weight), "eps": eps}
    scale = scale.detach()
    if residual is None or residual_out is None:
        for rows, out_rows in _in_parts(x, out):
            rows, normalized = _readable(rows), rows.new_empty(rows.shape)
            _call("rmsnorm", rows, out=normalized, **shared)
            with writing(out_rows, _fits(out_rows)) as codes:
                _call("rmsnorm_quant", rows, out=codes, scale=scale, **shared)
                _restore_nan(codes, normalized / scale)
        return out, None
    for rows, out_rows, before, after in _in_parts(x, out, residual, residual_out):
        normalized = fresh_copy(rows.detach())
        _call("fused_add_rmsnorm", normalized, residual=fresh_copy(before.detach()), **shared)
        with _summing(rows, before, after) as total, writing(out_rows, _fits(out_rows)) as codes:
            _call("fused_add_rmsnorm_quant", _readable(rows), out=codes, residual=total, scale=scale, **shared)
            _restore_nan(codes, normalized / scale)
    return out, None, residual_out
