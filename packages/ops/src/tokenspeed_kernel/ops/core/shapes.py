"""Checking a call's tensors against their declarations. No contents are read, so fake tensors do too."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import Call, Input, Layout, Result, Sizes


@functools.cache
def parse(axes: str) -> tuple[str | None, tuple[tuple[str, int], ...]]:
    """The name of the leading axes, and each other axis as (name, what is added to it). A number has the name ""."""
    words = axes.split()
    leading = words.pop(0)[1:] if words and words[0].startswith("*") else None
    parts = [("", word) if word.isdigit() else word.partition("+")[::2] for word in words]
    return leading, tuple((name, int(added or 0)) for name, added in parts)


def measure(op: str, inputs: Mapping[str, Input], values: Mapping[str, Any]) -> Sizes:
    """The sizes of the inputs' axes. For "*M", `M` is the product and `leading` the axes themselves."""
    sizes: dict[str, Any] = {"": 0}
    for name, declared in inputs.items():
        if (tensor := values[name]) is None:
            continue
        if declared.like is not None:
            like = values[declared.like]
            check_dtype(op, name, tensor, declared.like, values)
            check_shape(op, name, tensor, like.shape)
            continue
        if declared.dtypes is not None:
            check_dtype(op, name, tensor, declared.dtypes, values)
        if declared.axes is not None and not _bind(tensor.shape, declared.axes, sizes):
            raise ValueError(f"{op}: {name} {_misfit(name, inputs, values)}")
    del sizes[""]
    return Sizes(**sizes)


def _bind(shape: torch.Size, axes: str, sizes: dict[str, Any]) -> bool:
    leading, named = parse(axes)
    extra = len(shape) - len(named)
    if extra < 0 or (extra and leading is None):
        return False
    if leading is not None:
        if sizes.setdefault("leading", shape[:extra]) != shape[:extra]:
            return False
        sizes[leading] = math.prod(shape[:extra])
    for index, (axis, added) in enumerate(named, extra):
        size = shape[index] - added if added else shape[index]
        if axis not in sizes:
            if added and size < 0:
                return False
            sizes[axis] = size
        elif sizes[axis] != size:
            return False
    return True


def _misfit(name: str, inputs: Mapping[str, Input], values: Mapping[str, Any]) -> str:
    """What the inputs before this one ask of its shape."""
    sizes: dict[str, Any] = {"": 0}
    sources: dict[str, str] = {}
    for other in list(inputs)[: list(inputs).index(name)]:
        if values[other] is not None and (axes := inputs[other].axes) is not None:
            _bind(values[other].shape, axes, sizes)
            sources = dict.fromkeys(sizes, other) | sources
    shape, (leading, named) = list(values[name].shape), parse(inputs[name].axes or "")
    if leading and len(shape) < len(named):
        return f"must have at least {'one axis' if len(named) == 1 else f'{len(named)} axes'}, got shape {shape}"
    wanted = [*map(str, sizes.get("leading", ["..."]))] if leading else []
    wanted += [str(sizes[axis] + n) if axis in sizes else f"{axis} + {n}" if n else axis for axis, n in named]
    known = [f"{sources[axis]} has {axis}={sizes[axis]}" for axis, _ in named if axis and axis in sizes]
    return "; ".join([f"must have shape [{', '.join(wanted)}], got {shape}", *known])


def check_dtype(
    op: str, name: str, tensor: torch.Tensor, allowed: Collection[torch.dtype] | str, values: Mapping[str, Any]
) -> None:
    if isinstance(allowed, str):
        if tensor.dtype != (dtype := values[allowed].dtype):
            raise ValueError(f"{op}: {name} must be {dtype}, like {allowed}, got {tensor.dtype}; convert one of them")
    elif tensor.dtype not in allowed:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in allowed)
        raise ValueError(f"{op}: {name} must be {', '.join(others)}{' or ' * bool(others)}{last}, got {tensor.dtype}")


def check_shape(op: str, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")


def layout_of(result: Result, call: Call, sizes: Sizes) -> Layout:
    if result.layout is not None:
        return result.layout(call, sizes)
    if result.like is not None:
        like = getattr(call, result.like)
        return Layout(like.shape, like.dtype)
    assert result.axes is not None and result.dtype is not None
    dtype = result.dtype
    if not isinstance(dtype, torch.dtype):
        dtype = getattr(call, dtype).dtype if isinstance(dtype, str) else dtype(call)
    leading, last = _sizes(result.axes, sizes)
    return Layout((*sizes.leading, *last) if leading else last, dtype)


def flattened(axes: str, sizes: Sizes) -> tuple[int, ...] | None:
    """The shape in which a kernel gets a tensor with these axes, or None if it gets it as it is."""
    if axes[:1] != "*" or len(sizes.leading) == 1:
        return None
    return -1, *_sizes(axes, sizes)[1]  # With -1, plans for other lengths share the view.


def _sizes(axes: str, sizes: Sizes) -> tuple[str | None, tuple[int, ...]]:
    leading, named = parse(axes)
    return leading, tuple([getattr(sizes, axis) + added if axis else added for axis, added in named])
