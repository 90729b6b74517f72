"""Tracing an op that writes into views, around three faults of torch 2.11's compiler. Each gives wrong results.

- It rebuilds a written view at an absolute offset, and then adds that of the graph input, or drops it if symbolic.
  So an op is given the view's root and a `Window`, and rebuilds the view itself.
- Of an op's graph inputs that lie in one allocation, it writes only the first in place and clones the others whole.
  So such inputs are written by one op each.
- It clones a graph input from the wrong address unless that starts where its allocation does.

Roots are known only once the graph's inputs are, so the op enters the graph as a composite, which is expanded then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

Window = Sequence[int]
"""A view's sizes, strides and offset from its root. It is empty for the root itself."""

_LIBRARY = torch.library.Library("tskernel", "FRAGMENT")


def composite(name: str, expand: Callable[..., None], schema: str) -> Callable[..., None]:
    """Register `tskernel::<name>` as whatever ops `expand` calls."""
    _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, expand, "CompositeImplicitAutograd")
    op: Callable[..., None] = getattr(torch.ops.tskernel, name).default
    return op


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """Within a composite: the graph input or result that a tensor is a view of, or else the tensor."""
    # Inference mode tracks no views, so there functionalization keeps the base in an attribute of its own.
    base = getattr(tensor, "_inference_mode_base", None) if tensor._base is None else tensor._base
    return tensor if base is None or base.dtype != tensor.dtype else base


def window_of(tensor: torch.Tensor) -> Window:
    """This fixes the offset, so the graph is compiled again if that changes."""
    if (root := root_of(tensor)) is tensor:
        return []
    return [*tensor.shape, *tensor.stride(), int(tensor.storage_offset() - root.storage_offset())]


def through(root: torch.Tensor, window: Window) -> torch.Tensor:
    if not window:
        return root
    rank = len(window) // 2
    return root.detach().as_strided(window[:rank], window[rank:-1], root.storage_offset() + window[-1])
