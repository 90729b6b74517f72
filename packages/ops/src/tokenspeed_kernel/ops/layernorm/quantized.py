"""`rmsnorm_quantize_fp8`."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.layernorm.checks import check_norm, checked_eps, norm_key
from tokenspeed_kernel.ops.quantization.calling import as_rows, checked_scale, invoke
from tokenspeed_kernel.ops.quantization.fused import Options, Quantization
from tokenspeed_kernel.ops.rows import deliver, new_like, row_dispatcher, writable_rows
from tokenspeed_kernel.platform import Platform

_OP = "rmsnorm_quantize_fp8"

_plans: PlanCache[tuple[Dispatcher, float, Quantization]] = PlanCache()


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
    if not are_plain(x, weight, residual, residual_out, scale):
        return call_plain(rmsnorm_quantize_fp8, locals())
    options = (group_size, scale_encoding, dtype, column_major_scales)
    gemma = gemma is not False and flag(_OP, "gemma", gemma)
    if not is_compiling():
        return _run(x, weight, eps, residual, residual_out, gemma, scale, options, enable_pdl, override, solution)
    check_norm(_OP, x, weight, residual, None, residual_out)
    factor, addend = checked_scale(_OP, "scale", scale, x), None if residual is None else residual.detach()
    results = _traced(x.detach(), weight.detach(), eps, addend, gemma, factor, *options, enable_pdl, override, solution)
    quantized = (results[0], results[1] if factor is None else factor)
    return quantized if residual is None else (*quantized, copy_into(_OP, "residual_out", residual_out, results[-1]))


def _run(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    gemma: bool,
    scale: torch.Tensor | float | None,
    options: Options,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, ...]:
    static = scale is not None

    def check() -> tuple[float, Quantization]:
        check_norm(_OP, x, weight, residual, None, residual_out)
        return checked_eps(_OP, eps), Quantization.checked(_OP, x, static, options)

    try:
        tensors = norm_key(x, weight, residual, residual_out)
        key = (tensors, eps, gemma, static, options, override, solution, Platform.generation)
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        check()  # names the argument at fault
        raise
    if plan is None:
        checked, quantization = check()
        traits = formats.traits(x.shape[-1], weight.dtype == x.dtype, gemma, residual is not None)
        dispatcher = row_dispatcher("layernorm", _OP, x, traits | quantization.traits(), override, solution)
        plan = _plans.keep(key, (dispatcher, checked, quantization))
    dispatcher, checked, quantization = plan
    factor, K = checked_scale(_OP, "scale", scale, x), x.shape[-1]
    if x.numel() == 0:
        nothing = quantization.of_nothing(x, K, factor)
        return nothing if residual is None else (*nothing, new_like(x) if residual_out is None else residual_out)

    rows = as_rows(x)
    call = quantization.arguments(rows, K, factor)
    call.update(x=rows, weight=weight, eps=checked, gemma=gemma, residual=None, residual_out=None)
    if residual is None:
        dispatcher.run(invoke, ((), call, enable_pdl, False))
        return quantization.results(call, x)
    direct = writable_rows(_OP, "residual_out", residual_out, (residual, x), (weight, factor))
    call["residual"] = as_rows(residual)
    call["residual_out"] = total = new_like(rows) if direct is None else direct
    dispatcher.run(invoke, ((), call, enable_pdl, False))
    return *quantization.results(call, x), deliver(total, direct, residual_out, x)


@torch.library.custom_op("tskernel::rmsnorm_quantize_fp8", mutates_args=())
def _traced(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    gemma: bool,
    scale: torch.Tensor | None,
    group_size: int | None,
    scale_encoding: str,
    dtype: torch.dtype | None,
    column_major_scales: bool | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> list[torch.Tensor]:
    """A static scale is left out of the results, since an op may not return its input."""
    options = (group_size, scale_encoding, dtype, column_major_scales)
    results = _run(x, weight, eps, residual, None, gemma, scale, options, enable_pdl, override, solution)
    return list(results) if scale is None else [results[0], *results[2:]]


@_traced.register_fake
def _(*args: Any) -> list[torch.Tensor]:
    x, _, _, residual, _, scale = args[:6]
    results = Quantization.checked(_OP, x, scale is not None, args[6:10]).unwritten(x, x.shape[-1])
    return results if residual is None else [*results, new_like(x)]
