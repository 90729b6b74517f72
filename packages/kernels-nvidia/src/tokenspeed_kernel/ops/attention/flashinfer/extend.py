"""Extend through FlashInfer's paged FlashAttention-3 kernel. Each call reads the lengths on the host and plans."""

from __future__ import annotations

from itertools import accumulate

import torch

from tokenspeed_kernel.ops.attention.checks import are_in_order
from tokenspeed_kernel.ops.attention.flashinfer.layouts import can_read_caches, with_aligned_heads
from tokenspeed_kernel.ops.attention.flashinfer.library import ON_REQUEST, calling, register
from tokenspeed_kernel.ops.attention.flashinfer.mend import Problem, mend
from tokenspeed_kernel.ops.attention.flashinfer.plans import Plan, on_host
from tokenspeed_kernel.ops.attention.softmax_op import Result
from tokenspeed_kernel.ops.attention.triton.screening import screened_lengths
from tokenspeed_kernel.ops.tensors import ceil_div


# No window: FA3 would read pages that lie wholly before it, which an engine may have freed.
@register("mha_extend_with_kvcache", ON_REQUEST, head_dim={64, 128}, graph_capture={False})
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
    screened = screened_lengths(k_cache, page_table, cache_seqlens)
    q_offsets, lengths = cu_seqlens_q.tolist(), screened.tolist()

    problem = Problem(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, softmax_scale, is_causal, page_table=page_table)
    out, lse = problem.new_outputs()
    rows = q_offsets[-1]
    has_work = rows > 0 and any(lengths) and are_in_order(q_offsets, len(q))
    usable = has_work and softmax_scale > 0 and can_read_caches(k_cache, v_cache)
    if usable:
        counts = [ceil_div(length, page_size) for length in lengths]
        first_slots = torch.arange(max(counts), device=q.device) * page_size
        pages = page_table[:, : max(counts)][first_slots < screened[:, None]]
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
    mend(problem, out, lse, written=usable, planned=screened)
    return (out, lse) if return_lse else out
