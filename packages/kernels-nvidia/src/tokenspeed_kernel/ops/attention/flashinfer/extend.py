"""Extend through FlashInfer's paged FlashAttention-3 kernel. Each call reads the lengths on the host and plans."""

from __future__ import annotations

from itertools import accumulate

import torch

from tokenspeed_kernel.ops.attention.checks import check_offsets
from tokenspeed_kernel.ops.attention.flashinfer.layouts import can_read_caches, with_aligned_heads
from tokenspeed_kernel.ops.attention.flashinfer.library import ON_REQUEST, calling, register
from tokenspeed_kernel.ops.attention.flashinfer.mend import Problem, mend
from tokenspeed_kernel.ops.attention.flashinfer.plans import Plan, on_host
from tokenspeed_kernel.ops.attention.softmax_op import Result
from tokenspeed_kernel.ops.tensors import ceil_div

_OP = "mha_extend_with_kvcache"


# No window: FA3 would read pages that lie wholly before it, which an engine may have freed.
@register(_OP, ON_REQUEST, head_dim={64, 128}, graph_capture={False})
def flashinfer_mha_extend(
    q: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    *,
    softmax_scale: float,
    is_causal: bool = False,
    return_lse: bool = False,
    **_: object,
) -> Result:
    _pages, page_size, kv_heads, dim = k_cache.shape
    q_offsets, lengths = cu_seqlens_q.tolist(), cache_seqlens.clamp(min=0).tolist()
    check_offsets(_OP, "cu_seqlens_q", q_offsets, "q", len(q))
    if max(lengths) > (capacity := page_table.shape[1] * page_size):
        raise ValueError(f"{_OP}: cache_seqlens holds {max(lengths)}, but page_table has room for {capacity} tokens")

    problem = Problem(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, softmax_scale, is_causal, page_table=page_table)
    out, lse = problem.new_outputs()
    rows = q_offsets[-1]
    usable = rows > 0 and any(lengths) and softmax_scale > 0 and can_read_caches(k_cache, v_cache)
    if usable:
        counts = [ceil_div(length, page_size) for length in lengths]
        first_slots = torch.arange(max(counts), device=q.device) * page_size
        pages = page_table[:, : max(counts)][first_slots < cache_seqlens[:, None]]
        with calling(("paged FA3", q.dtype, dim), q) as flashinfer:
            plan = Plan(
                flashinfer.BatchPrefillWithPagedKVCacheWrapper,
                q,
                q_offsets,
                paged_kv_indptr=on_host([0, *accumulate(counts)]),
                paged_kv_indices=pages,
                paged_kv_last_page_len=on_host([length and (length - 1) % page_size + 1 for length in lengths]),
                num_kv_heads=kv_heads,
                head_dim_qk=dim,
                page_size=page_size,
                causal=is_causal,
                sm_scale=softmax_scale,
            )
            caches = k_cache.detach(), v_cache.detach()
            plan.run(with_aligned_heads(q[:rows]), paged_kv_cache=caches, out=out[:rows], lse=lse[:rows])
    mend(problem, out, lse, written=usable)
    return (out, lse) if return_lse else out
