"""FlashAttention-3 and FlashMLA, as vLLM builds and calls them. Their schedules are made once, outside the timing."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from scoreboard.peers.loader import ops
from scoreboard.peers.paging import cut_table, paged
from scoreboard.row import Call, Operands

# The most splits of the keys. vLLM allows 32 in a CUDA graph, and otherwise leaves the number to the library.
GRAPH_SPLITS, AUTO_SPLITS, NO_SPLITS = 32, 0, 1

_UNUSED = dict.fromkeys(("k_new", "v_new", "cu_seqlens_k_new", "seqused_q", "kv_batch_idx", "leftpad_k", "out"))
_UNUSED |= dict.fromkeys(("rotary_cos", "rotary_sin", "seqlens_rotary", "cp_tot_seqused_k"))
_ONE_GPU = {"cp_world_size": 1, "cp_rank": 0}
_SETTINGS = {"is_causal": True, "pack_gqa": None, "sm_margin": 0}


def _fa3(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    q_offsets: torch.Tensor,
    longest_q: int,
    lengths: torch.Tensor,
    table: torch.Tensor | None,
    splits: int,
    scheduled: bool = True,
    q_v: torch.Tensor | None = None,
    scale: float | None = None,
    window_left: int = -1,
    sinks: torch.Tensor | None = None,
) -> Call:
    """Causal attention. With no table, the keys lie as the queries do."""
    library, batch, kv_heads = ops("_vllm_fa3_C"), len(lengths), k.shape[-2]
    shared: dict[str, Any] = {
        "cu_seqlens_q": q_offsets,
        "cu_seqlens_k": q_offsets if table is None else None,
        "max_seqlen_q": longest_q,
        "max_seqlen_k": int(lengths.max()),
        "num_splits": splits,
        "window_size_left": window_left,
        "window_size_right": -1 if window_left < 0 else 0,
        **_SETTINGS,
    }
    schedule = partial(
        library.get_scheduler_metadata,
        batch_size=batch,
        num_heads=q.shape[-2],
        num_heads_k=kv_heads,
        headdim=q.shape[-1],
        headdim_v=v.shape[-1],
        qkv_dtype=q.dtype,
        seqused_k=lengths,
        cu_seqlens_k_new=None,
        seqused_q=None,
        leftpad_k=None,
        page_size=None if table is None else k.shape[1],
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    descale = torch.ones(batch, kv_heads, device=q.device) if q.dtype.itemsize == 1 else None
    forward = partial(
        library.fwd,
        q=q,
        k=k,
        v=v,
        q_v=q_v,
        seqused_k=None if table is None else lengths,
        page_table=table,
        q_descale=descale,
        k_descale=descale,
        v_descale=descale,
        softmax_scale=scale or q.shape[-1] ** -0.5,
        softcap=0.0,
        s_aux=sinks,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule() if scheduled else None,
        **shared,
        **_UNUSED,
        **_ONE_GPU,
    )
    return lambda: forward()[0]


def fa3_forward(q: torch.Tensor, **arguments: Any) -> list[torch.Tensor]:
    """One call by the names of the library's schema, with flash-attn's defaults. The output and the LSE come first."""
    absent = ("q_v", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "max_seqlen_q", "max_seqlen_k", "page_table", "s_aux")
    defaults: dict[str, Any] = dict.fromkeys((*absent, "q_descale", "k_descale", "v_descale", "scheduler_metadata"))
    defaults |= {
        **_UNUSED,
        **_ONE_GPU,
        **_SETTINGS,
        "is_causal": False,
        "window_size_left": -1,
        "window_size_right": -1,
    }
    defaults |= {"softmax_scale": q.shape[-1] ** -0.5, "softcap": 0.0, "is_rotary_interleaved": True}
    results: list[torch.Tensor] = ops("_vllm_fa3_C").fwd(q=q, **defaults | {"num_splits": NO_SPLITS} | arguments)
    return results


def _one_query_each(q: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)


def _window(x: Operands) -> dict[str, Any]:
    return {name: x[name] for name in ("window_left", "sinks") if name in x}


def fa3_cached(x: Operands, splits: int) -> Call:
    """A decode or an extend."""
    q, k, v = x["q"], x["k_cache"], x["v_cache"]
    offsets = x["cu_seqlens_q"] if "cu_seqlens_q" in x else _one_query_each(q)
    keys = {"lengths": x["cache_seqlens"], "table": cut_table(x, k.shape[1])}
    return _fa3(q, k, v, q_offsets=offsets, longest_q=x["max_seqlen_q"], splits=splits, **keys, **_window(x))


def fa3_prefill(x: Operands, scheduled: bool) -> Call:
    requests = {"q_offsets": x["cu_seqlens"], "longest_q": x["max_seqlen"], "lengths": x["cu_seqlens"].diff()}
    return _fa3(x["q"], x["k"], x["v"], table=None, splits=NO_SPLITS, scheduled=scheduled, **requests, **_window(x))


def fa3_prefill_paged(x: Operands, page_size: int) -> Call:
    """vLLM stores a prompt's keys and values first, and attends to the cache. Storing them is not timed."""
    (k, v), table = paged([x["k"], x["v"]], x["cu_seqlens_cpu"], page_size)
    requests = {"q_offsets": x["cu_seqlens"], "longest_q": x["max_seqlen"], "lengths": x["cu_seqlens"].diff()}
    return _fa3(x["q"], k, v, table=table, splits=AUTO_SPLITS, **requests, **_window(x))


def fa3_mla(x: Operands, splits: int) -> Call:
    """Its queries and keys are the rotary parts. The latent parts are `q_v` and the values."""
    q, cache, rank = x["q"][:, 0], x["kv_cache"], x["kv_lora_rank"]
    return _fa3(
        q[..., rank:].contiguous(),
        cache[..., rank:],
        cache[..., :rank],
        q_v=q[..., :rank].contiguous(),
        q_offsets=_one_query_each(q),
        longest_q=1,
        lengths=x["cache_seqlens"],
        table=cut_table(x, cache.shape[1]),
        splits=splits,
        scale=x["softmax_scale"],
    )


def flash_mla(x: Operands) -> Call:
    """A call without a schedule makes one, and returns it after the output and the LSE."""
    cache = x["kv_cache"]
    keys = cache, x["kv_lora_rank"], x["cache_seqlens"], cut_table(x, cache.shape[1])
    decode = partial(ops("_flashmla_C").dense_decode_fwd, x["q"], *keys, x["softmax_scale"], False)
    _, _, schedule, splits = decode(None, None, None)
    return lambda: decode(schedule, splits, None)[0]
