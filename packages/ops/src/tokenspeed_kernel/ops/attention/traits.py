"""What the attention ops ask of a kernel. No trait holds a batch size or a length, so the choices stay few."""

from __future__ import annotations

_ANY_OP = frozenset({"int64_indices", "head_scales"})
_MHA = _ANY_OP | {"window_right", "v_head_dim"}
_CACHED = _MHA | {"dense_cache", "cache_leftpad"}
FEATURES = {
    "mha_prefill": _MHA | {"non_causal"},
    "mha_extend_with_kvcache": _CACHED,
    "mha_decode_with_kvcache": _CACHED | {"non_causal", "tree_mask"},
    "mla_prefill": _ANY_OP,
    "mla_decode_with_kvcache": _ANY_OP | {"dense_cache"},
}
"""The kinds of call that a kernel gets only if it declares them. docs/ops/attention.md says what each brings."""


def option_traits(
    *,
    window_left: int = -1,
    logit_cap: float = 0.0,
    has_sinks: bool = False,
    has_scales: bool = False,
    return_lse: bool = False,
) -> dict[str, object]:
    """The options that every op but the merge has. `has_scales` covers q_scale, k_scale and v_scale."""
    return {
        "sliding_window": window_left >= 0,
        "support_logit_cap": logit_cap > 0,
        "support_sinks": has_sinks,
        "support_scales": has_scales,
        "return_lse": return_lse,
    }


def mha_prefill(q_heads: int, kv_heads: int, head_dim: int, *, graph_capture: bool = False) -> dict[str, object]:
    """`graph_capture` is true while a CUDA graph is being captured, when a kernel cannot read lengths on the host."""
    return {"head_dim": head_dim, "gqa_ratio": q_heads // kv_heads, "graph_capture": graph_capture}


def mha_extend(
    q_heads: int, kv_heads: int, head_dim: int, page_size: int, *, is_causal: bool, graph_capture: bool = False
) -> dict[str, object]:
    shared = mha_prefill(q_heads, kv_heads, head_dim, graph_capture=graph_capture)
    return shared | {"page_size": page_size, "is_causal": is_causal}


def mha_decode(q_heads: int, kv_heads: int, head_dim: int, page_size: int, q_len: int) -> dict[str, object]:
    return {"head_dim": head_dim, "gqa_ratio": q_heads // kv_heads, "page_size": page_size, "q_len": q_len}


def mla_prefill(
    q_heads: int, kv_heads: int, qk_head_dim: int, v_head_dim: int, *, is_causal: bool, graph_capture: bool = False
) -> dict[str, object]:
    return {
        "qk_head_dim": qk_head_dim,
        "v_head_dim": v_head_dim,
        "gqa_ratio": q_heads // kv_heads,
        "is_causal": is_causal,
        "graph_capture": graph_capture,
    }


def mla_decode(
    q_heads: int, qk_nope_head_dim: int, kv_lora_rank: int, qk_rope_head_dim: int, page_size: int, q_len: int
) -> dict[str, object]:
    return {
        "num_q_heads": q_heads,
        "qk_nope_head_dim": qk_nope_head_dim,
        "kv_lora_rank": kv_lora_rank,
        "qk_rope_head_dim": qk_rope_head_dim,
        "page_size": page_size,
        "q_len": q_len,
    }


def merge(head_dim: int) -> dict[str, object]:
    return {"head_dim": head_dim}
