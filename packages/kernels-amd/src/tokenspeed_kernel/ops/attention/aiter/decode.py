"""Paged decode through aiter's `paged_attention_v1`, the one of its kernels that reads keys and values unshuffled."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import call
from tokenspeed_kernel.ops.attention.aiter.library import register
from tokenspeed_kernel.ops.attention.aiter.slots import Slots
from tokenspeed_kernel.ops.attention.softmax_op import Result
from tokenspeed_kernel.ops.attention.triton import kernels, launch
from tokenspeed_kernel.ops.attention.triton.screening import screened_lengths
from tokenspeed_kernel.ops.core.vendor import dense
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2

_PARTITION = 256
# aiter builds a module for each multiple of this many keys.
_KEYS_PER_BUILD = 64 * _PARTITION
_MAX_KEYS = 2**21
_MAX_GRID = 65535
# A larger batch runs in parts, which also keeps the kernels' 32-bit offsets into the scratch in range.
_SCRATCH_BYTES = 256 << 20


# Above a GQA ratio of 16 the kernel mixes up heads. Its FP8 form rounds the queries and the weights to FP8 too.
@register(
    "mha_decode_with_kvcache",
    {"sliding_window", "support_logit_cap"},
    head_dim={64, 128},
    gqa_ratio=range(1, 17),
    q_len={1},
)
def aiter_mha_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    **options: Any,
) -> Result:
    def portable(lengths: torch.Tensor) -> Any:
        operands = q, k_cache, v_cache, page_table, lengths
        return kernels.mha_decode(launch.balanced, *operands, max_seqlen_k, max_seqlen_q, **options)

    slots, (batch, heads, dim) = Slots.of(k_cache), q.shape
    capacity, window = page_table.shape[1] * slots.page_size, options.get("window_left", -1)
    most = capacity if window < 0 else min(capacity, window + 1)
    if capacity > _MAX_KEYS or not _can_read(k_cache, v_cache, slots):
        return portable(cache_seqlens)

    width = most if most <= _KEYS_PER_BUILD else next_power_of_2(most)
    partial_bytes = heads * ceil_div(width, _PARTITION) * (dim * q.itemsize + 8)
    step = min(max(_SCRATCH_BYTES // (partial_bytes + 4 * width), 1), batch, _MAX_GRID)
    scratch, ids = q.new_empty(step * partial_bytes, dtype=torch.uint8), page_table.new_empty((step, width))
    starts = torch.arange(0, step * width, width, dtype=torch.int32, device=q.device)
    lengths = screened_lengths(k_cache, page_table, cache_seqlens, window)
    counts = lengths.clamp(1, most)  # For an empty request aiter would read in front of its scratch.
    queries, out, cap = dense(q.reshape(batch, -1)).view(q.shape), q.new_empty(q.shape), options.get("logit_cap", 0.0)
    unread = q.new_empty(1, dtype=torch.float32)  # the scale of an FP8 cache
    variant = q.dtype, heads // k_cache.shape[2], dim, ceil_div(width, _KEYS_PER_BUILD), cap > 0
    for first in range(0, batch, step):
        part = slice(first, first + step)
        slots.fill(ids, starts, counts[part], page_table[part], lengths[part])
        call(
            "paged_attention_v1",
            variant,
            q,
            out=out[part],
            workspace_buffer=scratch,
            query=queries[part],
            key_cache=slots.view(k_cache),
            value_cache=slots.view(v_cache),
            scale=float(options["softmax_scale"]),
            block_tables=ids[: batch - first],
            cu_query_lens=None,
            context_lens=counts[part],
            max_context_len=width,
            alibi_slopes=None,
            kv_cache_dtype="auto",
            kv_cache_layout="NHD",
            logits_soft_cap=float(cap),
            k_scale=unread,
            v_scale=unread,
            partition_size=_PARTITION,
        )
    # The portable kernel takes the requests that are empty or were screened out. It has no keys to read for others.
    return out.where((lengths > 0)[:, None, None], portable(cache_seqlens - lengths))


def _can_read(k_cache: torch.Tensor, v_cache: torch.Tensor, slots: Slots) -> bool:
    """The kernel loads 16 bytes at a time from both caches, with the keys' strides as 32-bit integers."""
    kv_heads, head_stride = k_cache.shape[2], k_cache.stride(2)
    return (
        k_cache.stride() == v_cache.stride()
        and k_cache.stride(3) == 1
        and (k_cache.data_ptr() | v_cache.data_ptr() | (slots.stride | head_stride) * k_cache.itemsize) % 16 == 0
        and max(slots.total, slots.stride, kv_heads * head_stride) < 2**31
    )
