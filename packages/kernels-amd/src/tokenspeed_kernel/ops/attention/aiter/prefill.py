"""Ragged attention through aiter's `flash_attn_varlen_func`, which runs assembly or Composable Kernel's FMHA."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import MAX_BYTES, call, constant
from tokenspeed_kernel.ops.attention.aiter.library import register
from tokenspeed_kernel.ops.attention.softmax_op import Result
from tokenspeed_kernel.ops.attention.triton import kernels, launch
from tokenspeed_kernel.ops.core.vendor import with_aligned_heads

_NEAREST_EVEN = 0
_MAX_GRID = 65535


@register("mha_prefill", {"sliding_window", "support_sinks", "return_lse"}, head_dim=range(32, 257, 8))
def aiter_mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    max_seqlen: int,
    **options: Any,
) -> Result:
    q, k, v = map(with_aligned_heads, (q, k, v))
    scale, window, sinks = options["softmax_scale"], options.get("window_left", -1), options.get("sinks")
    # aiter sizes its grid by the longest request. Only the device knows that, and whether there are padding rows.
    longest = len(q)
    usable = (
        longest > 0
        and scale > 0  # It finds the largest score before scaling.
        and window != 0  # It takes that for no window, and then finds no kernel.
        and len(cu_seqlens) <= _MAX_GRID
        and max(map(_span, (q, k, v))) <= MAX_BYTES
        and q.nbytes <= MAX_BYTES
        and constant("jit.core.ENABLE_CK", q)  # Without it, a kernel with other conventions runs.
    )
    if not usable:
        return kernels.mha_prefill(launch.invariant, q, k, v, cu_seqlens, cu_seqlens_cpu, max_seqlen, **options)

    needs_lse = options.get("return_lse", False) or sinks is not None
    out, offsets = q.new_zeros(q.shape), cu_seqlens.clamp(0, len(q)).cummax(0).values
    result = call(
        "flash_attn_varlen_func",
        (q.dtype, q.shape[2], 0 <= window < longest, longest == 1, needs_lse),
        q,
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scale,
        causal=True,
        window_size=(window, -1, 0),
        return_lse=needs_lse,
        how_v3_bf16_cvt=_NEAREST_EVEN,
        out=out,
    )
    if not needs_lse:
        return out
    lse, rows = result[1].T.contiguous(), torch.arange(len(q), device=q.device)[:, None]
    lse.masked_fill_((rows < offsets[0]) | (rows >= offsets[-1]), -math.inf)
    if sinks is not None:  # The assembly kernel accepts sinks and ignores them.
        total = torch.logaddexp(lse, sinks.detach().float())
        out.mul_((lse - total).exp_().nan_to_num_(nan=0.0)[..., None])
        lse = total
    return (out, lse) if options.get("return_lse") else out


def _span(tensor: torch.Tensor) -> int:
    """A bound on the bytes from the first element to the last."""
    return tensor.itemsize * (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    )
