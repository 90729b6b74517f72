"""Keeping writes out of graphs whose inputs torch 2.11 would merge.

If a graph writes into an allocation, and two of its inputs in there may overlap, torch replaces all of those inputs by
the allocation. It compiles their offsets in and guards none, so a call with other views writes into the first ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tokenspeed_kernel.ops.internals import example, trace_of

# For each graph that is being traced: the storages that ops write, with the op and the argument.
_written: WeakKeyDictionary[Any, dict[torch.UntypedStorage, tuple[str, str]]] = WeakKeyDictionary()


class _Layout(NamedTuple):
    offset: int
    shape: list[Any]
    strides: list[Any]


def check_unmerged(op: str, outputs: Mapping[str, Any]) -> None:
    """Within the composite that writes them: raise if an output lies in inputs that torch would merge.

    Dynamo answers a NotImplementedError by ending the graph and running the composite eagerly, unless `fullgraph` is
    set. It meets inputs one by one, so the check is repeated once they are all known, when the graph is functionalized.
    """
    if (trace := trace_of(next(iter(outputs.values())))) is None:
        return
    if trace.is_functionalized:
        written = _written.pop(trace.graph, {})
    else:
        written = {x.untyped_storage(): (op, name) for name, x in outputs.items() if x is not None}
        _written.setdefault(trace.graph, {}).update(written)
    for storage, (writer, name) in written.items():
        layouts = [_layout(x) for x in trace.inputs if x.layout is torch.strided and x.untyped_storage() is storage]
        if any(_may_overlap(a, b) for a, b in combinations(layouts, 2)):
            raise NotImplementedError(
                f"{writer}: {name} lies in an allocation of which the compiled function gets several interleaved or "
                "overlapping views. torch.compile would fix their offsets, and a call with other views would write "
                "into these. Pass one tensor that holds them all and slice it inside the function, or give "
                f"{name} an allocation of its own"
            )


def _layout(x: torch.Tensor) -> _Layout:
    return _Layout(example(x.storage_offset()) or 0, [*map(example, x.shape)], [*map(example, x.stride())])


def _may_overlap(a: _Layout, b: _Layout) -> bool:
    """As torch judges it: it tells apart only ranges of addresses, and columns of one matrix."""
    low, high = (a, b) if a.offset <= b.offset else (b, a)
    distance = high.offset - low.offset
    if 0 in low.shape + high.shape:
        return False
    if None in low.shape + low.strides + high.shape:
        return True
    if distance > sum((size - 1) * stride for size, stride in zip(low.shape, low.strides, strict=True)):
        return False
    if low.strides != high.strides or low.strides[1:] != [1] or distance < low.shape[1]:
        return True
    return bool(distance % low.strides[0] + high.shape[1] > low.strides[0])
