"""Writing into a caller's tensors, so that autograd and `torch.compile` see it.

Tracing works around five faults of torch 2.11's compiler, each of which gives wrong results.

- It rebuilds a written view at an absolute offset, and then adds that of the graph input, or drops it if symbolic.
  So an op is given the view's root and a `Window`, and rebuilds the view itself.
- It computes a root anew for each argument that names it, and keeps the writes into only one. So each is named once.
- Of an op's graph inputs that lie in one allocation, it writes only the first in place and clones the others whole.
  So such inputs are written by one op each.
- It clones a graph input from the wrong address unless that starts where its allocation does.
- It merges graph inputs that may overlap, and fixes their offsets. `check_unmerged` keeps writes out of such graphs.

Roots are known only once the graph's inputs are, so the op enters the graph as a composite, which is expanded then.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.autograd.graph import increment_version

from tokenspeed_kernel.ops.internals import example, trace_of, view_base

Window = Sequence[int]
"""Which of an op's roots a view has. Unless it is that root, its offset from it, its sizes and its strides follow."""

_LIBRARY = torch.library.Library("tskernel", "FRAGMENT")

mark_written = increment_version
"""Move the version counters of a tensor, or a tuple of them, that a kernel has written behind torch's back."""


def copy_each(
    op: str, outputs: Mapping[str, torch.Tensor | None], results: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """In a trace: each result, in the caller's output if there is one.

    One composite copies them all, so that no graph break falls between them.
    """
    pairs = list(zip(outputs.values(), results, strict=True))
    names = " ".join([name for name, out in outputs.items() if out is not None])
    if names:
        targets = [as_target(op, name, out) for name, out in outputs.items() if out is not None]
        sources = [result for out, result in pairs if out is not None]
        _traced_copy(op, names, targets, sources)
    return [result if out is None else out for out, result in pairs]


def is_pending(x: object) -> bool:
    """Whether it is the result of a functional collective."""
    return hasattr(type(x), "trigger_wait")


def as_target(op: str, name: str, out: torch.Tensor) -> torch.Tensor:
    """In a trace: a tensor as the composite that writes it takes it."""
    if is_pending(out):  # Each use would wait anew, and get a tensor that lacks the write.
        refuse(
            f"{op}: {name} is the pending result of a collective, which torch.compile cannot write into; "
            "pass its trigger_wait() to the compiled function"
        )
    return without_grad(out)


def without_grad(tensor: torch.Tensor) -> torch.Tensor:
    """In a trace, a needless `detach` would hide from the compiler which tensor a written view belongs to."""
    return tensor.detach() if tensor.requires_grad else tensor


def composite(name: str, expand: Callable[..., None], schema: str) -> Callable[..., None]:
    """Register `tskernel::<name>` as whatever ops `expand` calls.

    torch's compile cache on disk does not see inside it, so a change to what it calls needs a new name.
    """

    def kernel(*args: Any) -> None:
        # After a graph break this runs eagerly, and Dynamo would compile `expand` as a function of its own.
        torch.compiler.disable(expand)(*args)

    _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    _LIBRARY.impl(name, kernel, "Negative")  # In inference mode torch would otherwise resolve the bit first.
    op: Callable[..., None] = getattr(torch.ops.tskernel, name).default
    return op


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """Within a composite: the graph input or result that a tensor is a view of, or else the tensor."""
    base = view_base(tensor)
    return tensor if base is None or base.dtype != tensor.dtype else base


def rooted(*views: torch.Tensor | None) -> tuple[Any, ...]:
    """Views as an op's arguments: their roots, and then their windows. A root that repeats is given as None.

    This fixes the offsets, so the graph is compiled again if one changes.
    """
    roots: list[torch.Tensor | None] = []
    windows: list[Window] = []
    for view in views:
        if view is None:
            roots.append(None)
            windows.append([])
            continue
        root = root_of(view)
        place = next((index for index, other in enumerate(roots) if other is root), len(roots))
        roots.append(root if place == len(roots) else None)
        offset = [] if root is view else [int(view.storage_offset() - root.storage_offset())]
        windows.append([place, *offset, *view.shape, *view.stride()] if offset else [place])
    return *roots, *windows


def through(roots: Sequence[torch.Tensor | None], window: Window) -> torch.Tensor:
    """One of the views that `rooted` took."""
    root = roots[window[0]]
    assert root is not None
    if len(window) == 1:
        return root
    strides_at = len(window) // 2 + 1
    return root.detach().as_strided(window[2:strides_at], window[strides_at:], root.storage_offset() + window[1])


def _copy(op: str, names: str, outputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    check_unmerged(op, dict(zip(names.split(), outputs, strict=True)))
    for out, result in zip(outputs, results, strict=True):
        out.copy_(result)


def _refuse(message: str) -> None:
    raise TypeError(message)


refuse = composite("refuse", _refuse, "(str message) -> ()")
"""Raise a TypeError in a trace. After a plain `raise`, Dynamo would run the op half compiled and half eagerly."""

_traced_copy = composite("copy_into", _copy, "(str op, str names, Tensor(a!)[] outputs, Tensor[] results) -> ()")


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
