"""The checks and the kernel call of `apply_rope`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.aliasing import Outputs, collide
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import mark_written, without_grad
from tokenspeed_kernel.ops.core.plain import are_plain, made_plain
from tokenspeed_kernel.ops.core.scalars import count
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.embedding.checks import check_rotation, count_heads
from tokenspeed_kernel.ops.kvcache.operands import (
    Scale,
    Store,
    check_rows,
    check_store,
    flat,
    index_kind,
    kernel_scale,
    tensor_scales,
    token_kind,
    viewed,
    whole_kind,
    with_copies,
)
from tokenspeed_kernel.ops.quantization.calling import invoke
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable

_OP = "apply_rope"
_NO_STORE = dict.fromkeys(("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale"))


# Engines expect a dataclass, which `dataclasses.replace` can copy.
@dataclass
class FusedSetKVBufferArg:
    """Makes `apply_rope` also do `store_kv_cache` of the rotated keys and `value`, at the slots `cache_loc`."""

    value: torch.Tensor
    k_buffer: torch.Tensor
    v_buffer: torch.Tensor
    k_scale: Scale
    v_scale: Scale
    cache_loc: torch.Tensor


@attrs.frozen(eq=False)
class _Plan:
    dispatcher: Dispatcher
    q_heads: int
    k_heads: int
    store: Store | None
    outputs: Outputs
    """Indices into the tensors that `run` lists."""


_plans: PlanCache[_Plan] = PlanCache()
_recent: RecentPlans[_Plan] = RecentPlans()


def run(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    size: int,
    table: torch.Tensor,
    is_neox: bool,
    fused: FusedSetKVBufferArg | None,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    enable_pdl: bool,
    solution: str | None,
    override: str | None,
) -> None:
    size = count(_OP, "head_size", size, least=1)
    tensors: tuple[torch.Tensor, ...] = positions, q, k, table
    if not (q_out is q and k_out is k):
        tensors += tuple([out for out, x in ((q_out, q), (k_out, k)) if out is not x])
    has_scales = None
    if fused is not None:
        fused = _plain_store(fused)
        tensors += fused.value, fused.k_buffer, fused.v_buffer, fused.cache_loc
        has_scales = fused.k_scale is not None, fused.v_scale is not None
    try:
        tokens, options = q.shape[0], (q_out is q, k_out is k, size, is_neox, has_scales, solution, override)
        plan = _recent.find((tokens, options), tensors)
        if is_new := plan is None:
            key = (
                (index_kind(positions, tokens), token_kind(q, tokens), token_kind(k, tokens), whole_kind(table)),
                (token_kind(q_out, tokens), token_kind(k_out, tokens), fused is None or _store_kind(fused, tokens)),
                options,
            )
            plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        _plan(positions, q, k, size, table, is_neox, fused, q_out, k_out, solution, override)  # names the fault
        raise
    if plan is None:
        plan = _plans.keep(key, _plan(positions, q, k, size, table, is_neox, fused, q_out, k_out, solution, override))
    if is_new:
        _recent.remember((tokens, options), tensors, plan)

    call: dict[str, Any] = _NO_STORE.copy()
    if fused is not None:
        scales = fused.k_scale, fused.v_scale
        if not (fused.k_scale is fused.v_scale is None):
            scales = kernel_scale(_OP, "k_scale", fused.k_scale, q), kernel_scale(_OP, "v_scale", fused.v_scale, q)
            tensors += tensor_scales(*scales)
        if (store := plan.store) is None:
            fused = None
        else:
            call["v"], call["slots"] = viewed(fused.value, tokens, *store.v_shape[2:]), flat(fused.cache_loc)
            call["k_cache"] = viewed(fused.k_buffer, *store.k_shape)
            call["v_cache"] = viewed(fused.v_buffer, *store.v_shape)
            call["k_scale"], call["v_scale"] = scales
    if not tokens:
        return
    call["positions"], call["cos_sin_cache"], call["is_neox"] = flat(positions), without_grad(table), bool(is_neox)
    call["q"], call["k"] = viewed(q, tokens, plan.q_heads, size), viewed(k, tokens, plan.k_heads, size)
    call["q_out"] = call["q"] if q_out is q else viewed(q_out, tokens, plan.q_heads, size)
    call["k_out"] = call["k"] if k_out is k else viewed(k_out, tokens, plan.k_heads, size)
    if collide(_OP, tensors, plan.outputs, None, (plan, tokens)):
        _run_apart(plan.dispatcher, call, enable_pdl)
    else:
        plan.dispatcher.run(invoke, ((), call, enable_pdl, False))
    mark_written((q_out, k_out) if fused is None else (q_out, k_out, fused.k_buffer, fused.v_buffer))


def _plain_store(fused: FusedSetKVBufferArg) -> FusedSetKVBufferArg:
    try:
        fields = fused.value, fused.k_buffer, fused.v_buffer, fused.k_scale, fused.v_scale, fused.cache_loc
    except AttributeError:
        kind = type(fused).__name__
        raise TypeError(f"{_OP}: fused_set_kv_buffer_arg must be a FusedSetKVBufferArg or None, not {kind}") from None
    if are_plain(*fields):
        return fused
    named = dict(zip(FusedSetKVBufferArg.__annotations__, fields, strict=True))
    return FusedSetKVBufferArg(**made_plain(_OP, named, ("k_buffer", "v_buffer")))


def _run_apart(dispatcher: Dispatcher, call: dict[str, Any], enable_pdl: bool) -> None:
    """Work on copies, so that every input is read before anything is written."""
    apart = with_copies(call, "q", "k", "v", "positions", "cos_sin_cache", "slots", "k_scale", "v_scale")
    for name in "qk":
        in_place = call[f"{name}_out"] is call[name]
        apart[f"{name}_out"] = apart[name] if in_place else torch.empty_like(apart[name])
    dispatcher.run(invoke, ((), apart, enable_pdl, False))
    for name in "q_out", "k_out":
        call[name].copy_(apart[name])


def operands(
    q: torch.Tensor, k: torch.Tensor, q_out: torch.Tensor, k_out: torch.Tensor, fused: FusedSetKVBufferArg | None
) -> tuple[torch.Tensor, ...]:
    if fused is None:
        return q, k, q_out, k_out
    return q, k, q_out, k_out, fused.value, fused.k_buffer, fused.v_buffer


def outputs(q_in_place: bool, k_in_place: bool, stores: bool) -> Outputs:
    rotated = {"q" if q_in_place else "q_rope_out": 2, "k" if k_in_place else "k_rope_out": 3}
    return rotated | {"k_buffer": 5, "v_buffer": 6} if stores else rotated


def _store_kind(fused: FusedSetKVBufferArg, tokens: int) -> Hashable:
    caches = whole_kind(fused.k_buffer), whole_kind(fused.v_buffer)
    return token_kind(fused.value, tokens), caches, index_kind(fused.cache_loc, tokens)


def _plan(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    size: int,
    table: torch.Tensor,
    is_neox: bool,
    fused: FusedSetKVBufferArg | None,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    solution: str | None,
    override: str | None,
) -> _Plan:
    named = {"q": q, "k": k, "positions": positions, "cos_sin_cache": table, "q_rope_out": q_out, "k_rope_out": k_out}
    check_tensors(_OP, dict(named), {})
    rotary_dim = check_rotation(_OP, positions, is_neox, {"q": q, "k": k}, table)
    if rotary_dim > size:
        raise ValueError(f"{_OP}: cos_sin_cache has {rotary_dim} rotary channels, more than head_size={size}")
    q_heads, k_heads = _heads("q", q, q_out, size), _heads("k", k, k_out, size)
    store = None if fused is None else _check_fused(fused, k, k_heads)
    cache_dtype = fused.k_buffer.dtype if fused and store else None

    sizes = {"num_q_heads": q_heads, "num_kv_heads": k_heads, "head_size": size}
    apart = q_out is not q, k_out is not k
    dispatcher = Dispatcher(
        "embedding",
        "rope",
        formats.signature(q.dtype),
        device=q.device,
        dtype=q.dtype,
        shape=lambda call: {"tokens": len(call[1]["q"]), **sizes},
        size=lambda call: call[1]["q"].shape[0],
        traits=formats.traits(q.dtype, size, rotary_dim, table.dtype, bool(is_neox), cache_dtype, *apart),
        solution=solution,
        override=override,
    )
    return _Plan(dispatcher, q_heads, k_heads, store, _written(*apart, store is not None))


def _written(q_apart: bool, k_apart: bool, stores: bool) -> Outputs:
    """In `run`'s list: positions, q, k, the table, the outputs that are neither q nor k, the values and the caches."""
    value = 4 + q_apart + k_apart
    places = 4 if q_apart else 1, value - 1 if k_apart else 2, value + 1, value + 2
    return dict(zip(outputs(not q_apart, not k_apart, stores), places, strict=False))


def _heads(name: str, x: torch.Tensor, out: torch.Tensor, size: int) -> int:
    heads, out_name = count_heads(_OP, name, x, size, "head_size"), name if out is x else f"{name}_rope_out"
    check_rows(_OP, {name: x, out_name: out})
    if count_heads(_OP, out_name, out, size, "head_size") != heads:
        raise ValueError(f"{_OP}: {out_name} must have the {heads} heads of {name}, got shape {list(out.shape)}")
    check_writable(_OP, out_name, out)
    return heads


def _check_fused(fused: FusedSetKVBufferArg, k: torch.Tensor, heads: int) -> Store | None:
    """None for a cache without slots, where there is nothing to store."""
    named = {name: getattr(fused, name) for name in ("value", "k_buffer", "v_buffer", "cache_loc")}
    scales = {"k_scale": fused.k_scale, "v_scale": fused.v_scale}
    check_tensors(_OP, {"k": k} | named, {})
    store = check_store(_OP, {"k": k} | named, scales, heads)
    return store if store.has_slots else None
