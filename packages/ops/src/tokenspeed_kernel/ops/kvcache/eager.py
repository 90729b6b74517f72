"""The checks and the kernel call of `store_kv_cache`."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.aliasing import collide
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.kvcache.operands import (
    Scale,
    Store,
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
from tokenspeed_kernel.ops.tensors import check_tensors

_OP = "store_kv_cache"
_NAMES = ("k_src", "v_src", "k_dst", "v_dst", "loc")
_CACHES = {"k_dst": 2, "v_dst": 3}


@attrs.frozen(eq=False)
class _Plan:
    dispatcher: Dispatcher
    store: Store


_plans: PlanCache[_Plan] = PlanCache()
_recent: RecentPlans[_Plan] = RecentPlans()


def run(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: Scale,
    v_scale: Scale,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
    only: str | None = None,
) -> None:
    """With `only` "k" or "v", the other cache is left alone."""
    tensors: tuple[torch.Tensor, ...] = k, v, k_cache, v_cache, slots
    try:
        tokens, options = k.shape[0], (k_scale is None, v_scale is None, override, solution)
        plan = _recent.find((tokens, options), tensors)
        if is_new := plan is None:
            kinds = token_kind(k, tokens), token_kind(v, tokens), whole_kind(k_cache), whole_kind(v_cache)
            plan = _plans.get(key := (kinds, index_kind(slots, tokens), options))
    except (AttributeError, IndexError, TypeError):
        _check(tensors, k_scale, v_scale)  # names the argument at fault
        raise
    if plan is None:
        store = _check(tensors, k_scale, v_scale)
        plan = _plans.keep(key, _Plan(_dispatcher(k, k_cache.dtype, store, override, solution), store))
    if is_new:
        _recent.remember((tokens, options), tensors, plan)
    if not (k_scale is v_scale is None):
        k_scale, v_scale = kernel_scale(_OP, "k_scale", k_scale, k), kernel_scale(_OP, "v_scale", v_scale, k)
        tensors += tensor_scales(k_scale, v_scale)
    store = plan.store
    if not (tokens and store.has_slots):
        return
    call = {
        "k": viewed(k, tokens, *store.k_shape[2:]),
        "v": viewed(v, tokens, *store.v_shape[2:]),
        "k_cache": viewed(k_cache, *store.k_shape),
        "v_cache": viewed(v_cache, *store.v_shape),
        "slots": flat(slots),
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    if collide(_OP, tensors, _CACHES, None, (plan, tokens)):
        call = with_copies(call, "k", "v", "slots", "k_scale", "v_scale")
    if only is not None:  # Kernels store a pair, so they get the one twice.
        call |= {side + part: call[only + part] for side in "kv" for part in ("", "_cache", "_scale")}
    plan.dispatcher.run(invoke, ((), call, enable_pdl, False))
    mark_written((k_cache, v_cache))


def _check(tensors: tuple[Any, ...], k_scale: Scale, v_scale: Scale) -> Store:
    named = dict(zip(_NAMES, tensors, strict=True))
    check_tensors(_OP, named, {})
    return check_store(_OP, named, {"k_scale": k_scale, "v_scale": v_scale})


def _dispatcher(
    k: torch.Tensor, cache_dtype: torch.dtype, store: Store, override: str | None, solution: str | None
) -> Dispatcher:
    _, page_size, heads, head_dim = store.k_shape
    sizes = {"num_kv_heads": heads, "head_dim": head_dim, "page_size": page_size}
    return Dispatcher(
        "kvcache",
        _OP,
        formats.signature(k.dtype),
        device=k.device,
        dtype=k.dtype,
        shape=lambda call: {"tokens": len(call[1]["k"]), **sizes},
        size=lambda call: call[1]["k"].shape[0],
        traits=formats.traits(k.dtype, cache_dtype),
        solution=solution,
        override=override,
    )
