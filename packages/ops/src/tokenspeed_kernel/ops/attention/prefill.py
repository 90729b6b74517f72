"""`mha_prefill`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.attention import debug, traits
from tokenspeed_kernel.ops.attention.checks import OFFSETS, Call, Sizes, check_offsets
from tokenspeed_kernel.ops.attention.options import Scale, count, describe
from tokenspeed_kernel.ops.attention.scalars import check_scalars
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.attention.tracing import traceable
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.tensors import ceil_div, is_capturing


def mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int] | torch.Tensor,
    max_seqlen: int,
    window_left: int = -1,
    logit_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    override: str | None = None,
    solution: str | None = None,
    *,
    softmax_scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Result:
    """Causal attention within each request of a ragged batch. Returns [T, Hq, D], and the LSE [T, Hq] if asked.

    q is [T, Hq, D], and k and v are [T, Hkv, D]. `cu_seqlens` [B + 1] bounds the requests, and `cu_seqlens_cpu` holds
    the same numbers in a list or a CPU tensor.
    """
    if not are_plain(q, k, v, cu_seqlens, sinks, q_scale, k_scale, v_scale):
        return call_plain(mha_prefill, locals())
    call = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens": cu_seqlens,
        "cu_seqlens_cpu": cu_seqlens_cpu,
        "max_seqlen": max_seqlen,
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
    return (_trace if is_compiling() else _op.run)(call, override, solution)


class _Prefill(SoftmaxOp):
    mode = "mha_prefill"
    operands: ClassVar = {
        "q": ("tokens", "num_q_heads", "head_dim"),
        "k": ("tokens", "num_kv_heads", "head_dim"),
        "v": ("tokens", "num_kv_heads", "head_dim"),
    }
    indices: ClassVar = {"cu_seqlens": OFFSETS}
    counts = ("max_seqlen",)

    def run(self, call: Call, override: str | None, solution: str | None, out: torch.Tensor | None = None) -> Result:
        call["cu_seqlens_cpu"] = _as_list(self.mode, call["cu_seqlens_cpu"])
        return super().run(call, override, solution, out)

    def form(self, call: Call) -> Hashable:
        q, k, v, offsets, host = call["q"], call["k"], call["v"], call["cu_seqlens"], call["cu_seqlens_cpu"]
        q_shape, k_shape, entries = q.shape, k.shape, len(host)
        return (
            (q_shape[1:], q.dtype, q.device, q_shape[0] > 0),
            (k_shape[1:], k.dtype, k.device, k_shape[0] == q_shape[0]),
            (v.shape == k_shape, v.dtype, v.device),
            (offsets.shape == (entries,), offsets.dtype, offsets.device, entries > 1),
            entries > 0 and host[0] == 0 and host[-1] <= q_shape[0] and host == sorted(host),
            is_capturing(q),
        )

    def hint(self, call: Call) -> Hashable:
        return call["q"].shape, tuple(call["cu_seqlens_cpu"]), is_capturing(call["q"])

    def check_sizes(self, call: Call, sizes: Sizes) -> None:
        super().check_sizes(call, sizes)
        op, host = self.mode, call["cu_seqlens_cpu"]
        if len(host) != sizes["batch"] + 1:
            raise ValueError(f"{op}: cu_seqlens_cpu has {len(host)} entries but cu_seqlens has {sizes['batch'] + 1}")
        check_offsets(op, "cu_seqlens_cpu", host, "q", sizes["tokens"])

    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]:
        heads = sizes["num_q_heads"], sizes["num_kv_heads"], sizes["head_dim"]
        return traits.mha_prefill(*heads, graph_capture=is_capturing(call["q"]))

    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        named = {name: sizes[name] for name in ("batch", "num_q_heads", "num_kv_heads", "head_dim")}
        return named | {"seq_len": ceil_div(sizes["tokens"], sizes["batch"])}

    def check_contents(self, call: Call) -> None:
        debug.lengths_between(self.mode, call, "cu_seqlens", "q", "max_seqlen")
        host = torch.tensor(call["cu_seqlens_cpu"], device="cpu")
        debug.check_copy(self.mode, "cu_seqlens_cpu", host, "cu_seqlens", call["cu_seqlens"])


def _as_list(op: str, offsets: object) -> list[int]:
    if isinstance(offsets, torch.Tensor) and offsets.is_cpu and offsets.ndim == 1:
        offsets = offsets.tolist()
    if not isinstance(offsets, list | tuple):
        raise ValueError(
            f"{op}: cu_seqlens_cpu must be a list of integers or a 1-D CPU tensor, got {describe(offsets)}"
        )
    if set(map(type, offsets)) == {int}:
        return list(offsets)
    return [count(op, "each entry of cu_seqlens_cpu", offset) for offset in offsets]


_op = _Prefill()
_trace = traceable(_op)
