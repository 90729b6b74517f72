"""What the declarations of the five softmax attention ops share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import formats, traits
from tokenspeed_kernel.ops.attention.formats import FP8_CACHE_DTYPES, FP8_DTYPES, HALF_DTYPES, PLAIN_DTYPES, ROLES
from tokenspeed_kernel.ops.core.arguments import FLAG, Call, Dynamic, Input, Problem, Scalar, Sizes, Static
from tokenspeed_kernel.ops.core.scalars import check_range, count, describe, float32, is_number
from tokenspeed_kernel.ops.tensors import as_factor, fresh_copy, is_capturing

DTYPES = (*PLAIN_DTYPES, *FP8_DTYPES)
CACHE_DTYPES = (*PLAIN_DTYPES, *FP8_CACHE_DTYPES)
INDEX = (torch.int32, torch.int64)
_FACTOR_DTYPES = (*PLAIN_DTYPES, torch.float64)
_SCALES = ("q_scale", "k_scale", "v_scale")
_CONTIGUOUS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv", "cache_seqlens", "cache_leftpad", "sinks", "tree_mask")
_INDICES = ("cu_seqlens", "cu_seqlens_q", "page_table", "cache_seqlens", "cache_leftpad")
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


def _not_a_scale(op: str, name: str, value: Any, sizes: str = "") -> ValueError:
    return ValueError(
        f"{op}: {name} must be a number or a float tensor of one element, [num_kv_heads] or [batch, num_kv_heads]"
        f"{sizes}, got {describe(value)}; scales per token or block are not supported"
    )


OFFSETS = Input("batch+1", INDEX)
MAXIMUM = Dynamic(int, count)
SCALE = Scalar(float, _scale)
PAGING: dict[str, Any] = {
    "page_table": Input("batch table_width", INDEX, optional=True),
    "cache_seqlens": Input("batch", INDEX),
}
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
    if q_dtype != kv_dtype and not (has_cache and q_dtype in HALF_DTYPES and kv_dtype in FP8_CACHE_DTYPES):
        exception = ", except for 16-bit queries on an FP8 cache" if has_cache else ""
        raise ValueError(f"{op}: q is {q_dtype} but {role} is {kv_dtype}; they must have one dtype{exception}")
    has_table = has_cache and a.page_table is not None  # A dense cache may start out empty.
    for axis in "head_dim", "qk_head_dim", "v_head_dim", *["page_size"] * has_table:
        if getattr(size, axis, 1) == 0:
            raise ValueError(f"{op}: {axis} must be at least 1, got 0")
    if a.traced:  # The rest is checked when the graph runs.
        return
    q_heads, kv_heads = size.num_q_heads, size.num_kv_heads
    if q_heads and (not kv_heads or q_heads % kv_heads):
        raise ValueError(f"{op}: the {q_heads} query heads must be a multiple of the {kv_heads} KV heads")
    if has_cache and not has_table and size.pages < size.batch:
        raise ValueError(
            f"{op}: without a page_table, request b has page b, but {role} has {size.pages} pages "
            f"for {size.batch} requests"
        )
    for name in _SCALES:
        if isinstance(scale := getattr(a, name, None), torch.Tensor):
            fits = scale.numel() == 1 or scale.shape in ((kv_heads,), (size.batch, kv_heads))
            if not fits or scale.dtype not in _FACTOR_DTYPES:
                raise _not_a_scale(op, name, scale, f", here [{size.batch}, {kv_heads}]")
    if a.softmax_scale is None:
        a.softmax_scale = 1 / math.sqrt(size.head_dim)


def without_keys(a: Call, out: torch.Tensor, lse: torch.Tensor | None = None) -> None:
    out.zero_()
    if lse is not None:
        lse[...] = -math.inf if a.sinks is None else a.sinks.detach()


def page_size(op: str, a: Call, size: Sizes) -> int:
    """As a trait and a recorded size. It is 0 for a dense cache, whose length may change with every call."""
    return 0 if formats.is_dense(getattr(a, ROLES[op][1]), a.page_table) else int(size.page_size)


def _features(op: str, a: Call, size: Sizes) -> frozenset[str]:
    values = vars(a)
    indices = map(values.get, (*_INDICES, "cu_seqlens_kv") if op == "mla_prefill" else _INDICES)
    used = {
        "int64_indices": any(x is not None and x.dtype == torch.int64 for x in indices),
        "head_scales": any(isinstance(x, torch.Tensor) and x.numel() > 1 for x in map(values.get, _SCALES)),
        "non_causal": not values.get("is_causal", True),
        "window_right": values.get("window_right", -1) >= 0,
        "v_head_dim": getattr(size, "v_head_dim", None) != getattr(size, "head_dim", None),
        "dense_cache": values.get("page_table") is None,
        "cache_leftpad": values.get("cache_leftpad") is not None,
        "tree_mask": values.get("tree_mask") is not None,
    }
    return frozenset(name for name in traits.FEATURES[op] if used[name])


def problem(op: str, a: Call, size: Sizes, options: dict[str, object], **shape: int) -> Problem:
    """`options` are the op's own traits, and `shape` the sizes to record after the batch."""
    kv_dtype, values, features = getattr(a, ROLES[op][1]).dtype, vars(a), _features(op, a, size)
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
    # A feature adds to the keywords and to the tuning key only of the calls that use it.
    keywords: dict[str, object] = {}
    options |= dict.fromkeys(sorted(features & {"dense_cache", "cache_leftpad", "tree_mask"}), True)
    if "non_causal" in features:
        options["is_causal"] = keywords["is_causal"] = False
    if "window_right" in features:
        shape["window_right"] = keywords["window_right"] = a.window_right
    if "v_head_dim" in features:
        shape["v_head_dim"] = options["v_head_dim"] = size.v_head_dim

    views: dict[str, Any] = {}
    for name in _CONTIGUOUS:
        if (vector := values.get(name)) is not None and not vector.is_contiguous():
            views[name] = torch.Tensor.contiguous
    for name, scale in scales.items():
        if not isinstance(scale, torch.Tensor):
            continue
        if scale.numel() == 1 and scale.ndim != 1:
            views[name] = partial(as_factor, device=scale.device)
        elif scale.dtype != torch.float32:
            views[name] = torch.Tensor.float
    bounds = None
    if "page_table" in values:
        if a.page_table is not None and a.page_table.stride(1) != 1:
            views["page_table"] = fresh_copy
        bounds = partial(_kv_len, shape["q_len"], getattr(size, "table_width", 1) * size.page_size)
    signature = formats.signature(op, a.q.dtype, kv_dtype)
    return Problem(signature, shape, options, limits, views, keywords, kv_dtype, bounds=bounds, features=features)


def _kv_len(q_len: int, capacity: int, operands: Mapping[str, Any]) -> dict[str, int]:
    """The lengths are on the device, so this is the tightest bound that the host has."""
    return {"kv_len": min(max(operands["max_seqlen_k"], q_len), capacity)}
