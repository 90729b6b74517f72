"""FlashInfer's attention kernels. Their plans are made once, outside the timing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import torch

from scoreboard.peers.loader import package
from scoreboard.peers.paging import cut_table, page_lists
from scoreboard.row import DEVICE, Call, Operands

Attend = Callable[[torch.Tensor, tuple[torch.Tensor, torch.Tensor]], torch.Tensor]
"""A planned decode, which takes q and any layer's key and value caches."""

_workspaces: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()


def _workspace(user: str) -> torch.Tensor:
    """One for each peer while its row lasts, as in an engine, whose layers share it. XQA needs its own to be zeroed."""
    if (workspace := _workspaces.get(user)) is None:
        workspace = _workspaces[user] = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    return workspace


def plan_decode(x: Operands) -> Attend:
    _, page_size, kv_heads, dim = x["k_cache"].shape
    wrapper = package("flashinfer").BatchDecodeWithPagedKVCacheWrapper(_workspace("decode"), use_tensor_cores=True)
    wrapper.plan(*page_lists(x, page_size), x["q"].shape[1], kv_heads, dim, page_size, q_data_type=x["q"].dtype)
    attend: Attend = wrapper.run
    return attend


def plan_xqa(x: Operands) -> Attend:
    """XQA takes q to be contiguous, whatever its strides."""
    _, page_size, _, dim = x["k_cache"].shape
    lengths, longest = x["cache_seqlens"], int(x["cache_seqlens"].max())
    table = cut_table(x, page_size)
    run, workspace = package("flashinfer").decode.xqa_batch_decode_with_kv_cache, _workspace("xqa")
    return lambda q, caches: run(q, caches, workspace, table, lengths, longest, dim**-0.5)


def decode_planned(x: Operands) -> Call:
    return partial(plan_decode(x), x["q"], (x["k_cache"], x["v_cache"]))


def decode_xqa(x: Operands) -> Call:
    """It takes an FP8 cache, but no FP8 queries. Dequantizing them is not timed."""
    return partial(plan_xqa(x), x["q"].bfloat16(), (x["k_cache"], x["v_cache"]))


def prefill_fa3(x: Operands) -> Call:
    q, offsets = x["q"], x["cu_seqlens"]
    wrapper = package("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(_workspace("prefill"), backend="fa3")
    wrapper.plan(offsets, offsets, q.shape[1], x["k"].shape[1], q.shape[2], causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, x["k"], x["v"])


def extend_planned(x: Operands, backend: str) -> Call:
    q, (_, page_size, kv_heads, dim) = x["q"], x["k_cache"].shape
    wrapper = package("flashinfer").BatchPrefillWithPagedKVCacheWrapper(_workspace(backend), backend=backend)
    sizes = q.shape[1], kv_heads, dim, page_size
    wrapper.plan(x["cu_seqlens_q"], *page_lists(x, page_size), *sizes, causal=True, q_data_type=q.dtype)
    # Without `out` it would clear a new one on every call.
    return partial(wrapper.run, q, (x["k_cache"], x["v_cache"]), out=torch.empty_like(q))


def mla_fa3(x: Operands) -> Call:
    q, kv, rank = x["q"][:, 0], x["kv_cache"][:, :, 0], x["kv_lora_rank"]
    wrapper = package("flashinfer").mla.BatchMLAPagedAttentionWrapper(_workspace("mla"), backend="fa3")
    offsets, pages, _ = page_lists(x, kv.shape[1])
    queries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    sizes = q.shape[1], rank, x["qk_rope_head_dim"], kv.shape[1]
    wrapper.plan(queries, offsets, pages, x["cache_seqlens"], *sizes, False, x["softmax_scale"], q.dtype, kv.dtype)
    return partial(wrapper.run, q[..., :rank], q[..., rank:], kv[..., :rank], kv[..., rank:])
