"""MLA decode through aiter's assembly kernels, in the split-key mode that needs no plan."""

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
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import platform_for_device

_RANK, _ROPE = 512, 64
# With one split, aiter's two stages disagree on the dtype of the partial results for some numbers of heads.
_LEAST_SPLITS, _MOST_SPLITS = 2, 16
# Most of these kernels address the cache with 32-bit byte offsets.
_MAX_CACHE_BYTES = 2**32 - 1
# This keeps the float32 partial results of 128 heads within 2 GiB.
_MAX_BATCH = 2048


# aiter aborts the process if it has no kernel for the number of heads, as for 64 on gfx942.
@register(
    "mla_decode_with_kvcache",
    {"return_lse"},
    [torch.bfloat16],
    num_q_heads={8, 16, 32, 128},
    kv_lora_rank={_RANK},
    qk_rope_head_dim={_ROPE},
    q_len={1},
)
def aiter_mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    kv_lora_rank: int,
    **options: Any,
) -> Result:
    def portable(lengths: torch.Tensor) -> Result:
        operands = q, kv_cache, page_table, lengths
        return kernels.mla_decode(launch.balanced, *operands, max_seqlen_k, kv_lora_rank, **options)

    slots, (batch, _, heads, width) = Slots.of(kv_cache), q.shape
    capacity, return_lse = page_table.shape[1] * slots.page_size, options.get("return_lse", False)
    usable = (
        options["softmax_scale"] > 0
        and (slots.stride, kv_cache.stride(3), kv_cache.data_ptr() % 16) == (width, 1, 0)
        and slots.total * width * kv_cache.itemsize <= _MAX_CACHE_BYTES
        and batch <= _MAX_BATCH
        and batch * capacity < 2**29
    )
    if not usable:
        return portable(cache_seqlens)

    lengths = screened_lengths(kv_cache, page_table, cache_seqlens)
    counts = lengths.clamp(min=1)
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    ids = page_table.new_empty(batch * capacity)
    slots.fill(ids, offsets, counts, page_table, lengths)
    requests = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    splits = min(max(ceil_div(platform_for_device(q.device).sm_count, batch), _LEAST_SPLITS), _MOST_SPLITS)
    out = q.new_empty((batch, 1, heads, _RANK))
    _, lse = call(
        "mla.mla_decode_fwd",
        (heads,),
        q,
        q=dense(q.reshape(batch, -1)).view(batch, heads, width),
        kv_buffer=slots.view(kv_cache),
        o=out.view(batch, heads, _RANK),
        qo_indptr=requests,
        kv_indptr=offsets,
        kv_indices=ids,
        kv_last_page_lens=torch.ones_like(counts),
        max_seqlen_q=1,
        page_size=1,
        nhead_kv=1,
        sm_scale=options["softmax_scale"],
        num_kv_splits=splits,
        # Left to aiter, this tensor lives in a cache that may free it under a captured graph.
        num_kv_splits_indptr=requests * splits,
        return_lse=return_lse,
    )

    # The kernels ship as binaries, and one like them has let a NaN in from beyond a request's keys. The portable kernel
    # repeats the requests that are not finite, empty or screened out. It has no keys to read for others.
    sound = out.sum((1, 2, 3), dtype=torch.float32).isfinite() & (lengths > 0)
    again = portable(cache_seqlens.masked_fill(sound, 0))
    if not return_lse:
        return out.where(sound[:, None, None, None], again)
    return out.where(sound[:, None, None, None], again[0]), lse[:, None].where(sound[:, None, None], again[1])
