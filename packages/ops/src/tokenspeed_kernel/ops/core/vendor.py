"""Calling a vendor library that compiles each variant of a kernel on first use, and the layouts that it can read."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from tokenspeed_kernel.ops.tensors import fresh_copy, on_device_of
from tokenspeed_kernel.platform import LibraryUnavailableError, load_library, mark_library_failed
from tokenspeed_kernel.registry import Priority

ON_REQUEST = Priority.PORTABLE - 1
"""Below the portable kernels, for wrappers that are slower, that synchronise, or that are not worth a compile."""

# The device on which each variant first ran.
first_devices: dict[Hashable, torch.device] = {}


@contextmanager
def calling(library: str, variant: Hashable, tensor: torch.Tensor) -> Iterator[ModuleType]:
    """The library, on the tensor's device. If a variant fails before it has ever run, the library leaves selection."""
    module = load_library(library)
    try:
        with on_device_of(tensor):
            yield module
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if variant in first_devices:
            raise
        reason = f"its kernel for {variant} did not build or run: {error}"
        mark_library_failed(library, reason)
        raise LibraryUnavailableError(library, reason) from error
    first_devices.setdefault(variant, tensor.device)


def has_aligned_heads(tensor: torch.Tensor) -> bool:
    """Whether each head is contiguous and starts on 16 bytes, as TMA and vector loads need."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % 16 == 0
        and all(tensor.shape[-1] <= stride < 2**31 and stride * tensor.itemsize % 16 == 0 for stride in outer)
    )


def with_aligned_heads(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if has_aligned_heads(tensor) else fresh_copy(tensor)


def is_dense(matrix: torch.Tensor) -> bool:
    """Whether a kernel that takes a bare pointer, and loads up to 32 bytes at once, can use the matrix as it lies."""
    return matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 32 == 0


def dense(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix itself if `is_dense`, else a copy."""
    matrix = matrix.detach()
    return matrix if is_dense(matrix) else fresh_copy(matrix)


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For an output and an input, which the ops hand over either identical or apart."""
    return a.data_ptr() == b.data_ptr()


@contextmanager
def writing(out: torch.Tensor, directly: bool, start: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
    """Where a library writes: `out` itself, or a contiguous tensor that is copied there afterwards.

    For a kernel that works in place, it holds the values of `start`.
    """
    out = out.detach()
    target = out if directly else out.new_empty(out.shape)
    if start is not None and not is_same(target, start):
        target.copy_(start.detach())
    yield target
    if not directly:
        out.copy_(target)
