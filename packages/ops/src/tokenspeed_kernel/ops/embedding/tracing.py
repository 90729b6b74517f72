"""`apply_rope` under `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.embedding import eager
from tokenspeed_kernel.ops.embedding.eager import FusedSetKVBufferArg
from tokenspeed_kernel.ops.kvcache import tracing as kvcache
from tokenspeed_kernel.ops.kvcache.operands import joined_scale, split_scale, without_grad
from tokenspeed_kernel.ops.mutation import composite, root_of, through, window_of

_WRITTEN = ("q_out", "k_out", "k_cache", "v_cache")
_NO_STORE: tuple[Any, ...] = (None, None, None, (), (), None, None, None, None, None)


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
    *options: Any,
) -> None:
    """Stands in for `eager.run`."""
    store = _NO_STORE
    if fused is not None:
        tensors = [without_grad(tensor) for tensor in (fused.value, fused.k_buffer, fused.v_buffer)]
        store = (*tensors, [], [], fused.cache_loc, *split_scale(fused.k_scale), *split_scale(fused.v_scale))
    sources = [None if out is x else without_grad(x) for x, out in ((q, q_out), (k, k_out))]
    outputs = without_grad(q_out), without_grad(k_out), (), ()
    _traced(*sources, *outputs, positions, size, without_grad(table), is_neox, *store, *options)


def _rotate(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    q_window: Sequence[int],
    k_window: Sequence[int],
    positions: torch.Tensor,
    size: int,
    table: torch.Tensor,
    is_neox: bool,
    v: torch.Tensor | None,
    k_cache: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    k_cache_window: Sequence[int],
    v_cache_window: Sequence[int],
    slots: torch.Tensor | None,
    k_scale: torch.Tensor | None,
    k_number: float | None,
    v_scale: torch.Tensor | None,
    v_number: float | None,
    enable_pdl: bool,
    solution: str | None,
    override: str | None,
) -> None:
    """An input of None is rotated in place, in its output."""
    fused = None
    if v is not None and k_cache is not None and v_cache is not None and slots is not None:
        caches = through(k_cache, k_cache_window), through(v_cache, v_cache_window)
        scales = joined_scale(k_scale, k_number), joined_scale(v_scale, v_number)
        fused = FusedSetKVBufferArg(v, *caches, *scales, slots)
    q_out, k_out = through(q_out, q_window), through(k_out, k_window)
    q, k = q_out if q is None else q, k_out if k is None else k
    eager.run(positions, q, k, size, table, is_neox, fused, q_out, k_out, enable_pdl, solution, override)


def _is_written_directly(out: torch.Tensor) -> bool:
    """Not if the compiler could clone it wrongly, nor if its window could change with the number of tokens."""
    return isinstance(out.storage_offset(), int) and bool(root_of(out).storage_offset() == 0)


def _expand(
    q: torch.Tensor | None, k: torch.Tensor | None, q_out: torch.Tensor, k_out: torch.Tensor, *rest: Any
) -> None:
    rotation, (v, k_cache, v_cache, *store), options = rest[2:6], rest[6:-3], rest[-3:]
    direct = _is_written_directly(q_out) and _is_written_directly(k_out)
    results = [out if direct else out.new_empty(out.shape) for out in (q_out, k_out)]
    if not direct:
        q, k = q_out if q is None else q, k_out if k is None else k
    leading = q, k, *map(root_of, results), *map(window_of, results), *rotation
    if v is None:
        _opaque(*leading, *_NO_STORE, *options)
    elif kvcache.may_be_two_parts(k_cache, v_cache):
        v = v.clone()  # An output may overlap it.
        _opaque(*leading, *_NO_STORE, *options)
        # A kernel or solution that was named for the rotation need not have a store.
        kvcache.expand(results[1], v, k_cache, v_cache, *store, options[0], None, None)
    else:
        _opaque(*leading, v, *kvcache.rooted(k_cache, v_cache), *store[2:], *options)
    if not direct:
        q_out.copy_(results[0])
        k_out.copy_(results[1])


_opaque = torch.library.custom_op("tskernel::rope", _rotate, mutates_args=_WRITTEN)
_traced = composite("apply_rope", _expand, torch.library.infer_schema(_rotate, mutates_args=_WRITTEN))
