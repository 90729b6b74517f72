"""What the declarations of the five softmax attention ops share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import formats, traits
from tokenspeed_kernel.ops.attention.formats import FP8_DTYPES, HALF_DTYPES, PLAIN_DTYPES, ROLES
from tokenspeed_kernel.ops.core.arguments import FLAG, Call, Dynamic, Input, Problem, Scalar, Sizes, Static
from tokenspeed_kernel.ops.core.scalars import check_range, count, describe, float32, is_number
from tokenspeed_kernel.ops.tensors import as_factor, fresh_copy, is_capturing

DTYPES = (*PLAIN_DTYPES, *FP8_DTYPES)
INDEX = (torch.int32,)
_FACTOR_DTYPES = (*PLAIN_DTYPES, torch.float64)
_SCALES = ("q_scale", "k_scale", "v_scale")
_VECTORS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv", "cache_seqlens", "sinks")
# Longer than any sequence, and a position minus this still fits the kernels' 32-bit arithmetic.
_WIDEST_WINDOW = 2**30


def window(op: str, name: str, value: Any) -> int:
    if not (type(value) is int or is_number(value, Integral)) or value < -1:
        raise ValueError(f"{op}: {name} must be an integer of 0 or more, or -1 for none, got {describe(value)}")
    return int(value) if value <= _WIDEST_WINDOW else _WIDEST_WINDOW


def cap(op: str, name: str, value: Any) -> float:
    check_range(op, name, value, divides=True)
    if not (type(value) is float or is_number(value, Real)) or not 0 <= value < math.inf:
        raise ValueError(f"{op}: {name} must be a positive finite number, or 0 for none, got {describe(value)}")
    return float(value)


def _scale(op: str, name: str, value: Any) -> float:
    if type(value) is float or is_number(value, Real):
        return float32(op, name, value)
    raise _not_a_scale(op, name, value)


def _not_a_scale(op: str, name: str, value: Any) -> ValueError:
    return ValueError(
        f"{op}: {name} must be a number or a float tensor of one element, got {describe(value)}; "
        "scales per head, token or block are not supported"
    )


OFFSETS = Input("batch+1", INDEX)
MAXIMUM = Dynamic(int, count)
SCALE = Scalar(float, _scale)
PAGING: dict[str, Any] = {"page_table": Input("batch table_width", INDEX), "cache_seqlens": Input("batch", INDEX)}
OPTIONS: dict[str, Any] = {
    "window_left": Static(int, window),
    "logit_cap": Static(float, cap),
    "sinks": Input("num_q_heads", _FACTOR_DTYPES, optional=True),
    "return_lse": FLAG,
    "q_scale": SCALE,
    "k_scale": SCALE,
}


def out_dtype(a: Call) -> torch.dtype:
    return formats.output_dtype(a.q.dtype)


def in_graph(q: torch.Tensor) -> bool:
    """The `context` of an op that has kernels which read lengths on the host."""
    return is_capturing(q)


def check(op: str, a: Call, size: Sizes) -> None:
    role = ROLES[op][1]
    q_dtype, kv_dtype, has_cache = a.q.dtype, getattr(a, role).dtype, op.endswith("_with_kvcache")
    if q_dtype != kv_dtype and not (has_cache and q_dtype in HALF_DTYPES and kv_dtype in FP8_DTYPES):
        exception = ", except for 16-bit queries on an FP8 cache" if has_cache else ""
        raise ValueError(f"{op}: q is {q_dtype} but {role} is {kv_dtype}; they must have one dtype{exception}")
    for axis in "head_dim", "qk_head_dim", "v_head_dim", "page_size":
        if getattr(size, axis, 1) == 0:
            raise ValueError(f"{op}: {axis} must be at least 1, got 0")
    if a.traced:  # The rest is checked when the graph runs.
        return
    q_heads, kv_heads = size.num_q_heads, size.num_kv_heads
    if q_heads and (not kv_heads or q_heads % kv_heads):
        raise ValueError(f"{op}: the {q_heads} query heads must be a multiple of the {kv_heads} KV heads")
    for name in _SCALES:
        scale = getattr(a, name, None)
        if isinstance(scale, torch.Tensor) and (scale.numel() != 1 or scale.dtype not in _FACTOR_DTYPES):
            raise _not_a_scale(op, name, scale)
    if a.softmax_scale is None:
        a.softmax_scale = 1 / math.sqrt(size.head_dim)


def without_keys(a: Call, out: torch.Tensor, lse: torch.Tensor | None = None) -> None:
    out.zero_()
    if lse is not None:
        lse[...] = -math.inf if a.sinks is None else a.sinks.detach()


def problem(op: str, a: Call, size: Sizes, options: dict[str, object], **shape: int) -> Problem:
    """`options` are the op's own traits, and `shape` the sizes to record after the batch."""
    kv_dtype, values = getattr(a, ROLES[op][1]).dtype, vars(a)
    scales = {name: values[name] for name in _SCALES if values.get(name) is not None}
    limits = {"graph_capture": options.pop("graph_capture")} if "graph_capture" in options else {}
    options |= traits.option_traits(
        window_left=a.window_left,
        logit_cap=a.logit_cap,
        has_sinks=a.sinks is not None,
        has_scales=bool(scales),
        return_lse=a.return_lse,
    )
    shape = {"batch": size.batch, **shape}
    if a.window_left >= 0:
        shape["window_left"] = a.window_left

    views: dict[str, Any] = {}
    for name in _VECTORS:
        if (vector := values.get(name)) is not None and not vector.is_contiguous():
            views[name] = torch.Tensor.contiguous
    for name, scale in scales.items():
        if isinstance(scale, torch.Tensor) and (scale.ndim != 1 or scale.dtype != torch.float32):
            views[name] = partial(as_factor, device=scale.device)
    bounds = None
    if "page_table" in values:
        if a.page_table.stride(1) != 1:
            views["page_table"] = fresh_copy
        bounds = partial(_kv_len, shape["q_len"], size.table_width * size.page_size)
    signature = formats.signature(op, a.q.dtype, kv_dtype)
    return Problem(signature, shape, options, limits, views, dtype=kv_dtype, bounds=bounds)


def _kv_len(q_len: int, capacity: int, operands: Mapping[str, Any]) -> dict[str, int]:
    """The lengths are on the device, so this is the tightest bound that the host has."""
    return {"kv_len": min(max(operands["max_seqlen_k"], q_len), capacity)}
