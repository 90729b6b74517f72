"""Multi-head attention with any GQA ratio: prefill, extend, decode, and `mha_plan`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import debug, formats, softmax, traits
from tokenspeed_kernel.ops.attention.formats import Scale, offsets_fault
from tokenspeed_kernel.ops.attention.softmax import (
    CACHE_DTYPES,
    DTYPES,
    INDEX,
    MAXIMUM,
    OFFSETS,
    OPTIONS,
    PAGING,
    SCALE,
)
from tokenspeed_kernel.ops.core.arguments import Call, Input, Problem, Result, Sizes, Static
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import count, describe, flag, float32
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, spec_matches_traits


def _host_offsets(op: str, name: str, offsets: Any) -> list[int]:
    if isinstance(offsets, torch.Tensor) and offsets.is_cpu and offsets.ndim == 1:
        offsets = offsets.tolist()
    if not isinstance(offsets, list | tuple):
        raise ValueError(f"{op}: {name} must be a list of integers or a 1-D CPU tensor, got {describe(offsets)}")
    if set(map(type, offsets)) == {int}:
        return list(offsets)
    return [count(op, f"each entry of {name}", offset) for offset in offsets]


def _host_key(offsets: Any) -> tuple[int, ...]:
    return tuple(_host_offsets("mha_prefill", "cu_seqlens_cpu", offsets))


def _causality(op: str, name: str, value: Any) -> bool:
    if value is None:
        raise TypeError(
            f"{op}: pass is_causal=True for a decoder, as in mha_prefill, "
            "or is_causal=False to let each token see the later ones too"
        )
    return flag(op, name, value)


def _right_edge(op: str, is_causal: bool, window_right: int) -> tuple[bool, int]:
    """Both, such that a causal mask has one spelling, which every kernel knows."""
    if is_causal and window_right > 0:
        raise ValueError(
            f"{op}: window_right={window_right} lets a token see later ones, which a causal mask forbids; "
            "pass is_causal=False"
        )
    return (True, -1) if is_causal or window_right == 0 else (False, window_right)


def _check(op: str, a: Call, size: Sizes) -> None:
    softmax.check(op, a, size)
    if not a.traced:
        a.is_causal, a.window_right = _right_edge(op, a.is_causal, a.window_right)


def _geometry(size: Sizes) -> dict[str, int]:
    return {name: getattr(size, name) for name in ("num_q_heads", "num_kv_heads", "head_dim")}


def _paged_geometry(op: str, a: Call, size: Sizes) -> dict[str, int]:
    return _geometry(size) | {"page_size": softmax.page_size(op, a, size)}


_Q = Input("tokens num_q_heads head_dim", DTYPES)
_CACHES: dict[str, Any] = {
    "k_cache": Input("pages page_size num_kv_heads head_dim", CACHE_DTYPES),
    "v_cache": Input("pages page_size num_kv_heads v_head_dim", "k_cache"),
    **PAGING,
    "cache_leftpad": Input("batch", INDEX, optional=True, omitted=True),
}
# Kernels get this and `window_right` from `softmax.problem`, which leaves out the defaults.
_CAUSAL = Static(bool, flag, keyword=None)
_SHARED: dict[str, Any] = {
    "window_right": Static(int, softmax.window, keyword=None),
    "softmax_scale": Static(float, lambda op, name, value: None if value is None else float32(op, name, value)),
    **OPTIONS,
    "v_scale": SCALE,
    "out": Result("tokens num_q_heads v_head_dim", softmax.out_dtype),
    "lse": Result("tokens num_q_heads", torch.float32, given="return_lse"),
    "kernel_allocates": True,
    "checks_values": debug.is_on,
}

MHA_PREFILL: Op[Any] = Op(
    "attention.mha_prefill",
    q=_Q,
    k=Input("tokens num_kv_heads head_dim", DTYPES),
    v=Input("tokens num_kv_heads v_head_dim", "k"),
    cu_seqlens=OFFSETS,
    cu_seqlens_cpu=Static(list, _host_offsets, key=_host_key, or_tensor=True),
    max_seqlen=MAXIMUM,
    is_causal=_CAUSAL,
    **_SHARED,
    varying=("batch", "seq_len"),
    context=softmax.in_graph,
)
MHA_PREFILL.when_empty(softmax.without_keys)


@MHA_PREFILL.check
def _(a: Call, size: Sizes) -> None:
    _check("mha_prefill", a, size)
    if a.traced:
        return
    if (entries := len(a.cu_seqlens_cpu)) != size.batch + 1:
        raise ValueError(f"mha_prefill: cu_seqlens_cpu has {entries} entries but cu_seqlens has {size.batch + 1}")
    if fault := offsets_fault(a.cu_seqlens_cpu, size.tokens, "q"):
        raise ValueError(f"mha_prefill: cu_seqlens_cpu {fault}")


@MHA_PREFILL.describe
def _(a: Call, size: Sizes) -> Problem:
    geometry = _geometry(size)
    own = traits.mha_prefill(*geometry.values(), graph_capture=a.context)
    return softmax.problem("mha_prefill", a, size, own, seq_len=ceil_div(size.tokens, size.batch), **geometry)


@MHA_PREFILL.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    debug.lengths_between("mha_prefill", a, "cu_seqlens", "q", "max_seqlen")
    host = torch.tensor(a.cu_seqlens_cpu, device="cpu")
    debug.check_copy("mha_prefill", "cu_seqlens_cpu", host, "cu_seqlens", a.cu_seqlens)


def mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int] | torch.Tensor,
    max_seqlen: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    override: str | None = None,
    solution: str | None = None,
    *,
    softmax_scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    is_causal: bool = True,
    window_right: int = -1,
) -> Any:
    """Attention within each request of a ragged batch. Returns [T, Hq, Dv], and the LSE [T, Hq] if asked.

    q is [T, Hq, D], k is [T, Hkv, D] and v is [T, Hkv, Dv]. `cu_seqlens` [B + 1] bounds the requests, and
    `cu_seqlens_cpu` holds the same numbers in a list or a CPU tensor. With `is_causal=False` a token also sees the
    next `window_right` tokens, or all of them for -1.
    """
    batch = q, k, v, cu_seqlens, cu_seqlens_cpu
    options = window_right, softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_PREFILL.call(*batch, max_seqlen, is_causal, *options, override, solution)


MHA_EXTEND: Op[Any] = Op(
    "attention.mha_extend_with_kvcache",
    q=_Q,
    **_CACHES,
    cu_seqlens_q=OFFSETS,
    cu_seqlens_kv=Input("batch+1", INDEX, optional=True, keyword=None),
    max_seqlen_q=MAXIMUM,
    max_seqlen_k=MAXIMUM,
    is_causal=Static(bool, _causality),
    **_SHARED,
    varying=("batch", "q_len"),
    bounds=("kv_len",),
    keyed=("q", "page_table"),
    context=softmax.in_graph,
)
MHA_EXTEND.check(partial(_check, MHA_EXTEND.name))
MHA_EXTEND.when_empty(softmax.without_keys)


@MHA_EXTEND.describe
def _(a: Call, size: Sizes) -> Problem:
    geometry, q_len = _paged_geometry(MHA_EXTEND.name, a, size), ceil_div(size.tokens, size.batch)
    own = traits.mha_extend(*geometry.values(), is_causal=a.is_causal, graph_capture=a.context)
    return softmax.problem(MHA_EXTEND.name, a, size, own, q_len=q_len, **geometry, is_causal=int(a.is_causal))


@MHA_EXTEND.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    op = MHA_EXTEND.name
    debug.check_pages(op, a, "k_cache", debug.lengths_between(op, a, "cu_seqlens_q", "q", "max_seqlen_q"))
    if a.cu_seqlens_kv is not None:
        offsets = torch.nn.functional.pad(a.cache_seqlens.cumsum(0), (1, 0))
        debug.check_copy(op, "cu_seqlens_kv", a.cu_seqlens_kv, "cache_seqlens", offsets)


def mha_extend_with_kvcache(
    q: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool | None = None,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    override: str | None = None,
    solution: str | None = None,
    *,
    softmax_scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window_right: int = -1,
    cache_leftpad: torch.Tensor | None = None,
) -> Any:
    """Attention of new tokens over a paged cache that already holds them. Returns [T, Hq, Dv], and the LSE if asked.

    q is [T, Hq, D], bounded by `cu_seqlens_q` [B + 1], and the caches are [pages, page_size, Hkv, D or Dv]. Without a
    `page_table`, request b has page b. A request's keys lie from `cache_leftpad` to `cache_seqlens`, and its queries
    are the last of them. `cu_seqlens_kv` repeats `cache_seqlens` as offsets, or is None. `is_causal` must be given:
    True for a decoder, or False to let each query see the next `window_right` keys too, or all of them for -1.
    """
    batch = q, k_cache, v_cache, page_table, cache_seqlens, cache_leftpad, cu_seqlens_q, cu_seqlens_kv
    options = window_right, softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_EXTEND.call(*batch, max_seqlen_q, max_seqlen_k, is_causal, *options, override, solution)


MHA_DECODE: Op[Any] = Op(
    "attention.mha_decode_with_kvcache",
    q=_Q,
    **_CACHES,
    tree_mask=Input("batch nodes nodes", (torch.bool,), optional=True, omitted=True),
    max_seqlen_k=MAXIMUM,
    max_seqlen_q=Static(int, count),
    is_causal=_CAUSAL,
    **_SHARED,
    varying=("batch",),
    bounds=("kv_len",),
    keyed=("page_table",),
)
MHA_DECODE.when_empty(softmax.without_keys)


@MHA_DECODE.check
def _(a: Call, size: Sizes) -> None:
    _check(MHA_DECODE.name, a, size)
    if a.traced:
        return
    rows, batch, q_len = size.tokens, size.batch, a.max_seqlen_q
    if rows != batch * q_len:
        swapped = rows == batch * a.max_seqlen_k
        raise ValueError(
            f"{MHA_DECODE.name}: q has {rows} rows, but {batch} requests with max_seqlen_q={q_len} need {batch * q_len}"
            + ("; max_seqlen_k comes before max_seqlen_q" if swapped else "")
        )
    if a.tree_mask is not None:
        if size.nodes != q_len:
            raise ValueError(
                f"{MHA_DECODE.name}: tree_mask must have shape [{batch}, {q_len}, {q_len}] for max_seqlen_q={q_len}, "
                f"got {list(a.tree_mask.shape)}"
            )
        if not a.is_causal:
            raise ValueError(f"{MHA_DECODE.name}: tree_mask says which new tokens see each other; pass is_causal=True")
    if q_len == 1:  # No key comes after a lone query.
        a.is_causal, a.window_right = True, -1


@MHA_DECODE.describe
def _(a: Call, size: Sizes) -> Problem:
    geometry = _paged_geometry(MHA_DECODE.name, a, size)
    own = traits.mha_decode(size.num_q_heads, size.num_kv_heads, size.head_dim, geometry["page_size"], a.max_seqlen_q)
    return softmax.problem(MHA_DECODE.name, a, size, own, q_len=a.max_seqlen_q, **geometry)


@MHA_DECODE.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    debug.check_pages(MHA_DECODE.name, a, "k_cache", a.max_seqlen_q)
    if a.tree_mask is not None:
        debug.check_tree(MHA_DECODE.name, a)


def mha_decode_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    override: str | None = None,
    solution: str | None = None,
    *,
    softmax_scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    is_causal: bool = True,
    window_right: int = -1,
    cache_leftpad: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
) -> Any:
    """Attention of each request's last S = `max_seqlen_q` tokens over a paged cache that already holds them.

    q is [B * S, Hq, D]. Returns [B * S, Hq, Dv], and the LSE [B * S, Hq] if asked. `max_seqlen_k` may be the model's
    context limit. The caches and the other options are as in `mha_extend_with_kvcache`. With a bool `tree_mask`
    [B, S, S], token j sees token i of the S where `tree_mask[b, j, i]`, and every key before them.
    """
    batch = q, k_cache, v_cache, page_table, cache_seqlens, cache_leftpad, tree_mask
    options = window_right, softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_DECODE.call(*batch, max_seqlen_k, max_seqlen_q, is_causal, *options, override, solution)


def mha_plan(
    dtype: torch.dtype,
    head_dim: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    solution: str | None = None,
    *,
    is_causal: bool = True,
    window_right: int = -1,
    v_head_dim: int | None = None,
) -> dict[str, str]:
    """How to run a batch without cached prefixes on the current platform, as `{"extend_mode": ...}`. No kernel runs.

    "postwrite" means `mha_prefill`, then store the keys and values. "prewrite" means store them, then
    `mha_extend_with_kvcache` with the same `is_causal`. The first needs a fast prefill kernel, and no FP8 `dtype`.
    """
    op = "mha_plan"
    if dtype not in CACHE_DTYPES:
        names = ", ".join(str(each).removeprefix("torch.") for each in CACHE_DTYPES)
        raise ValueError(f"{op}: dtype must be one of torch's {names}, got {dtype!r}")
    v_head_dim = head_dim if v_head_dim is None else v_head_dim
    for name, size in ("head_dim", head_dim), ("v_head_dim", v_head_dim):
        if count(op, name, size) == 0:
            raise ValueError(f"{op}: {name} must be at least 1")
    is_causal, ahead = _right_edge(
        op, flag(op, "is_causal", is_causal), softmax.window(op, "window_right", window_right)
    )
    used = {"non_causal": not is_causal, "window_right": ahead >= 0, "v_head_dim": v_head_dim != head_dim}
    wanted = {"head_dim": int(head_dim), "graph_capture": False} | traits.option_traits(
        window_left=softmax.window(op, "window_left", window_left),
        logit_cap=softmax.cap(op, "logit_cap", logit_cap),
        has_sinks=sinks is not None,
        return_lse=flag(op, "return_lse", return_lse),
    )
    wanted |= {"is_causal": is_causal, "v_head_dim": int(v_head_dim)}
    if dtype in formats.FP8_CACHE_DTYPES:
        return {"extend_mode": "prewrite"}
    load_builtin_kernels()
    specs = KernelRegistry.get().get_for_operator(
        "attention",
        "mha_prefill",
        platform=current_platform(),
        format_signature=formats.signature("mha_prefill", dtype),
        features=frozenset(filter(used.get, used)),
        solution=solution,
    )
    is_fast = any(spec.priority >= Priority.PERFORMANT and spec_matches_traits(spec, wanted) for spec in specs)
    return {"extend_mode": "postwrite" if is_fast else "prewrite"}
