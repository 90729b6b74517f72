"""`act_and_mul_quantize_fp8`."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.activation import formats
from tokenspeed_kernel.ops.activation.checks import check_halves, checked_settings
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.quantization.calling import as_rows, checked_scale, invoke
from tokenspeed_kernel.ops.quantization.fused import Options, Quantization
from tokenspeed_kernel.ops.rows import row_dispatcher
from tokenspeed_kernel.platform import Platform

_OP = "act_and_mul_quantize_fp8"

_plans: PlanCache[tuple[Dispatcher, dict[str, Any], Quantization]] = PlanCache()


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
    if not are_plain(x, scale):
        return call_plain(act_and_mul_quantize_fp8, locals())
    options = (group_size, scale_encoding, dtype, column_major_scales)
    if not is_compiling():
        return _run(x, (activation, alpha, limit), scale, options, enable_pdl, override, solution)
    check_halves(_OP, x, None)
    factor = checked_scale(_OP, "scale", scale, x)
    results = _traced(x.detach(), activation, alpha, limit, factor, *options, enable_pdl, override, solution)
    return results[0], results[1] if factor is None else factor


def _run(
    x: torch.Tensor,
    function: tuple[str, float | None, float | None],
    scale: torch.Tensor | float | None,
    options: Options,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    static = scale is not None

    def check() -> tuple[dict[str, Any], Quantization]:
        check_halves(_OP, x, None)
        return checked_settings(_OP, *function), Quantization.checked(_OP, x, static, options)

    try:
        key = (x.shape[-1], x.dtype, x.device, function, static, options, override, solution, Platform.generation)
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        check()  # names the argument at fault
        raise
    if plan is None:
        settings, quantization = check()
        traits = formats.traits(x.shape[-1] // 2) | quantization.traits() | {"activation": function[0]}
        dispatcher = row_dispatcher("activation", _OP, x, traits, override, solution)
        plan = _plans.keep(key, (dispatcher, settings, quantization))
    dispatcher, settings, quantization = plan
    factor, K = checked_scale(_OP, "scale", scale, x), x.shape[-1] // 2
    if x.numel() == 0:
        return quantization.of_nothing(x, K, factor)
    rows = as_rows(x)
    call = quantization.arguments(rows, K, factor)
    call.update(settings, x=rows)
    dispatcher.run(invoke, ((), call, enable_pdl, False))
    return quantization.results(call, x)


@torch.library.custom_op("tskernel::act_and_mul_quantize_fp8", mutates_args=())
def _traced(
    x: torch.Tensor,
    activation: str,
    alpha: float | None,
    limit: float | None,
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
    values, scales = _run(x, (activation, alpha, limit), scale, options, enable_pdl, override, solution)
    return [values, scales] if scale is None else [values]


@_traced.register_fake
def _(*args: Any) -> list[torch.Tensor]:
    x, scale = args[0], args[4]
    return Quantization.checked(_OP, x, scale is not None, args[5:9]).unwritten(x, x.shape[-1] // 2)
