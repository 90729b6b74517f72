"""What the ops that work row by row share: choosing a kernel for any number of rows, and writing into `out`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.core.aliasing import may_share_elements
from tokenspeed_kernel.ops.core.dispatch import Dispatcher
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.ops.tensors import check_writable


def row_dispatcher(
    family: str, mode: str, x: torch.Tensor, traits: Mapping[str, object], override: str | None, solution: str | None
) -> Dispatcher:
    """For `quantization.calling.invoke` and a kernel that fills an `out` of [M, K]."""
    return Dispatcher(
        family,
        mode,
        signature(x.dtype),
        device=x.device,
        dtype=x.dtype,
        shape=_measure,
        size=lambda call: call[1]["out"].shape,
        traits=traits,
        solution=solution,
        override=override,
    )


def _measure(call: tuple[Any, ...]) -> dict[str, int]:
    M, K = call[1]["out"].shape
    return {"M": M, "K": K}


def check_like(op: str, name: str, tensor: torch.Tensor | None, x: torch.Tensor, shape: tuple[int, ...]) -> None:
    """An optional tensor must have x's dtype and this shape."""
    if tensor is None:
        return
    if tensor.dtype != x.dtype:
        raise ValueError(f"{op}: {name} must be {x.dtype}, like the input, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape and dtype are the same memory, element for element."""
    return a is b or (a.data_ptr() == b.data_ptr() and a.stride() == b.stride())


def writable_rows(
    op: str,
    name: str,
    out: torch.Tensor | None,
    replaceable: tuple[torch.Tensor, ...],
    others: tuple[torch.Tensor | None, ...],
) -> torch.Tensor | None:
    """A non-empty `out` as the matrix that a kernel can write, or None if the result must be computed elsewhere.

    It may be exactly one of `replaceable`. It may not otherwise overlap those, nor `others`.
    """
    if out is None:
        return None
    check_writable(op, name, out)
    for tensor in replaceable:
        if not same_elements(out, tensor) and may_share_elements(out, tensor):
            return None
    for other in others:
        if other is not None and may_share_elements(out, other):
            return None
    if out.ndim == 2:
        return out
    try:
        return out.view(-1, out.shape[-1])
    except RuntimeError:  # No one stride steps through its rows.
        return None


def new_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def deliver(rows: torch.Tensor, direct: torch.Tensor | None, out: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    """The result with x's leading axes, in `out` if there is one. `direct` is what `writable_rows` gave."""
    if direct is not None and out is not None:
        mark_written(out)
        return out
    return copied(rows if x.ndim == 2 else rows.view(*x.shape[:-1], -1), out)


def copied(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    out.detach().copy_(result)
    return out
