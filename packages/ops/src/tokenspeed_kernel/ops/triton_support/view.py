"""A tensor and its strides as one kernel argument."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.triton_support.library import jit, tl


class View(NamedTuple):
    """Up to three axes. A stride of 0 repeats the data along that axis."""

    data: Any
    batch_stride: int
    row_stride: int
    column_stride: int


def view(tensor: torch.Tensor) -> View:
    """The view of [batch, rows, columns], [rows, columns] or [columns]."""
    strides = (0, 0, *tensor.stride())
    return View(tensor, strides[-3], strides[-2], strides[-1])


@jit()
def address(v: View, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to v[batch, row, column]. Offsets are 64-bit, since any axis can pass 2^31 elements."""
    start = v.data + tl.cast(batch, tl.int64) * v.batch_stride
    return start + tl.cast(row, tl.int64) * v.row_stride + tl.cast(column, tl.int64) * v.column_stride
