"""`store_kv_cache` under `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.core.aliasing import check_apart
from tokenspeed_kernel.ops.core.mutation import (
    as_target,
    check_unmerged,
    composite,
    root_of,
    rooted,
    through,
    without_grad,
)
from tokenspeed_kernel.ops.kvcache import eager
from tokenspeed_kernel.ops.kvcache.operands import Scale, joined_scale, split_scale

_CACHES = ("k_cache", "v_cache")


def run(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: Scale,
    v_scale: Scale,
    *options: Any,
) -> None:
    """Stands in for `eager.run`."""
    check_apart("store_kv_cache", {"k_dst": k_cache, "v_dst": v_cache})
    caches = as_target("store_kv_cache", "k_dst", k_cache), as_target("store_kv_cache", "v_dst", v_cache)
    _traced(
        without_grad(k), without_grad(v), *caches, [], [], slots, *split_scale(k_scale), *split_scale(v_scale), *options
    )


def _storing(only: str | None) -> Callable[..., None]:
    def store(
        k: torch.Tensor,
        v: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor | None,
        k_window: Sequence[int],
        v_window: Sequence[int],
        slots: torch.Tensor,
        k_scale: torch.Tensor | None,
        k_number: float | None,
        v_scale: torch.Tensor | None,
        v_number: float | None,
        enable_pdl: bool,
        override: str | None,
        solution: str | None,
    ) -> None:
        caches = through((k_cache, v_cache), k_window), through((k_cache, v_cache), v_window)
        scales = joined_scale(k_scale, k_number), joined_scale(v_scale, v_number)
        eager.run(k, v, *caches, slots, *scales, enable_pdl, override, solution, only)

    return store


def may_be_two_parts(k_cache: torch.Tensor, v_cache: torch.Tensor) -> bool:
    """Whether the caches may be separate graph inputs that lie in one allocation."""
    return bool(root_of(k_cache).storage_offset() != root_of(v_cache).storage_offset())


@torch.library.custom_op("tskernel::kept_copy", mutates_args=())
def _kept_copy(x: torch.Tensor) -> torch.Tensor:
    """Inductor in torch 2.16 would drop a `clone`, and then read the original after it has been written."""
    return x.clone(memory_format=torch.contiguous_format)


_kept_copy.register_fake(lambda x: x.new_empty(x.shape))


def apart_from(outputs: Sequence[torch.Tensor], *values: Any) -> list[Any]:
    """The values, with copies of the tensors that lie in an output's root."""
    roots = [root_of(out) for out in outputs]
    inside = [isinstance(x, torch.Tensor) and any(root_of(x) is root for root in roots) for x in values]
    return [_kept_copy(x) if is_inside else x for x, is_inside in zip(values, inside, strict=True)]


def expand(k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *rest: Any) -> None:
    if not may_be_two_parts(k_cache, v_cache):
        _store_both(k, v, *rooted(k_cache, v_cache), *rest[2:])
        return
    v, *others = apart_from([k_cache], v, *rest[2:])  # The first store could overwrite what the second reads.
    for store in _store_k, _store_v:
        store(k, v, *rooted(k_cache, v_cache), *others)


def _expand(k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *rest: Any) -> None:
    check_unmerged("store_kv_cache", {"k_dst": k_cache, "v_dst": v_cache})
    expand(k, v, k_cache, v_cache, *rest)


_store_k = torch.library.custom_op("tskernel::store_k", _storing("k"), mutates_args=("k_cache",))
_store_v = torch.library.custom_op("tskernel::store_v", _storing("v"), mutates_args=("v_cache",))
_store_both = torch.library.custom_op("tskernel::store_kv", _storing(None), mutates_args=_CACHES)
_traced = composite("store_keys_and_values", _expand, torch.library.infer_schema(_storing(None), mutates_args=_CACHES))
