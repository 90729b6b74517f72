"""The arguments that the ops on a paged cache have in common."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from tokenspeed_kernel.ops.attention.checks import Call, Layouts, Sizes

INDICES: Layouts = {"page_table": ("batch", "table_width"), "cache_seqlens": ("batch",)}
MHA_OPERANDS: Layouts = {
    "q": ("tokens", "num_q_heads", "head_dim"),
    "k_cache": ("pages", "page_size", "num_kv_heads", "head_dim"),
    "v_cache": ("pages", "page_size", "num_kv_heads", "head_dim"),
}


def form(call: Call, cache: torch.Tensor, cache_shape: torch.Size, table_shape: torch.Size) -> Hashable:
    """The part of `SoftmaxOp.form` that covers a cache, its page table and its lengths.

    The caller has the shapes already, and reading one again is not free.
    """
    table, lengths = call["page_table"], call["cache_seqlens"]
    return (
        (cache_shape[1:], cache.dtype, cache.device, cache_shape[0] > 0),
        (len(table_shape), table.dtype, table.device, 0 in table_shape),
        (lengths.shape == (table_shape[0],), lengths.dtype, lengths.device),
    )


def shape(call: Call, sizes: Sizes, q_len: int) -> dict[str, int]:
    """The lengths are on the device, so `kv_len` is the tightest bound that the host has."""
    kv_len = min(max(call["max_seqlen_k"], q_len), sizes["table_width"] * sizes["page_size"])
    return {name: sizes[name] for name in ("batch", "num_q_heads", "page_size")} | {"q_len": q_len, "kv_len": kv_len}
