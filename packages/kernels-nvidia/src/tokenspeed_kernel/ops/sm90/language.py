"""Gluon's instructions for Hopper, under names that hold from Triton 3.6 to 3.9."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.sm90.layouts import strides_of
from tokenspeed_kernel.ops.triton_support import View, address, prefetch
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit

hopper: Any = gl and gl.nvidia.hopper
mbarrier: Any = hopper and hopper.mbarrier
tma: Any = hopper and hopper.tma
tma_load: Any = tma and (getattr(tma, "async_load", None) or tma.async_copy_global_to_shared)
tma_store: Any = tma and (getattr(tma, "async_store", None) or tma.async_copy_shared_to_global)
async_copy: Any = hopper and hopper.async_copy
async_load: Any = async_copy and (getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared)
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
    """A warp group's accumulator of 64 rows, as wgmma holds it. An instruction takes 32 bytes of K: STEP values."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, STEP])
    return gl.full([64, COLUMNS], 0.0, gl.float32, layout)


@jit()
def row_numbers(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))


@jit()
def column_numbers(tile: gl.tensor) -> gl.tensor:
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))


@jit()
def lanes(COUNT: gl.constexpr) -> gl.tensor:
    """The numbers below COUNT, spread over this partition's threads."""
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@jit()
def cache_lines(ROWS: gl.constexpr, WIDTH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and column numbers of a tile that is 128 bytes wide, with 16 of them to a thread."""
    layout: gl.constexpr = gl.BlockedLayout([1, WIDTH // 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@jit()
def prefetch_rows(
    v: View, first: gl.tensor, N: gl.tensor, K: gl.tensor, ROWS: gl.constexpr, LINES: gl.constexpr
) -> None:
    """Start moving the first cache lines of some rows of an N x K matrix of bytes into L2.

    It may precede the wait for the kernel before, even one that writes them, because every SM reads through the one L2.
    """
    line = lanes(ROWS * LINES)
    prefetch(address(v, 0, gl.minimum(first + line // LINES, N - 1), gl.minimum(line % LINES * 128, K - 1)))


@jit()
def pinned(values: gl.tensor) -> gl.tensor:
    """The same float32 values, which LLVM must have computed by here. It tends to put arithmetic off until its use."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@jit()
def reciprocal(values: gl.tensor) -> gl.tensor:
    """Good to one unit in the last place, in one instruction. A division takes six."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [values], gl.float32, True, 1)


@jit()
def for_storing(values: gl.tensor) -> gl.tensor:
    """A warp group's tile with 16 adjacent bytes in each thread."""
    RUN: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    ACROSS: gl.constexpr = values.shape[1] // RUN
    return gl.convert_layout(values, gl.BlockedLayout([1, RUN], [32 // ACROSS, ACROSS], [4, 1], [1, 0]))


@jit()
def store_rows(
    first: gl.tensor, stride: gl.tensor, values: gl.tensor, count: gl.tensor, width: gl.tensor | None = None
) -> None:
    """Write the first `count` rows, or their first `width` columns, from the address `first` on."""
    rows, columns = row_numbers(values)[:, None], column_numbers(values)[None, :]
    inside = rows < count if width is None else (rows < count) & (columns < width)
    gl.store(first + rows.to(gl.int64) * stride + columns, values.to(first.dtype.element_ty), mask=inside)
