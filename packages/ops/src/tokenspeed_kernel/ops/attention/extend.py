"""`mha_extend_with_kvcache`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import debug, paged, traits
from tokenspeed_kernel.ops.attention.checks import OFFSETS, Call, Sizes
from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.attention.scalars import check_scalars
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.attention.tracing import traceable
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.tensors import ceil_div, is_capturing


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
) -> Result:
    """Attention of new tokens over a paged cache that already holds them. Returns [T, Hq, D], and the LSE if asked.

    q is [T, Hq, D], bounded by `cu_seqlens_q` [B + 1], and the caches are [pages, page_size, Hkv, D]. A request's
    queries are the last of its `cache_seqlens` tokens. `cu_seqlens_kv` repeats those lengths as offsets, or is None.
    `is_causal` must be given: True for a decoder, or False to let each query see all of its request's keys.
    """
    if not are_plain(
        q, cu_seqlens_q, cu_seqlens_kv, k_cache, v_cache, page_table, cache_seqlens, sinks, q_scale, k_scale, v_scale
    ):
        return call_plain(mha_extend_with_kvcache, locals())
    if is_causal is None:
        raise TypeError(
            "mha_extend_with_kvcache: pass is_causal=True for a decoder, as in mha_prefill, "
            "or is_causal=False to let each token see the later ones too"
        )
    call = {
        "q": q,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "cache_seqlens": cache_seqlens,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "is_causal": flag(_op.mode, "is_causal", is_causal),
        "softmax_scale": softmax_scale,
        "window_left": window_left,
        "logit_cap": logit_cap,
        "sinks": sinks,
        "return_lse": return_lse,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    check_scalars(_op.mode, return_lse, logit_cap, softmax_scale, q_scale, k_scale, v_scale)
    return (_trace if is_compiling() else _op.run)(call, override, solution)


class _Extend(SoftmaxOp):
    mode = "mha_extend_with_kvcache"
    operands = paged.MHA_OPERANDS
    indices: ClassVar = {**paged.INDICES, "cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS}
    counts = ("max_seqlen_q", "max_seqlen_k")
    withheld = ("cu_seqlens_kv",)

    def form(self, call: Call) -> Hashable:
        q, k, v = call["q"], call["k_cache"], call["v_cache"]
        offsets, copy = call["cu_seqlens_q"], call["cu_seqlens_kv"]
        q_shape, k_shape, table_shape, offsets_shape = q.shape, k.shape, call["page_table"].shape, offsets.shape
        return (
            (q_shape[1:], q.dtype, q.device, q_shape[0] > 0),
            paged.form(call, k, k_shape, table_shape),
            (v.shape == k_shape, v.dtype, v.device),
            (offsets_shape == (table_shape[0] + 1,), offsets.dtype, offsets.device),
            copy is None or (copy.shape == offsets_shape, copy.dtype, copy.device),
            call["is_causal"],
            is_capturing(q),
        )

    def hint(self, call: Call) -> Hashable:
        q, copy = call["q"], call["cu_seqlens_kv"]
        about_copy = copy is None or (copy.shape, copy.dtype, copy.device)
        return q.shape, call["page_table"].shape, about_copy, call["is_causal"], is_capturing(q)

    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]:
        geometry = sizes["num_q_heads"], sizes["num_kv_heads"], sizes["head_dim"], sizes["page_size"]
        return traits.mha_extend(*geometry, is_causal=call["is_causal"], graph_capture=is_capturing(call["q"]))

    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        named = {name: sizes[name] for name in ("num_kv_heads", "head_dim")} | {"is_causal": int(call["is_causal"])}
        return paged.shape(call, sizes, ceil_div(sizes["tokens"], sizes["batch"])) | named

    def check_contents(self, call: Call) -> None:
        q_lens = debug.lengths_between(self.mode, call, "cu_seqlens_q", "q", "max_seqlen_q")
        debug.check_pages(self.mode, call, "k_cache", q_lens)
        if call["cu_seqlens_kv"] is not None:
            offsets = torch.nn.functional.pad(call["cache_seqlens"].cumsum(0), (1, 0))
            debug.check_copy(self.mode, "cu_seqlens_kv", call["cu_seqlens_kv"], "cache_seqlens", offsets)


_op = _Extend()
_trace = traceable(_op)
