"""`rmsnorm`."""

from __future__ import annotations

from typing import overload

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.aliasing import check_apart
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_each, copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.layernorm.checks import check_norm, checked_eps, norm_key
from tokenspeed_kernel.ops.quantization.calling import as_rows, invoke
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.rows import deliver, new_like, row_dispatcher, writable_rows

_OP = "rmsnorm"

_plans: PlanCache[tuple[Dispatcher, float]] = PlanCache()
_recent: RecentPlans[tuple[Dispatcher, float]] = RecentPlans()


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
    if not are_plain(
        x, weight, residual, None if out is x else out, None if residual_out is residual else residual_out
    ):
        return call_plain(rmsnorm, locals())
    if not is_compiling():
        return _run(x, weight, eps, residual, out, residual_out, gemma, enable_pdl, override, solution)
    check_norm(_OP, x, weight, residual, out, residual_out)
    if out is not None and residual_out is not None:
        check_apart(_OP, {"out": out, "residual_out": residual_out})
    addend = None if residual is None else residual.detach()
    results = _traced(
        x.detach(), weight.detach(), eps, addend, flag(_OP, "gemma", gemma), enable_pdl, override, solution
    )
    if residual is None:
        return copy_into(_OP, "out", out, results[0])
    normed, total = copy_each(_OP, {"out": out, "residual_out": residual_out}, results)
    return normed, total


def _run(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    gemma: bool,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    gemma = gemma is not False and flag(_OP, "gemma", gemma)
    tensors: tuple[torch.Tensor, ...] = (x, weight) if residual is None else (x, weight, residual)
    has_own_out = has_own_sum = False
    if out is not None and out is not x:
        tensors, has_own_out = (*tensors, out), True
    if residual_out is not None and residual_out is not residual:
        tensors, has_own_sum = (*tensors, residual_out), True
    try:
        hint = (size := x.numel()), len(tensors), has_own_out, has_own_sum, eps, gemma, override, solution
        plan = _recent.find(hint, tensors)
        if is_new := plan is None:
            about_out = out is None or out is x or (out.shape == x.shape, out.dtype, out.device)
            key = (norm_key(x, weight, residual, residual_out), about_out, eps, gemma, override, solution)
            plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):  # These name the argument at fault.
        check_norm(_OP, x, weight, residual, out, residual_out)
        checked_eps(_OP, eps)
        raise
    if plan is None:
        check_norm(_OP, x, weight, residual, out, residual_out)
        traits = formats.traits(x.shape[-1], weight.dtype == x.dtype, gemma, residual is not None)
        dispatcher = row_dispatcher("layernorm", _OP, x, traits, override, solution)
        plan = _plans.keep(key, (dispatcher, checked_eps(_OP, eps)))
    if is_new:
        _recent.remember(hint, tensors, plan)
    if not size:
        normed = new_like(x) if out is None else out
        return normed if residual is None else (normed, new_like(x) if residual_out is None else residual_out)

    rows = as_rows(x)
    direct = None if out is None else writable_rows(_OP, "out", out, (x,), (weight, residual, residual_out))
    normed = new_like(rows) if direct is None else direct
    call = {"x": rows, "weight": weight, "eps": plan[1], "gemma": gemma, "out": normed}
    if residual is None:
        call["residual"] = call["residual_out"] = None
        plan[0].run(invoke, ((), call, enable_pdl, False))
        return normed if out is None and rows is x else deliver(normed, direct, out, x)

    if direct is None and out is not None and residual_out is not None:  # An `out` that is direct overlaps nothing.
        check_apart(_OP, {"out": out, "residual_out": residual_out})
    direct_sum = writable_rows(_OP, "residual_out", residual_out, (residual, x), (weight,))
    call["residual"] = as_rows(residual)
    call["residual_out"] = total = new_like(rows) if direct_sum is None else direct_sum
    plan[0].run(invoke, ((), call, enable_pdl, False))
    return deliver(normed, direct, out, x), deliver(total, direct_sum, residual_out, x)


@torch.library.custom_op("tskernel::rmsnorm", mutates_args=())
def _traced(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    gemma: bool,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> list[torch.Tensor]:
    result = _run(x, weight, eps, residual, None, None, gemma, enable_pdl, override, solution)
    return list(result) if isinstance(result, tuple) else [result]


@_traced.register_fake
def _(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None, *_: object
) -> list[torch.Tensor]:
    return [new_like(x) for _ in range(1 if residual is None else 2)]
