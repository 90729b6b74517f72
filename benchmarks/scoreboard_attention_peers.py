"""The public attention kernels on the scoreboard, each given its operands in the form that suits it best.

Ours see a page table as wide as the context limit. The peers get one cut to the longest request, and a plan.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from scoreboard_row import Call, Operands
from tokenspeed_kernel.platform import load_library

Attend = Callable[[torch.Tensor, tuple[torch.Tensor, torch.Tensor]], torch.Tensor]
"""A planned decode, which takes q and any layer's key and value caches."""


@cache
def _workspace(user: str) -> torch.Tensor:
    """One for each peer, as in an engine, whose layers share it. XQA needs its own to stay zeroed."""
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def page_lists(x: Operands, page_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The page table as FlashInfer takes it: each request's offset, the page ids, and the fill of each last page."""
    table, lengths = x["page_table"], x["cache_seqlens"]
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), table[used], (lengths - 1) % page_size + 1


def plan_decode(x: Operands) -> Attend:
    _, page_size, kv_heads, dim = x["k_cache"].shape
    wrapper = load_library("flashinfer").BatchDecodeWithPagedKVCacheWrapper(_workspace("decode"), use_tensor_cores=True)
    wrapper.plan(*page_lists(x, page_size), x["q"].shape[1], kv_heads, dim, page_size, q_data_type=x["q"].dtype)
    attend: Attend = wrapper.run
    return attend


def plan_xqa(x: Operands) -> Attend:
    """XQA takes q to be contiguous, whatever its strides."""
    _, page_size, _, dim = x["k_cache"].shape
    lengths, longest = x["cache_seqlens"], int(x["cache_seqlens"].max())
    table = x["page_table"][:, : -(-longest // page_size)].contiguous()
    run, workspace = load_library("flashinfer").decode.xqa_batch_decode_with_kv_cache, _workspace("xqa")
    return lambda q, caches: run(q, caches, workspace, table, lengths, longest, dim**-0.5)


def decode_planned(x: Operands) -> Call:
    return partial(plan_decode(x), x["q"], (x["k_cache"], x["v_cache"]))


def decode_xqa(x: Operands) -> Call:
    return partial(plan_xqa(x), x["q"], (x["k_cache"], x["v_cache"]))


def prefill_fa3(x: Operands) -> Call:
    q, offsets = x["q"], x["cu_seqlens"]
    wrapper = load_library("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(_workspace("prefill"), backend="fa3")
    wrapper.plan(offsets, offsets, q.shape[1], x["k"].shape[1], q.shape[2], causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, x["k"], x["v"])


def prefill_cudnn(x: Operands) -> Call:
    """For requests of one length."""
    q, k, v = (x[name].unflatten(0, (len(x["cu_seqlens"]) - 1, -1)).transpose(1, 2) for name in "qkv")

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return run


def extend_planned(x: Operands, backend: str) -> Call:
    q, (_, page_size, kv_heads, dim) = x["q"], x["k_cache"].shape
    wrapper = load_library("flashinfer").BatchPrefillWithPagedKVCacheWrapper(_workspace("extend"), backend=backend)
    sizes = q.shape[1], kv_heads, dim, page_size
    wrapper.plan(x["cu_seqlens_q"], *page_lists(x, page_size), *sizes, causal=True, q_data_type=q.dtype)
    # Without `out` it would clear a new one on every call.
    return partial(wrapper.run, q, (x["k_cache"], x["v_cache"]), out=torch.empty_like(q))


def mla_fa3(x: Operands) -> Call:
    q, kv, rank = x["q"][:, 0], x["kv_cache"][:, :, 0], x["kv_lora_rank"]
    wrapper = load_library("flashinfer").mla.BatchMLAPagedAttentionWrapper(_workspace("mla"), backend="fa3")
    offsets, pages, _ = page_lists(x, kv.shape[1])
    queries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    sizes = q.shape[1], rank, x["qk_rope_head_dim"], kv.shape[1]
    wrapper.plan(queries, offsets, pages, x["cache_seqlens"], *sizes, False, x["softmax_scale"], q.dtype, kv.dtype)
    return partial(wrapper.run, q[..., :rank], q[..., rank:], kv[..., :rank], kv[..., rank:])
