"""Prefill and extend through FlashInfer's FlashAttention-3 kernels, and decode through its XQA kernel.

FlashInfer compiles each variant with nvcc on first use. `fix_up` turns what it returns into the op's answer.

These have no wrapper:

- MLA decode. The Hopper kernel is planned on the host from the lengths, which a decode step may not read.
- `merge_state`. It takes only contiguous base-2 input, gives NaN for two empty states, and spreads the NaN of one.
- A window over a paged cache. Both kernels read pages before the window, which an engine may have freed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.flashinfer.fixup import Problem, fix_up
from tokenspeed_kernel.ops.attention.flashinfer.plans import Plan, PlanStore, on_host
from tokenspeed_kernel.ops.attention.formats import Result, offsets_fault, plain_signatures
from tokenspeed_kernel.ops.attention.triton.bounds import screened_lengths
from tokenspeed_kernel.ops.core.vendor import ON_REQUEST, calling, first_devices, has_aligned_heads, with_aligned_heads
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel, requiring
from tokenspeed_kernel.ops.tensors import ceil_div, fresh_copy, is_capturing
from tokenspeed_kernel.registry import Priority

# FA3 accepts sinks and ignores them, takes no scale from the device, and caps with a tanh that is good to 11 bits.
_NO_OPTIONS: dict[str, set[Any]] = {
    name: {False} for name in ("sliding_window", "support_logit_cap", "support_sinks", "support_scales")
}
_NO_LSE = _NO_OPTIONS | {"return_lse": {False}}
# At most one partial result for each SM, of a few KiB.
_XQA_SCRATCH_BYTES = 4 << 20
_MAX_GRID = 65535

_on_hopper = partial(
    flashinfer_kernel,
    on=requiring((9, 0), (9, 0), "flashinfer_fa3", "triton"),
    priority=ON_REQUEST,
    tags={"throughput"},
)
_plans = PlanStore()


@_on_hopper(
    "attention.mha_prefill",
    formats=plain_signatures("mha_prefill"),
    traits=_NO_OPTIONS | {"head_dim": {64, 128, 256}, "sliding_window": {False, True}},
    priority=Priority.SPECIALIZED,
)
def flashinfer_mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    *,
    softmax_scale: float,
    window_left: int = -1,
    return_lse: bool = False,
    **_: object,
) -> Result:
    problem = Problem(q, k, v, cu_seqlens, cu_seqlens, softmax_scale, window_left=window_left)
    offsets = tuple(cu_seqlens_cpu)
    return _ragged(problem, offsets, offsets, return_lse)


@_on_hopper(
    "attention.mla_prefill",
    formats=plain_signatures("mla_prefill"),
    traits=_NO_OPTIONS | {"qk_head_dim": {192}, "v_head_dim": {128}, "graph_capture": {False}},
)
def flashinfer_mla_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    *,
    softmax_scale: float,
    is_causal: bool = True,
    return_lse: bool = False,
    **_: object,
) -> Result:
    q_offsets, kv_offsets = torch.stack([cu_seqlens_q, cu_seqlens_kv]).tolist()
    problem = Problem(q, k, v, cu_seqlens_q, cu_seqlens_kv, softmax_scale, is_causal)
    return _ragged(problem, tuple(q_offsets), tuple(kv_offsets), return_lse)


def _ragged(problem: Problem, q_offsets: tuple[int, ...], kv_offsets: tuple[int, ...], return_lse: bool) -> Result:
    out, lse = problem.new_outputs()
    plan = None
    in_order = not (offsets_fault(q_offsets, len(problem.q)) or offsets_fault(kv_offsets, len(problem.k)))
    if in_order and q_offsets[-1] and kv_offsets[-1] and problem.scale > 0:
        plan = _run(problem, q_offsets, kv_offsets, out, lse)
    fix_up(problem, out, lse, written=plan is not None, planned=plan.q_offsets if plan else None)
    return (out, lse) if return_lse else out


def _run(
    problem: Problem, q_offsets: tuple[int, ...], kv_offsets: tuple[int, ...], out: torch.Tensor, lse: torch.Tensor
) -> Plan | None:
    """Returns the plan that ran. A call first seen during graph capture has none, as planning cannot be captured."""
    q, k, v, rows, keys = problem.q, problem.k, problem.v, q_offsets[-1], kv_offsets[-1]
    options = {
        "num_kv_heads": k.shape[1],
        "head_dim_qk": q.shape[2],
        "head_dim_vo": v.shape[2],
        "causal": problem.is_causal,
        "window_left": problem.window_left,
        "sm_scale": problem.scale,
    }
    key = q.device, q.dtype, q.shape[1], q_offsets, kv_offsets, *options.values()
    plan = None
    if is_capturing(q) and (plan := _plans.for_graph(key)) is None:
        return None
    with calling("flashinfer", ("FA3", q.dtype, q.shape[2], problem.window_left >= 0), q) as flashinfer:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        plan = plan or _plans.get(key, lambda: Plan(wrapper, q, q_offsets, kv_indptr=on_host(kv_offsets), **options))
        k, v = with_aligned_heads(k[:keys]), with_aligned_heads(v[:keys])
        plan.run(with_aligned_heads(q[:rows]), k=k, v=v, out=out[:rows], lse=lse[:rows])
    return plan


# No window: FA3 would read pages that lie wholly before it, which an engine may have freed.
@_on_hopper(
    "attention.mha_extend_with_kvcache",
    name="flashinfer_mha_extend",
    formats=plain_signatures("mha_extend_with_kvcache"),
    traits=_NO_OPTIONS | {"head_dim": {64, 128}, "graph_capture": {False}},
)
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
    """Each call reads the lengths on the host and plans."""
    _pages, page_size, kv_heads, dim = k_cache.shape
    screened = screened_lengths(k_cache, page_table, cache_seqlens)
    q_offsets, lengths = cu_seqlens_q.tolist(), screened.tolist()

    problem = Problem(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, softmax_scale, is_causal, page_table=page_table)
    out, lse = problem.new_outputs()
    rows = q_offsets[-1]
    has_work = rows > 0 and any(lengths) and not offsets_fault(q_offsets, len(q))
    usable = has_work and softmax_scale > 0 and _can_read_caches(k_cache, v_cache)
    if usable:
        counts = [ceil_div(length, page_size) for length in lengths]
        first_slots = torch.arange(max(counts), device=q.device) * page_size
        pages = page_table[:, : max(counts)][first_slots < screened[:, None]]
        with calling("flashinfer", ("paged FA3", q.dtype, dim), q) as flashinfer:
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
    fix_up(problem, out, lse, written=usable, planned=screened)
    return (out, lse) if return_lse else out


# No window: XQA would read pages that lie wholly before it, which an engine may have freed.
@_on_hopper(
    "attention.mha_decode_with_kvcache",
    name="flashinfer_mha_decode",
    formats=plain_signatures("mha_decode_with_kvcache"),
    traits=_NO_LSE | {"head_dim": {128}, "gqa_ratio": {4, 8}, "page_size": {16, 32, 64, 128}, "q_len": {1}},
    on=requiring((9, 0), (9, 0), "flashinfer", "triton"),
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
    """XQA needs no plan. Its fixed splits are slow on skewed batches."""
    (batch, heads, dim), (page_size, kv_heads) = q.shape, k_cache.shape[1:3]
    q_offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    problem = Problem(q, k_cache, v_cache, q_offsets, cache_seqlens, softmax_scale, page_table=page_table)
    out, lse = problem.new_outputs()

    # Loading a variant synchronises, and raises its limit of shared memory on the current device only.
    variant = "XQA", q.dtype, heads // kv_heads, page_size
    loadable = first_devices[variant] == q.device if variant in first_devices else not is_capturing(q)
    in_whole_heads = all(stride % dim == 0 for stride in k_cache.stride()[:3])
    usable = loadable and in_whole_heads and _can_read_caches(k_cache, v_cache) and batch <= _MAX_GRID
    lengths = screened_lengths(k_cache, page_table, cache_seqlens)
    if usable:
        with calling("flashinfer", variant, q) as flashinfer:
            flashinfer.xqa(
                q=fresh_copy(q.detach())[:, None],
                k_cache=k_cache.detach(),
                v_cache=v_cache.detach(),
                page_table=page_table.contiguous(),
                seq_lens=lengths[:, None],
                output=out[:, None],
                workspace_buffer=q.new_empty(_XQA_SCRATCH_BYTES, dtype=torch.uint8),
                semaphores=q.new_zeros(batch * kv_heads, dtype=torch.int32),
                num_kv_heads=kv_heads,
                page_size=page_size,
                q_scale=softmax_scale * dim**0.5,  # XQA divides by this root itself.
                enable_pdl=False,
            )
    # XQA gives no LSE, so only its output is judged.
    fix_up(problem, out, lse.zero_(), written=usable, planned=lengths)
    return out


def _can_read_caches(k_cache: torch.Tensor, v_cache: torch.Tensor) -> bool:
    """The paged kernels address both caches with the strides of the keys."""
    return k_cache.stride() == v_cache.stride() and has_aligned_heads(k_cache) and has_aligned_heads(v_cache)
