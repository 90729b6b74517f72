"""Multi-head latent attention: prefill on expanded keys and values, and decode on the latent cache."""

from __future__ import annotations

from functools import partial
from operator import methodcaller
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import debug, softmax, traits
from tokenspeed_kernel.ops.attention.formats import Scale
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
from tokenspeed_kernel.ops.core.arguments import FLAG, Call, Input, Output, Problem, Result, Sizes, Static
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import count, float32
from tokenspeed_kernel.ops.tensors import ceil_div

MLA_PREFILL: Op[Any] = Op(
    "attention.mla_prefill",
    q=Input("tokens num_q_heads qk_head_dim", DTYPES),
    k=Input("kv_tokens num_kv_heads qk_head_dim", DTYPES),
    v=Input("kv_tokens num_kv_heads v_head_dim", "k"),
    cu_seqlens_q=OFFSETS,
    cu_seqlens_kv=OFFSETS,
    seq_lens_kv=Input("batch", INDEX, optional=True, keyword=None),
    max_seqlen_q=MAXIMUM,
    max_seqlen_kv=MAXIMUM,
    is_causal=FLAG,
    softmax_scale=Static(float, float32),
    **OPTIONS,
    v_scale=SCALE,
    out=Output("tokens num_q_heads v_head_dim", softmax.out_dtype, suits=torch.Tensor.is_contiguous),
    lse=Result("tokens num_q_heads", torch.float32, given="return_lse"),
    varying=("batch", "q_len", "kv_len"),
    keyed=("q", "k", "cu_seqlens_q"),
    context=softmax.in_graph,
    kernel_allocates=True,
    checks_values=debug.is_on,
)
MLA_PREFILL.check(partial(softmax.check, "mla_prefill"))
MLA_PREFILL.when_empty(softmax.without_keys)


@MLA_PREFILL.describe
def _(a: Call, size: Sizes) -> Problem:
    heads = {name: getattr(size, name) for name in ("num_q_heads", "num_kv_heads", "qk_head_dim", "v_head_dim")}
    own = traits.mla_prefill(*heads.values(), is_causal=a.is_causal, graph_capture=a.context)
    lengths = {"q_len": ceil_div(size.tokens, size.batch), "kv_len": ceil_div(size.kv_tokens, size.batch)}
    return softmax.problem("mla_prefill", a, size, own, **lengths, **heads, is_causal=int(a.is_causal))


@MLA_PREFILL.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    debug.lengths_between("mla_prefill", a, "cu_seqlens_q", "q", "max_seqlen_q")
    kv_lens = debug.lengths_between("mla_prefill", a, "cu_seqlens_kv", "k", "max_seqlen_kv")
    if a.seq_lens_kv is not None:
        debug.check_copy("mla_prefill", "seq_lens_kv", a.seq_lens_kv, "cu_seqlens_kv", kv_lens)


def mla_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    softmax_scale: float,
    seq_lens_kv: torch.Tensor | None = None,
    is_causal: bool = True,
    logit_cap: float = 0.0,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    override: str | None = None,
    solution: str | None = None,
    *,
    window_left: int = -1,
    sinks: torch.Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    """Ragged attention on expanded keys and values. Returns [Tq, Hq, Dv], and the LSE [Tq, Hq] if asked.

    q is [Tq, Hq, Dqk], k is [Tkv, Hkv, Dqk] and v is [Tkv, Hkv, Dv]. A request's queries and keys may differ in number,
    and the masks line up their ends. `seq_lens_kv` [B] repeats the lengths of `cu_seqlens_kv`.
    """
    batch = q, k, v, cu_seqlens_q, cu_seqlens_kv, seq_lens_kv
    options = softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, v_scale, out
    return MLA_PREFILL.call(*batch, max_seqlen_q, max_seqlen_kv, is_causal, *options, override, solution)


MLA_DECODE: Op[Any] = Op(
    "attention.mla_decode_with_kvcache",
    q=Input("batch q_len num_q_heads head_dim", DTYPES),
    kv_cache=Input(dtypes=CACHE_DTYPES),
    **PAGING,
    max_seqlen_k=MAXIMUM,
    qk_nope_head_dim=Static(int, count, keyword=None),
    kv_lora_rank=Static(int, count),
    qk_rope_head_dim=Static(int, count, keyword=None),
    softmax_scale=Static(float, float32),
    **OPTIONS,
    out=Output("batch q_len num_q_heads rank", softmax.out_dtype, suits=torch.Tensor.is_contiguous),
    lse=Result("batch q_len num_q_heads", torch.float32, given="return_lse"),
    varying=("batch",),
    bounds=("kv_len",),
    keyed=("page_table",),
    kernel_allocates=True,
    checks_values=debug.is_on,
)
MLA_DECODE.when_empty(softmax.without_keys)


@MLA_DECODE.check
def _(a: Call, size: Sizes) -> None:
    op, cache, width = MLA_DECODE.name, a.kv_cache.shape, size.head_dim
    if cache[2:] != ((1, width) if len(cache) > 3 else (width,)):
        raise ValueError(
            f"{op}: kv_cache must have shape [pages, page_size, 1, {width}], got {list(cache)}; "
            f"q has head_dim={width}, and the 1 may be left out"
        )
    size.pages, size.page_size, size.num_kv_heads, size.rank = cache[0], cache[1], 1, a.kv_lora_rank
    softmax.check(op, a, size)
    if a.traced:
        return
    if size.rank == 0:
        raise ValueError(f"{op}: kv_lora_rank must be at least 1")
    if size.rank + a.qk_rope_head_dim != width:
        raise ValueError(
            f"{op}: rows of q and kv_cache have {width} entries, "
            f"but kv_lora_rank + qk_rope_head_dim is {size.rank} + {a.qk_rope_head_dim}"
        )


@MLA_DECODE.describe
def _(a: Call, size: Sizes) -> Problem:
    heads, rank, rope = size.num_q_heads, a.kv_lora_rank, a.qk_rope_head_dim
    page_size = softmax.page_size(MLA_DECODE.name, a, size)
    own = traits.mla_decode(heads, a.qk_nope_head_dim, rank, rope, page_size, size.q_len)
    geometry = {"num_q_heads": heads, "kv_lora_rank": rank, "qk_rope_head_dim": rope, "page_size": page_size}
    problem = softmax.problem(MLA_DECODE.name, a, size, own, q_len=size.q_len, **geometry)
    if a.kv_cache.ndim == 3:
        return problem._replace(views={**problem.views, "kv_cache": methodcaller("unsqueeze", 2)})
    return problem


@MLA_DECODE.check_values
@debug.outside_graphs
def _(a: Call) -> None:
    debug.check_pages(MLA_DECODE.name, a, "kv_cache", a.q.shape[1])


def mla_decode_with_kvcache(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    softmax_scale: float,
    logit_cap: float = 0.0,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    override: str | None = None,
    solution: str | None = None,
    *,
    window_left: int = -1,
    sinks: torch.Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
) -> Any:
    """Causal attention of each request's last S tokens over a paged latent cache that already holds them.

    With R = `kv_lora_rank` and r = `qk_rope_head_dim`, q is [B, S, H, R + r] and the cache is
    [pages, page_size, 1, R + r], with or without the 1. A whole row is a key, and its first R entries are the value, so
    `k_scale` scales both. Returns [B, S, H, R], and the LSE [B, S, H] if asked.
    """
    batch = q, kv_cache, page_table, cache_seqlens, max_seqlen_k
    options = softmax_scale, window_left, logit_cap, sinks, return_lse, q_scale, k_scale, out
    return MLA_DECODE.call(*batch, qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim, *options, override, solution)
