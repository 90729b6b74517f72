"""Gluon's instructions for Hopper, under names that hold from Triton 3.6 to 3.9."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.hopper_support.layouts import strides_of
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit

hopper: Any = gl and gl.nvidia.hopper
mbarrier: Any = hopper and hopper.mbarrier
tma: Any = hopper and hopper.tma
tma_load: Any = tma and (getattr(tma, "async_load", None) or tma.async_copy_global_to_shared)
tma_store: Any = tma and (getattr(tma, "async_store", None) or tma.async_copy_shared_to_global)
_host: Any = gl and importlib.import_module("triton.experimental.gluon.nvidia.hopper")

GROUP_ROWS = 64
"""The rows of one wgmma, which a warp group of four warps issues."""


def described(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], tile: Sequence[int]) -> Any:
    """What TMA needs to copy tiles of this view of `base`. Elements outside `shape` load as 0, and are not stored."""
    layout = gl.NVMMASharedLayout(min(tile[-1] * base.itemsize, 128), 8 * base.itemsize, len(tile))
    return _host.TensorDescriptor(base, list(shape), list(strides), list(tile), layout)


def tiles_of(tensor: torch.Tensor, *tile: int) -> Any:
    return described(tensor, tensor.shape, strides_of(tensor), tile)


@jit()
def zero_sums(COLUMNS: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """A warp group's 64 rows of sums, as wgmma holds them. An instruction takes 32 bytes of K: STEP values."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, STEP])
    return gl.full([64, COLUMNS], 0.0, gl.float32, layout)


@jit()
def row_numbers(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))


@jit()
def column_numbers(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))


@jit()
def pinned(values: gl.tensor) -> gl.tensor:
    """The same float32 values, which LLVM must have computed by here. It tends to put arithmetic off until its use."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@jit()
def store_rows(
    first: gl.tensor, stride: gl.tensor, values: gl.tensor, count: gl.tensor, width: gl.tensor | None = None
) -> None:
    """Write the first `count` rows, or their first `width` columns, from the address `first` on."""
    rows, columns = row_numbers(values)[:, None], column_numbers(values)[None, :]
    inside = rows < count if width is None else (rows < count) & (columns < width)
    gl.store(first + rows.to(gl.int64) * stride + columns, values.to(first.dtype.element_ty), mask=inside)
