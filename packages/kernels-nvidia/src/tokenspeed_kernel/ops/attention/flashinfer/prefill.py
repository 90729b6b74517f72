"""Ragged attention through FlashInfer's FlashAttention-3 kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tokenspeed_kernel.ops.attention.checks import are_in_order
from tokenspeed_kernel.ops.attention.flashinfer.layouts import with_aligned_heads
from tokenspeed_kernel.ops.attention.flashinfer.library import ON_REQUEST, calling, register
from tokenspeed_kernel.ops.attention.flashinfer.mend import Problem, mend
from tokenspeed_kernel.ops.attention.flashinfer.plans import Plan, PlanStore, on_host
from tokenspeed_kernel.ops.attention.softmax_op import Result
from tokenspeed_kernel.ops.tensors import is_capturing
from tokenspeed_kernel.registry import Priority

_plans = PlanStore()


@register("mha_prefill", Priority.SPECIALIZED, head_dim={64, 128, 256}, sliding_window={False, True})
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


@register("mla_prefill", ON_REQUEST, qk_head_dim={192}, v_head_dim={128}, graph_capture={False})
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
    in_order = are_in_order(q_offsets, len(problem.q)) and are_in_order(kv_offsets, len(problem.k))
    if in_order and q_offsets[-1] and kv_offsets[-1] and problem.scale > 0:
        plan = _run(problem, q_offsets, kv_offsets, out, lse)
    mend(problem, out, lse, written=plan is not None, planned=plan.q_offsets if plan else None)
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
    with calling(("FA3", q.dtype, q.shape[2], problem.window_left >= 0), q) as flashinfer:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        plan = plan or _plans.get(key, lambda: Plan(wrapper, q, q_offsets, kv_indptr=on_host(kv_offsets), **options))
        k, v = with_aligned_heads(k[:keys]), with_aligned_heads(v[:keys])
        plan.run(with_aligned_heads(q[:rows]), k=k, v=v, out=out[:rows], lse=lse[:rows])
    return plan
