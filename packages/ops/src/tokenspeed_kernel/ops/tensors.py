"""Checks and layout helpers that ops and kernel wrappers share."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext

import torch

_this_thread = threading.local()
_ALREADY_THERE = nullcontext()


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def check_tensors(op: str, required: dict[str, object], optional: dict[str, object]) -> None:
    """Raise unless the named arguments are tensors on one device. Optional ones may be None."""
    first, device = "", None
    for name, value in (required | optional).items():
        if not isinstance(value, torch.Tensor):
            if value is not None or name in required:
                raise TypeError(f"{op}: {name} must be a torch.Tensor, not {type(value).__name__}")
        elif device is None:
            first, device = name, value.device
        elif value.device != device:
            raise ValueError(f"{op}: {name} is on {value.device} but {first} is on {device}; move them to one device")


def check_writable(op: str, name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        for axis, size in enumerate(tensor.shape):
            if size > 1 and tensor.stride(axis) == 0:
                raise ValueError(
                    f"{op}: {name} is an expanded view, so its elements share memory; pass a tensor of its own"
                )


def as_factor(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    """A number or a one-element tensor as the float32 tensor of shape (1,) that kernels take."""
    if isinstance(value, torch.Tensor):
        return value.reshape(1).float()
    return torch.full((1,), value, dtype=torch.float32, device=device)


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Make the tensor's GPU the current one. Triton and vendor libraries launch on the current device."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    if tensor.is_cuda:
        bind_context()
    return _ALREADY_THERE


def bind_context() -> None:
    """Encoding a tensor map needs the CUDA context that a thread gets only with its first call of the runtime."""
    if not hasattr(_this_thread, "has_context") and torch.cuda.is_initialized():
        torch.cuda.is_current_stream_capturing()
        _this_thread.has_context = True


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_aligned_rows(tensor: torch.Tensor) -> bool:
    """Whether each row of a matrix is contiguous and starts on 16 bytes, as TMA and vector loads need."""
    row_stride = tensor.stride(-2)
    return (
        tensor.stride(-1) == 1
        and tensor.shape[-1] <= row_stride < 2**31
        and (row_stride * tensor.itemsize | tensor.data_ptr()) % 16 == 0
    )


def fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the default strides. `contiguous()` would keep a misaligned start and the stride of a lone row."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def with_aligned_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The matrix itself if `has_aligned_rows`, else a copy. Its rows must be a multiple of 16 bytes long."""
    return tensor if has_aligned_rows(tensor) else fresh_copy(tensor)


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the address ranges of two non-empty tensors meet."""
    distance = b.data_ptr() - a.data_ptr()
    return abs(distance) < span(a if distance >= 0 else b)


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + steps) * tensor.itemsize


def add_bias(result: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Add a bias of [N] to [M, N], or of [batch, N] to [batch, M, N], in place."""
    return result if bias is None else result.add_(bias.detach().unsqueeze(-2))
