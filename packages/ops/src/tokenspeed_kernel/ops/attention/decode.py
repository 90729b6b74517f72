"""`mha_decode_with_kvcache`."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import debug, paged, traits
from tokenspeed_kernel.ops.attention.checks import Call, Sizes
from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.attention.scalars import check_scalars
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.attention.tracing import traceable
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain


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
) -> Result:
    """Causal attention of each request's last S = `max_seqlen_q` tokens over a paged cache that already holds them.

    q is [B * S, Hq, D], and the caches are [pages, page_size, Hkv, D]. Returns q's shape, and the LSE [B * S, Hq] if
    asked. `max_seqlen_k` may be the model's context limit.
    """
    if not are_plain(q, k_cache, v_cache, page_table, cache_seqlens, sinks, q_scale, k_scale, v_scale):
        return call_plain(mha_decode_with_kvcache, locals())
    call = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "cache_seqlens": cache_seqlens,
        "max_seqlen_k": max_seqlen_k,
        "max_seqlen_q": max_seqlen_q,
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


class _Decode(SoftmaxOp):
    mode = "mha_decode_with_kvcache"
    operands = paged.MHA_OPERANDS
    indices = paged.INDICES
    counts = ("max_seqlen_k", "max_seqlen_q")

    def form(self, call: Call) -> Hashable:
        q, k, v, q_len = call["q"], call["k_cache"], call["v_cache"], call["max_seqlen_q"]
        q_shape, k_shape, table_shape = q.shape, k.shape, call["page_table"].shape
        return (
            (q_shape[1:], q.dtype, q.device, q_len, q_shape[0] == table_shape[0] * q_len),
            paged.form(call, k, k_shape, table_shape),
            (v.shape == k_shape, v.dtype, v.device),
        )

    def hint(self, call: Call) -> Hashable:
        return call["page_table"].shape, call["max_seqlen_q"]

    def check_sizes(self, call: Call, sizes: Sizes) -> None:
        super().check_sizes(call, sizes)
        rows, batch, q_len = sizes["tokens"], sizes["batch"], call["max_seqlen_q"]
        if rows != batch * q_len:
            swapped = rows == batch * call["max_seqlen_k"]
            raise ValueError(
                f"{self.mode}: q has {rows} rows, but {batch} requests with max_seqlen_q={q_len} need {batch * q_len}"
                + ("; max_seqlen_k comes before max_seqlen_q" if swapped else "")
            )

    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]:
        geometry = sizes["num_q_heads"], sizes["num_kv_heads"], sizes["head_dim"], sizes["page_size"]
        return traits.mha_decode(*geometry, call["max_seqlen_q"])

    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        named = {name: sizes[name] for name in ("num_kv_heads", "head_dim")}
        return paged.shape(call, sizes, call["max_seqlen_q"]) | named

    def check_contents(self, call: Call) -> None:
        debug.check_pages(self.mode, call, "k_cache", call["max_seqlen_q"])


_op = _Decode()
_trace = traceable(_op)
