"""`store_kv_cache`."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.aliasing import collide
from tokenspeed_kernel.ops.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.kvcache.operands import (
    Scale,
    Store,
    check_store,
    flat,
    index_kind,
    joined_scale,
    kernel_scale,
    split_scale,
    token_kind,
    viewed,
    whole_kind,
    without_grad,
)
from tokenspeed_kernel.ops.quantization.calling import invoke
from tokenspeed_kernel.ops.tensors import check_tensors

_OP = "store_kv_cache"
_NAMES = ("k_src", "v_src", "k_dst", "v_dst", "loc")
_SOURCES_AND_CACHES = ((0, 2), (0, 3), (1, 2), (1, 3))


@attrs.frozen(eq=False)
class _Plan:
    dispatcher: Dispatcher
    store: Store


_plans: PlanCache[_Plan] = PlanCache()


def store_kv_cache(
    k_src: torch.Tensor,
    v_src: torch.Tensor,
    k_dst: torch.Tensor,
    v_dst: torch.Tensor,
    loc: torch.Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> None:
    """Write token i's keys and values into slot `loc[i]` of the caches. A slot outside the cache is skipped.

    The sources are [T, H, D] or [T, H * D]. The caches are [slots, H, D], [slots, H * D] or [pages, P, H, D], where
    slot = page * P + offset. They have the sources' dtype, or are FP8 and get `x / scale`, saturated.
    """
    if not is_compiling():
        _run(k_src, v_src, k_dst, v_dst, loc, k_scale, v_scale, enable_pdl, override, solution)
        return
    tensors = [without_grad(tensor) for tensor in (k_src, v_src, k_dst, v_dst)]
    _traced(*tensors, loc, *split_scale(k_scale), *split_scale(v_scale), enable_pdl, override, solution)


def _run(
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
) -> None:
    try:
        tokens = k.shape[0]
        key = (
            (token_kind(k, tokens), token_kind(v, tokens), whole_kind(k_cache), whole_kind(v_cache)),
            (index_kind(slots, tokens), k_scale is None, v_scale is None, override, solution),
        )
        plan = _plans.get(key)
    except (AttributeError, IndexError, TypeError):
        _check((k, v, k_cache, v_cache, slots), k_scale, v_scale)  # names the argument at fault
        raise
    if plan is None:
        store = _check((k, v, k_cache, v_cache, slots), k_scale, v_scale)
        plan = _plans.keep(key, _Plan(_dispatcher(k, k_cache.dtype, store, override, solution), store))
    k_scale, v_scale = kernel_scale(_OP, "k_scale", k_scale, k), kernel_scale(_OP, "v_scale", v_scale, k)
    store = plan.store
    if not (tokens and store.has_slots):
        return
    if collide((k, v, k_cache, v_cache), _SOURCES_AND_CACHES, (plan, tokens)):
        k, v = k.clone(), v.clone()
    call = {
        "k": viewed(k, tokens, *store.k_shape[2:]),
        "v": viewed(v, tokens, *store.v_shape[2:]),
        "k_cache": viewed(k_cache, *store.k_shape),
        "v_cache": viewed(v_cache, *store.v_shape),
        "slots": flat(slots),
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    plan.dispatcher.run(invoke, ((), call, enable_pdl, False))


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
        traits=formats.traits(k.dtype, cache_dtype),
        solution=solution,
        override=override,
    )


@torch.library.custom_op("tskernel::store_kv_cache", mutates_args=("k_cache", "v_cache"))
def _traced(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: torch.Tensor | None,
    k_number: float | None,
    v_scale: torch.Tensor | None,
    v_number: float | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> None:
    scales = joined_scale(k_scale, k_number), joined_scale(v_scale, v_number)
    _run(k, v, k_cache, v_cache, slots, *scales, enable_pdl, override, solution)
