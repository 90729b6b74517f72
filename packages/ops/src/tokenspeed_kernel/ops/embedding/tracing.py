"""`apply_rope` under `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence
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
from tokenspeed_kernel.ops.core.plain import check_traced
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.embedding import eager
from tokenspeed_kernel.ops.embedding.eager import FusedSetKVBufferArg
from tokenspeed_kernel.ops.kvcache import tracing as kvcache
from tokenspeed_kernel.ops.kvcache.operands import joined_scale, split_scale

_WRITTEN = ("q_out", "k_out", "k_cache", "v_cache")
_NO_WINDOWS = ((),) * len(_WRITTEN)
_NO_STORE = (None,) * 6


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
    is_neox = flag("apply_rope", "is_neox", is_neox)
    tensors, outputs = (
        eager.operands(q, k, q_out, k_out, fused),
        eager.outputs(q_out is q, k_out is k, fused is not None),
    )
    check_apart("apply_rope", {name: tensors[index] for name, index in outputs.items()})
    targets = [as_target("apply_rope", name, tensors[index]) for name, index in outputs.items()]
    store: tuple[Any, ...] = _NO_STORE
    if fused is not None:
        check_traced(*tensors[4:], fused.cache_loc, fused.k_scale, fused.v_scale)
        store = (without_grad(fused.value), fused.cache_loc, *split_scale(fused.k_scale), *split_scale(fused.v_scale))
    sources = [None if out is x else without_grad(x) for x, out in ((q, q_out), (k, k_out))]
    written = *targets, *((None, None) if fused is None else ()), *_NO_WINDOWS
    _traced(*written, *sources, positions, size, without_grad(table), is_neox, *store, *options)


def _rotate(
    q_out: torch.Tensor,
    k_out: torch.Tensor | None,
    k_cache: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    q_window: Sequence[int],
    k_window: Sequence[int],
    k_cache_window: Sequence[int],
    v_cache_window: Sequence[int],
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    size: int,
    table: torch.Tensor,
    is_neox: bool,
    v: torch.Tensor | None,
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
    roots, fused = (q_out, k_out, k_cache, v_cache), None
    if v is not None and slots is not None:
        caches = through(roots, k_cache_window), through(roots, v_cache_window)
        scales = joined_scale(k_scale, k_number), joined_scale(v_scale, v_number)
        fused = FusedSetKVBufferArg(v, *caches, *scales, slots)
    q_out, k_out = through(roots, q_window), through(roots, k_window)
    q, k = q_out if q is None else q, k_out if k is None else k
    eager.run(positions, q, k, size, table, is_neox, fused, q_out, k_out, enable_pdl, solution, override)


def _is_written_directly(out: torch.Tensor) -> bool:
    """Not if the compiler could clone it wrongly, nor if its window could change with the number of tokens."""
    return isinstance(out.storage_offset(), int) and bool(root_of(out).storage_offset() == 0)


def _expand(q_out: torch.Tensor, k_out: torch.Tensor, k_cache: Any, v_cache: Any, *rest: Any) -> None:
    (q, k, *rotation), (v, *store), options = rest[4:10], rest[10:-3], rest[-3:]
    names = "q" if q is None else "q_rope_out", "k" if k is None else "k_rope_out", "k_buffer", "v_buffer"
    check_unmerged("apply_rope", dict(zip(names, (q_out, k_out, k_cache, v_cache), strict=True)))
    direct = _is_written_directly(q_out) and _is_written_directly(k_out)
    results = [out if direct else out.new_empty(out.shape) for out in (q_out, k_out)]
    if not direct:
        q, k = q_out if q is None else q, k_out if k is None else k
    if v is not None and kvcache.may_be_two_parts(k_cache, v_cache):
        v, *store = kvcache.apart_from(results, v, *store)  # The rotation could overwrite what the store reads.
        _opaque(*rooted(*results, None, None), q, k, *rotation, *_NO_STORE, *options)
        # A kernel or solution that was named for the rotation need not have a store.
        kvcache.expand(results[1], v, k_cache, v_cache, (), (), *store, options[0], None, None)
    else:
        _opaque(*rooted(*results, k_cache, v_cache), q, k, *rotation, v, *store, *options)
    if not direct:
        q_out.copy_(results[0])
        k_out.copy_(results[1])


_opaque = torch.library.custom_op("tskernel::rope", _rotate, mutates_args=_WRITTEN)
_traced = composite("rotate_and_store", _expand, torch.library.infer_schema(_rotate, mutates_args=_WRITTEN))
