"""Decode through FlashInfer's XQA kernel, which needs no plan. Its fixed splits are slow on skewed batches."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.attention.flashinfer.layouts import can_read_caches
from tokenspeed_kernel.ops.attention.flashinfer.library import ON_REQUEST, calling, first_devices, register
from tokenspeed_kernel.ops.attention.flashinfer.mend import Problem, mend
from tokenspeed_kernel.ops.attention.triton.screening import screened_lengths
from tokenspeed_kernel.ops.tensors import fresh_copy, is_capturing

# At most one partial result for each SM, of a few KiB.
_SCRATCH_BYTES = 4 << 20
_MAX_GRID = 65535


# No window: XQA would read pages that lie wholly before it, which an engine may have freed.
@register(
    "mha_decode_with_kvcache",
    ON_REQUEST,
    library="flashinfer",
    head_dim={128},
    gqa_ratio={4, 8},
    page_size={16, 32, 64, 128},
    q_len={1},
    return_lse={False},
)
def flashinfer_mha_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    *,
    softmax_scale: float,
    **_: object,
) -> torch.Tensor:
    (batch, heads, dim), (page_size, kv_heads) = q.shape, k_cache.shape[1:3]
    q_offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    problem = Problem(q, k_cache, v_cache, q_offsets, cache_seqlens, softmax_scale, page_table=page_table)
    out, lse = problem.new_outputs()

    # Loading a variant synchronises, and raises its limit of shared memory on the current device only.
    variant = "XQA", q.dtype, heads // kv_heads, page_size
    loadable = first_devices[variant] == q.device if variant in first_devices else not is_capturing(q)
    in_whole_heads = all(stride % dim == 0 for stride in k_cache.stride()[:3])
    usable = loadable and in_whole_heads and can_read_caches(k_cache, v_cache) and batch <= _MAX_GRID
    lengths = screened_lengths(k_cache, page_table, cache_seqlens)
    if usable:
        with calling(variant, q) as flashinfer:
            flashinfer.xqa(
                q=fresh_copy(q.detach())[:, None],
                k_cache=k_cache.detach(),
                v_cache=v_cache.detach(),
                page_table=page_table.contiguous(),
                seq_lens=lengths[:, None],
                output=out[:, None],
                workspace_buffer=q.new_empty(_SCRATCH_BYTES, dtype=torch.uint8),
                semaphores=q.new_zeros(batch * kv_heads, dtype=torch.int32),
                num_kv_heads=kv_heads,
                page_size=page_size,
                q_scale=softmax_scale * dim**0.5,  # XQA divides by this root itself.
                enable_pdl=False,
            )
    # XQA gives no LSE, so only its output is judged.
    mend(problem, out, lse.zero_(), written=usable, planned=lengths)
    return out
