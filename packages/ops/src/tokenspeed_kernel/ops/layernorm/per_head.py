"""`qk_rmsnorm`."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.layernorm import formats
from tokenspeed_kernel.ops.layernorm.checks import checked_eps
from tokenspeed_kernel.ops.quantization.calling import check_input, invoke
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.rows import new_like
from tokenspeed_kernel.ops.tensors import check_tensors

_OP = "qk_rmsnorm"

_plans: PlanCache[tuple[Dispatcher, float]] = PlanCache()
_recent: RecentPlans[tuple[Dispatcher, float]] = RecentPlans()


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
    if not are_plain(q, k, q_weight, k_weight):
        return call_plain(qk_rmsnorm, locals())
    gemma = gemma is not False and flag(_OP, "gemma", gemma)
    if not is_compiling():
        return _run(q, k, q_weight, k_weight, eps, gemma, enable_pdl, override, solution)
    _check(q, k, q_weight, k_weight)
    tensors = (q.detach(), k.detach(), q_weight.detach(), k_weight.detach())
    result: tuple[torch.Tensor, torch.Tensor] = _traced(*tensors, eps, gemma, enable_pdl, override, solution)
    return result


def _check(q: torch.Tensor, k: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor) -> None:
    check_tensors(_OP, {"q": q, "k": k, "q_weight": q_weight, "k_weight": k_weight}, {})
    check_input(_OP, q, "q")
    check_input(_OP, q_weight, "q_weight")
    for name, tensor, other, like in ("k", k, "q", q), ("k_weight", k_weight, "q_weight", q_weight):
        if tensor.dtype != like.dtype:
            raise ValueError(f"{_OP}: {other} is {like.dtype} but {name} is {tensor.dtype}; convert one of them")
    if q_weight.ndim != 1 or k_weight.shape != q_weight.shape or q_weight.numel() == 0:
        got = f"{list(q_weight.shape)} and {list(k_weight.shape)}"
        raise ValueError(f"{_OP}: q_weight and k_weight must both be [head size], got {got}")
    D = q_weight.shape[0]
    for name, tensor in ("q", q), ("k", k):
        whole_heads = tensor.shape[1] % D == 0 if tensor.ndim == 2 else tensor.ndim == 3 and tensor.shape[2] == D
        if not whole_heads or tensor.shape[1] == 0:
            raise ValueError(
                f"{_OP}: the weights have {D} channels, so {name} must be [tokens, heads * {D}] or "
                f"[tokens, heads, {D}] with at least one head, got {list(tensor.shape)}"
            )
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"{_OP}: q has {q.shape[0]} tokens but k has {k.shape[0]}")


def _run(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    gemma: bool,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = q, k, q_weight, k_weight
    try:
        q_shape, k_shape, head = q.shape, k.shape, q_weight.shape
        hint = q_shape[0], eps, gemma, override, solution
        plan = _recent.find(hint, tensors)
        if is_new := plan is None:
            key = (
                (q_shape[1:], q.dtype, q.device, head, q_weight.dtype, q_weight.device),
                (k_shape[1:], k.dtype, k.device, k_weight.shape, k_weight.dtype, k_weight.device),
                (q_shape[0] == k_shape[0], hint[1:]),
            )
            plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):  # These name the argument at fault.
        _check(q, k, q_weight, k_weight)
        checked_eps(_OP, eps)
        raise
    if plan is None:
        _check(q, k, q_weight, k_weight)
        dispatcher = Dispatcher(
            "layernorm",
            _OP,
            formats.qk_signature(q.dtype),
            device=q.device,
            dtype=q.dtype,
            shape=_measure,
            size=lambda call: (call[1]["q"].shape, call[1]["k"].shape),
            traits=formats.traits(head[0], q_weight.dtype == q.dtype, gemma),
            solution=solution,
            override=override,
        )
        plan = _plans.keep(key, (dispatcher, checked_eps(_OP, eps)))
    if is_new:
        _recent.remember(hint, tensors, plan)
    q_out, k_out = new_like(q), new_like(k)
    if tokens := q_shape[0]:
        call: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": plan[1], "gemma": gemma}
        call["q"], call["q_out"], call["k"], call["k_out"], D = q, q_out, k, k_out, head[0]
        if len(q_shape) == 2:
            call["q"], call["q_out"] = q.view(tokens, -1, D), q_out.view(tokens, -1, D)
        if len(k_shape) == 2:
            call["k"], call["k_out"] = k.view(tokens, -1, D), k_out.view(tokens, -1, D)
        plan[0].run(invoke, ((), call, enable_pdl, False))
    return q_out, k_out


def _measure(call: tuple[Any, ...]) -> dict[str, int]:
    tokens, heads, size = call[1]["q"].shape
    return {"tokens": tokens, "num_q_heads": heads, "num_kv_heads": call[1]["k"].shape[1], "head_dim": size}


_traced = torch.library.custom_op("tskernel::qk_rmsnorm", _run, mutates_args=())


@_traced.register_fake
def _(q: torch.Tensor, k: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return new_like(q), new_like(k)
