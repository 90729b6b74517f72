"""Multi-head attention with any GQA ratio: prefill, extend, decode, and `mha_plan`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import debug, formats, softmax, traits
from tokenspeed_kernel.ops.attention.formats import Scale, offsets_fault
from tokenspeed_kernel.ops.attention.softmax import DTYPES, INDEX, MAXIMUM, OFFSETS, OPTIONS, PAGING, SCALE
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


def _geometry(size: Sizes, *more: str) -> dict[str, int]:
    return {name: getattr(size, name) for name in ("num_q_heads", "num_kv_heads", "head_dim", *more)}


_Q = Input("tokens num_q_heads head_dim", DTYPES)
_CACHES: dict[str, Any] = {
    "k_cache": Input("pages page_size num_kv_heads head_dim", DTYPES),
    "v_cache": Input("pages page_size num_kv_heads head_dim", "k_cache"),
    **PAGING,
}
_SHARED: dict[str, Any] = {
    "softmax_scale": Static(float, lambda op, name, value: None if value is None else float32(op, name, value)),
    **OPTIONS,
    "v_scale": SCALE,
    "out": Result("tokens num_q_heads head_dim", softmax.out_dtype),
    "lse": Result("tokens num_q_heads", torch.float32, given="return_lse"),
    "kernel_allocates": True,
    "checks_values": debug.is_on,
}

MHA_PREFILL: Op[Any] = Op(
    "attention.mha_prefill",
    q=_Q,
    k=Input("tokens num_kv_heads head_dim", DTYPES),
    v=Input("tokens num_kv_heads head_dim", "k"),
    cu_seqlens=OFFSETS,
    cu_seqlens_cpu=Static(list, _host_offsets, key=_host_key, or_tensor=True),
    max_seqlen=MAXIMUM,
    **_SHARED,
    varying=("batch", "seq_len"),
    context=softmax.in_graph,
)
MHA_PREFILL.when_empty(softmax.without_keys)


@MHA_PREFILL.check
def _(a: Call, size: Sizes) -> None:
    softmax.check("mha_prefill", a, size)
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
) -> Any:
    """Causal attention within each request of a ragged batch. Returns [T, Hq, D], and the LSE [T, Hq] if asked.

    q is [T, Hq, D], and k and v are [T, Hkv, D]. `cu_seqlens` [B + 1] bounds the requests, and `cu_seqlens_cpu` holds
    the same numbers in a list or a CPU tensor.
    """
    batch = q, k, v, cu_seqlens, cu_seqlens_cpu
    options = softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_PREFILL.call(*batch, max_seqlen, *options, override, solution)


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
MHA_EXTEND.check(partial(softmax.check, MHA_EXTEND.name))
MHA_EXTEND.when_empty(softmax.without_keys)


@MHA_EXTEND.describe
def _(a: Call, size: Sizes) -> Problem:
    geometry, q_len = _geometry(size, "page_size"), ceil_div(size.tokens, size.batch)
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
    page_table: torch.Tensor,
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
) -> Any:
    """Attention of new tokens over a paged cache that already holds them. Returns [T, Hq, D], and the LSE if asked.

    q is [T, Hq, D], bounded by `cu_seqlens_q` [B + 1], and the caches are [pages, page_size, Hkv, D]. A request's
    queries are the last of its `cache_seqlens` tokens. `cu_seqlens_kv` repeats those lengths as offsets, or is None.
    `is_causal` must be given: True for a decoder, or False to let each query see all of its request's keys.
    """
    batch = q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, cu_seqlens_kv
    options = softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_EXTEND.call(*batch, max_seqlen_q, max_seqlen_k, is_causal, *options, override, solution)


MHA_DECODE: Op[Any] = Op(
    "attention.mha_decode_with_kvcache",
    q=_Q,
    **_CACHES,
    max_seqlen_k=MAXIMUM,
    max_seqlen_q=Static(int, count),
    **_SHARED,
    varying=("batch",),
    bounds=("kv_len",),
    keyed=("page_table",),
)
MHA_DECODE.when_empty(softmax.without_keys)


@MHA_DECODE.check
def _(a: Call, size: Sizes) -> None:
    softmax.check(MHA_DECODE.name, a, size)
    rows, batch, q_len = size.tokens, size.batch, a.max_seqlen_q
    if not a.traced and rows != batch * q_len:
        swapped = rows == batch * a.max_seqlen_k
        raise ValueError(
            f"{MHA_DECODE.name}: q has {rows} rows, but {batch} requests with max_seqlen_q={q_len} need {batch * q_len}"
            + ("; max_seqlen_k comes before max_seqlen_q" if swapped else "")
        )


@MHA_DECODE.describe
def _(a: Call, size: Sizes) -> Problem:
    own = traits.mha_decode(size.num_q_heads, size.num_kv_heads, size.head_dim, size.page_size, a.max_seqlen_q)
    return softmax.problem(MHA_DECODE.name, a, size, own, q_len=a.max_seqlen_q, **_geometry(size, "page_size"))


@MHA_DECODE.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    debug.check_pages(MHA_DECODE.name, a, "k_cache", a.max_seqlen_q)


def mha_decode_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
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
) -> Any:
    """Causal attention of each request's last S = `max_seqlen_q` tokens over a paged cache that already holds them.

    q is [B * S, Hq, D], and the caches are [pages, page_size, Hkv, D]. Returns q's shape, and the LSE [B * S, Hq] if
    asked. `max_seqlen_k` may be the model's context limit.
    """
    batch = q, k_cache, v_cache, page_table, cache_seqlens
    options = softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale
    return MHA_DECODE.call(*batch, max_seqlen_k, max_seqlen_q, *options, override, solution)


def mha_plan(
    dtype: torch.dtype,
    head_dim: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    solution: str | None = None,
) -> dict[str, str]:
    """How to run a batch without cached prefixes on the current platform, as `{"extend_mode": ...}`. No kernel runs.

    "postwrite" means `mha_prefill`, then store the keys and values. "prewrite" means store them, then
    `mha_extend_with_kvcache` with `is_causal=True`. The first needs a fast prefill kernel, and no FP8 `dtype`.
    """
    op = "mha_plan"
    if dtype not in DTYPES:
        raise ValueError(
            f"{op}: dtype must be torch's bfloat16, float16, float32, float8_e4m3fn or float8_e4m3fnuz, got {dtype!r}"
        )
    if count(op, "head_dim", head_dim) == 0:
        raise ValueError(f"{op}: head_dim must be at least 1")
    wanted = {"head_dim": int(head_dim), "graph_capture": False} | traits.option_traits(
        window_left=softmax.window(op, "window_left", window_left),
        logit_cap=softmax.cap(op, "logit_cap", logit_cap),
        has_sinks=sinks is not None,
        return_lse=flag(op, "return_lse", return_lse),
    )
    if dtype in formats.FP8_DTYPES:
        return {"extend_mode": "prewrite"}
    load_builtin_kernels()
    specs = KernelRegistry.get().get_for_operator(
        "attention",
        "mha_prefill",
        platform=current_platform(),
        format_signature=formats.signature("mha_prefill", dtype),
        solution=solution,
    )
    is_fast = any(spec.priority >= Priority.PERFORMANT and spec_matches_traits(spec, wanted) for spec in specs)
    return {"extend_mode": "postwrite" if is_fast else "prewrite"}
