"""Tracing an op that writes into views, around four faults of torch 2.11's compiler. Each gives wrong results.

- It rebuilds a written view at an absolute offset, and then adds that of the graph input, or drops it if symbolic.
  So an op is given the view's root and a `Window`, and rebuilds the view itself.
- It computes a root anew for each argument that names it, and keeps the writes into only one. So each is named once.
- Of an op's graph inputs that lie in one allocation, it writes only the first in place and clones the others whole.
  So such inputs are written by one op each.
- It clones a graph input from the wrong address unless that starts where its allocation does.

Roots are known only once the graph's inputs are, so the op enters the graph as a composite, which is expanded then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.internals import view_base

Window = Sequence[int]
"""Which of an op's roots a view has. Unless it is that root, its offset from it, its sizes and its strides follow."""

_LIBRARY = torch.library.Library("tskernel", "FRAGMENT")


def composite(name: str, expand: Callable[..., None], schema: str) -> Callable[..., None]:
    """Register `tskernel::<name>` as whatever ops `expand` calls.

    torch's compile cache on disk does not see inside it, so a change to what it calls needs a new name.
    """
    _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, expand, "CompositeImplicitAutograd")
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
