"""Checks of the attention ops' tensors. They read no tensor's contents, so they also run on fake tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.formats import FP8_DTYPES, HALF_DTYPES, PLAIN_DTYPES, ROLES, offsets_fault
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable

Call = dict[str, Any]
"""The arguments of one call, by name."""
Layouts = Mapping[str, tuple[str, ...]]
"""The names of each tensor's axes. Axes of one name have one size, and a number stands for itself."""
Sizes = dict[str, int]

OFFSETS = ("batch + 1",)
FLOAT_DTYPES = (*PLAIN_DTYPES, torch.float64)


def measure(op: str, call: Call, layouts: Layouts) -> Sizes:
    """The size of each named axis. Raises if a rank is wrong or two tensors disagree. None is passed over."""
    sizes: Sizes = {}
    sources: dict[str, str] = {}
    for name, axes in layouts.items():
        if (tensor := call[name]) is None:
            continue
        if tensor.ndim != len(axes):
            raise ValueError(f"{op}: {name} must be {_show(axes)}, got shape {list(tensor.shape)}")
        for axis, size in zip(axes, tensor.shape, strict=True):
            if axes == OFFSETS:
                axis, size = "batch", size - 1
            if size < 0 or (axis.isdigit() and size != int(axis)):
                raise ValueError(f"{op}: {name} must be {_show(axes)}, got shape {list(tensor.shape)}")
            source = sources.setdefault(axis, name)
            if sizes.setdefault(axis, size) != size:
                raise ValueError(
                    f"{op}: {name} has {axis}={size} but {source} has {axis}={sizes[axis]}; {name} is {_show(axes)} "
                    f"with shape {list(tensor.shape)}, and {source} is {_show(layouts[source])} "
                    f"with shape {list(call[source].shape)}"
                )
    for axis, size in sizes.items():
        if (axis.endswith("_dim") or axis == "page_size") and size == 0:
            raise ValueError(f"{op}: {axis} must be at least 1, but {sources[axis]} has {axis}=0")
    return sizes


def _show(axes: tuple[str, ...]) -> str:
    return f"[{', '.join(axes)}]"


def check_dtypes(op: str, call: Call) -> None:
    """The queries, keys and values have dtypes that go together."""
    _, first, *others = ROLES[op]
    for name in ROLES[op]:
        if call[name].dtype not in (*PLAIN_DTYPES, *FP8_DTYPES):
            raise ValueError(
                f"{op}: {name} must be bfloat16, float16, float32, float8_e4m3fn or float8_e4m3fnuz, "
                f"got {call[name].dtype}"
            )
    q_dtype, kv_dtype = call["q"].dtype, call[first].dtype
    for name in others:
        if call[name].dtype != kv_dtype:
            raise ValueError(f"{op}: {first} is {kv_dtype} but {name} is {call[name].dtype}; they must have one dtype")
    has_cache = op.endswith("_with_kvcache")
    if q_dtype != kv_dtype and not (has_cache and q_dtype in HALF_DTYPES and kv_dtype in FP8_DTYPES):
        exception = ", except for 16-bit queries on an FP8 cache" if has_cache else ""
        raise ValueError(f"{op}: q is {q_dtype} but {first} is {kv_dtype}; they must have one dtype{exception}")


def check_index(op: str, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and tensor.dtype != torch.int32:
        raise ValueError(f"{op}: {name} must be int32, got {tensor.dtype}; convert it once with .int()")


def check_offsets(op: str, name: str, offsets: Sequence[int], tensor: str, rows: int) -> None:
    if fault := offsets_fault(offsets, rows, tensor):
        raise ValueError(f"{op}: {name} {fault}")


def check_heads(op: str, q_heads: int, kv_heads: int) -> None:
    if q_heads and (not kv_heads or q_heads % kv_heads):
        raise ValueError(f"{op}: the {q_heads} query heads must be a multiple of the {kv_heads} KV heads")


def check_sinks(op: str, sinks: torch.Tensor | None) -> None:
    if sinks is not None and sinks.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{op}: sinks must be bfloat16, float16, float32 or float64, got {sinks.dtype}")


def check_out(op: str, out: torch.Tensor, q: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not isinstance(out, torch.Tensor) or out.device != q.device:
        check_tensors(op, {"q": q, "out": out}, {})
    if out.shape != shape:
        raise ValueError(f"{op}: out must have shape {list(shape)}, got {list(out.shape)}")
    if out.dtype != dtype:
        raise ValueError(f"{op}: out must be {dtype} for {q.dtype} queries, got {out.dtype}")
    check_writable(op, "out", out)
