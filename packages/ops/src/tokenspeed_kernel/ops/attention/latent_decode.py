"""`mla_decode_with_kvcache`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import debug, paged, traits
from tokenspeed_kernel.ops.attention.checks import Call, Sizes
from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.attention.scalars import check_scalars
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.attention.tracing import traceable
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain


def mla_decode_with_kvcache(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor,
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
) -> Result:
    """Causal attention of each request's last S tokens over a paged latent cache that already holds them.

    With R = `kv_lora_rank` and r = `qk_rope_head_dim`, q is [B, S, H, R + r] and the cache is
    [pages, page_size, 1, R + r], with or without the 1. A whole row is a key, and its first R entries are the value, so
    `k_scale` scales both. Returns [B, S, H, R], and the LSE [B, S, H] if asked.
    """
    if not are_plain(q, kv_cache, page_table, cache_seqlens, out, sinks, q_scale, k_scale):
        return call_plain(mla_decode_with_kvcache, locals())
    if isinstance(kv_cache, torch.Tensor) and kv_cache.ndim == 3:
        kv_cache = kv_cache.unsqueeze(2)
    call = {
        "q": q,
        "kv_cache": kv_cache,
        "page_table": page_table,
        "cache_seqlens": cache_seqlens,
        "max_seqlen_k": max_seqlen_k,
        "qk_nope_head_dim": qk_nope_head_dim,
        "kv_lora_rank": kv_lora_rank,
        "qk_rope_head_dim": qk_rope_head_dim,
        "softmax_scale": softmax_scale,
        "window_left": window_left,
        "logit_cap": logit_cap,
        "sinks": sinks,
        "return_lse": return_lse,
        "q_scale": q_scale,
        "k_scale": k_scale,
    }
    check_scalars(_op.mode, return_lse, logit_cap, softmax_scale, q_scale, k_scale)
    return (_trace if is_compiling() else _op.run)(call, override, solution, out)


class _LatentDecode(SoftmaxOp):
    mode = "mla_decode_with_kvcache"
    operands: ClassVar = {
        "q": ("batch", "q_len", "num_q_heads", "head_dim"),
        "kv_cache": ("pages", "page_size", "1", "head_dim"),
    }
    indices = paged.INDICES
    counts = ("max_seqlen_k", "qk_nope_head_dim", "kv_lora_rank", "qk_rope_head_dim")
    withheld = ("qk_nope_head_dim", "qk_rope_head_dim")
    scales = ("q_scale", "k_scale")
    has_default_softmax_scale = False

    def form(self, call: Call) -> Hashable:
        q, cache = call["q"], call["kv_cache"]
        q_shape, table_shape = q.shape, call["page_table"].shape
        return (
            (q_shape[1:], q.dtype, q.device, q_shape[0] == table_shape[0]),
            paged.form(call, cache, cache.shape, table_shape),
            (call["qk_nope_head_dim"], call["kv_lora_rank"], call["qk_rope_head_dim"]),
        )

    def hint(self, call: Call) -> Hashable:
        return call["page_table"].shape, call["qk_nope_head_dim"], call["kv_lora_rank"], call["qk_rope_head_dim"]

    def check_sizes(self, call: Call, sizes: Sizes) -> None:
        rank, rope = call["kv_lora_rank"], call["qk_rope_head_dim"]
        if rank == 0:
            raise ValueError(f"{self.mode}: kv_lora_rank must be at least 1")
        if rank + rope != sizes["head_dim"]:
            raise ValueError(
                f"{self.mode}: rows of q and kv_cache have {sizes['head_dim']} entries, "
                f"but kv_lora_rank + qk_rope_head_dim is {rank} + {rope}"
            )

    def value_dim(self, call: Call) -> int:
        rank: int = call["kv_lora_rank"]
        return rank

    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]:
        widths = call["qk_nope_head_dim"], call["kv_lora_rank"], call["qk_rope_head_dim"]
        return traits.mla_decode(sizes["num_q_heads"], *widths, sizes["page_size"], sizes["q_len"])

    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        rank = call["kv_lora_rank"]
        widths = {"kv_lora_rank": rank, "qk_rope_head_dim": sizes["head_dim"] - rank}
        return paged.shape(call, sizes, sizes["q_len"]) | widths

    def check_contents(self, call: Call) -> None:
        debug.check_pages(self.mode, call, "kv_cache", call["q"].shape[1])


_op = _LatentDecode()
_trace = traceable(_op)
