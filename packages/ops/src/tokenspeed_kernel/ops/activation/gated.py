"""The gated activations. Each takes [..., 2K], the gate and then up, and returns [..., K]."""

from __future__ import annotations

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.activation import formats
from tokenspeed_kernel.ops.activation.checks import check_halves, checked_limit, result_shape
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.ops.quantization.calling import as_rows, invoke
from tokenspeed_kernel.ops.rows import deliver, row_dispatcher, writable_rows

# Each holds the kernel's keywords other than its tensors.
_plans: PlanCache[tuple[Dispatcher, dict[str, float]]] = PlanCache()


def silu_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `silu(gate) * up`, where gate and up are the two halves of x's last axis."""
    if not are_plain(x, out):
        return call_plain(silu_and_mul, locals())
    return (_trace if is_compiling() else _run)("silu_and_mul", x, out, None, None, enable_pdl, override, solution)


def gelu_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `gelu(gate) * up` with the exact GELU, where gate and up are the two halves of x's last axis."""
    if not are_plain(x, out):
        return call_plain(gelu_and_mul, locals())
    return (_trace if is_compiling() else _run)("gelu_and_mul", x, out, None, None, enable_pdl, override, solution)


def gelu_tanh_and_mul(
    x: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """`gelu_and_mul` with GELU's tanh approximation, as in Gemma."""
    if not are_plain(x, out):
        return call_plain(gelu_tanh_and_mul, locals())
    return (_trace if is_compiling() else _run)("gelu_tanh_and_mul", x, out, None, None, enable_pdl, override, solution)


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
    if not are_plain(gate_up, out):
        return call_plain(swiglu_oai, locals())
    run = _trace if is_compiling() else _run
    return run("swiglu_oai", gate_up, out, alpha, limit, enable_pdl, override, solution)


def _checked(
    op: str, x: torch.Tensor, out: torch.Tensor | None, alpha: float | None, limit: float | None
) -> dict[str, float]:
    check_halves(op, x, out)
    return {"alpha": float32(op, "alpha", alpha), "limit": checked_limit(op, limit)} if op == "swiglu_oai" else {}


def _run(
    op: str,
    x: torch.Tensor,
    out: torch.Tensor | None,
    alpha: float | None,
    limit: float | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> torch.Tensor:
    try:
        shape = x.shape
        width = shape[-1]
        about_out: object = True
        if out is not None:
            wanted = (shape[0], width // 2) if len(shape) == 2 else result_shape(x)
            about_out = out.shape == wanted, out.dtype, out.device
        key = (op, width, x.dtype, x.device, about_out, alpha, limit, override, solution)
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        _checked(op, x, out, alpha, limit)  # names the argument at fault
        raise
    if plan is None:
        settings = _checked(op, x, out, alpha, limit)
        dispatcher = row_dispatcher("activation", op, x, formats.traits(width // 2), override, solution)
        plan = _plans.keep(key, (dispatcher, settings))
    if 0 in shape:
        return x.new_empty(result_shape(x)) if out is None else out
    rows, direct = x if len(shape) == 2 else as_rows(x), writable_rows(op, "out", out, (), (x,))
    result = x.new_empty(rows.shape[0], width // 2) if direct is None else direct
    plan[0].run(invoke, ((), {"x": rows, "out": result, **plan[1]}, enable_pdl, False))
    return deliver(result, direct, out, x)


def _trace(op: str, x: torch.Tensor, out: torch.Tensor | None, *options: object) -> torch.Tensor:
    check_halves(op, x, out)
    return copy_into(op, "out", out, _traced(op, x.detach(), *options))


@torch.library.custom_op("tskernel::act_and_mul", mutates_args=())
def _traced(
    op: str,
    x: torch.Tensor,
    alpha: float | None,
    limit: float | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> torch.Tensor:
    return _run(op, x, None, alpha, limit, enable_pdl, override, solution)


@_traced.register_fake
def _(op: str, x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(result_shape(x))
