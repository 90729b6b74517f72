"""`mla_prefill`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import debug, traits
from tokenspeed_kernel.ops.attention.checks import OFFSETS, Call, Sizes
from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.attention.scalars import check_scalars
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.attention.tracing import traceable
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.tensors import ceil_div, is_capturing


def mla_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    softmax_scale: float,
    seq_lens_kv: torch.Tensor | None = None,
    is_causal: bool = True,
    logit_cap: float = 0.0,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    override: str | None = None,
    solution: str | None = None,
    *,
    window_left: int = -1,
    sinks: torch.Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Result:
    """Ragged attention on expanded keys and values. Returns [Tq, Hq, Dv], and the LSE [Tq, Hq] if asked.

    q is [Tq, Hq, Dqk], k is [Tkv, Hkv, Dqk] and v is [Tkv, Hkv, Dv]. A request's queries and keys may differ in number,
    and the masks line up their ends. `seq_lens_kv` [B] repeats the lengths of `cu_seqlens_kv`.
    """
    if not are_plain(q, k, v, cu_seqlens_q, cu_seqlens_kv, seq_lens_kv, out, sinks, q_scale, k_scale, v_scale):
        return call_plain(mla_prefill, locals())
    call = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv,
        "seq_lens_kv": seq_lens_kv,
        "is_causal": flag(_op.mode, "is_causal", is_causal),
        "softmax_scale": softmax_scale,
        "window_left": window_left,
        "logit_cap": logit_cap,
        "sinks": sinks,
        "return_lse": return_lse,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    check_scalars(_op.mode, return_lse, logit_cap, softmax_scale, q_scale, k_scale, v_scale)
    return (_trace if is_compiling() else _op.run)(call, override, solution, out)


class _LatentPrefill(SoftmaxOp):
    mode = "mla_prefill"
    operands: ClassVar = {
        "q": ("tokens", "num_q_heads", "qk_head_dim"),
        "k": ("kv_tokens", "num_kv_heads", "qk_head_dim"),
        "v": ("kv_tokens", "num_kv_heads", "v_head_dim"),
    }
    indices: ClassVar = {"cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS, "seq_lens_kv": ("batch",)}
    counts = ("max_seqlen_q", "max_seqlen_kv")
    withheld = ("seq_lens_kv",)
    has_default_softmax_scale = False

    def form(self, call: Call) -> Hashable:
        q, k, v = call["q"], call["k"], call["v"]
        q_offsets, kv_offsets, copy = call["cu_seqlens_q"], call["cu_seqlens_kv"], call["seq_lens_kv"]
        q_shape, k_shape, v_shape, offsets_shape = q.shape, k.shape, v.shape, q_offsets.shape
        batch = offsets_shape[0] - 1
        return (
            (len(q_shape), q_shape[1], q_shape[2], q.dtype, q.device, q_shape[0] > 0),
            (len(k_shape), k_shape[1], k_shape[2], k.dtype, k.device, k_shape[0] > 0),
            (len(v_shape), v_shape[1], v_shape[2], v.dtype, v.device, v_shape[0] == k_shape[0]),
            (len(offsets_shape), q_offsets.dtype, q_offsets.device, min(batch, 1)),
            (kv_offsets.shape == offsets_shape, kv_offsets.dtype, kv_offsets.device),
            copy is None or (copy.shape == (batch,), copy.dtype, copy.device),
            call["is_causal"],
            is_capturing(q),
        )

    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]:
        heads = sizes["num_q_heads"], sizes["num_kv_heads"], sizes["qk_head_dim"], sizes["v_head_dim"]
        return traits.mla_prefill(*heads, is_causal=call["is_causal"], graph_capture=is_capturing(call["q"]))

    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        named = {name: sizes[name] for name in ("batch", "num_q_heads", "num_kv_heads", "qk_head_dim", "v_head_dim")}
        q_len, kv_len = (ceil_div(sizes[rows], sizes["batch"]) for rows in ("tokens", "kv_tokens"))
        return named | {"q_len": q_len, "kv_len": kv_len, "is_causal": int(call["is_causal"])}

    def check_contents(self, call: Call) -> None:
        debug.lengths_between(self.mode, call, "cu_seqlens_q", "q", "max_seqlen_q")
        kv_lens = debug.lengths_between(self.mode, call, "cu_seqlens_kv", "k", "max_seqlen_kv")
        if call["seq_lens_kv"] is not None:
            debug.check_copy(self.mode, "seq_lens_kv", call["seq_lens_kv"], "cu_seqlens_kv", kv_lens)


_op = _LatentPrefill()
_trace = traceable(_op)
