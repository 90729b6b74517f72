"""The supported architectures: their names, and what transformers assumes for a key that a config leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenspeed_kernel.selection.files import printable
from tokenspeed_kernel.workloads.config import Config

_CLASSES = {
    "LlamaForCausalLM": "llama",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "GptOssForCausalLM": "gpt_oss",
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _defaults(*sizes: int, **others: object) -> dict[str, object]:
    return dict(zip(_SIZES, sizes, strict=True)) | others


DEFAULTS = {
    "llama": _defaults(32000, 4096, 11008, 32, 32),
    "qwen3": _defaults(
        *(151936, 4096, 22016, 32, 32), num_key_value_heads=32, head_dim=128, sliding_window=4096, max_window_layers=28
    ),
    "qwen3_moe": _defaults(
        *(151936, 2048, 6144, 24, 32),
        num_key_value_heads=4,
        sliding_window=4096,
        decoder_sparse_step=1,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
    ),
    "deepseek_v3": _defaults(
        *(129280, 7168, 18432, 61, 128),
        moe_intermediate_size=2048,
        n_shared_experts=1,
        n_routed_experts=256,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        n_group=8,
        topk_group=4,
        norm_topk_prob=True,
        first_k_dense_replace=3,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_interleave=True,
    ),
    "gpt_oss": _defaults(
        *(201088, 2880, 2880, 36, 64),
        num_key_value_heads=8,
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        num_local_experts=128,
        num_experts_per_tok=4,
    ),
}
EXPERT_COUNT = {"qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts", "gpt_oss": "num_local_experts"}


def identify(entries: Mapping[str, Any]) -> tuple[str, Config]:
    """The architecture, and the config with its defaults. As in engines, `architectures` outranks `model_type`."""
    given = Config(entries)
    classes, kind = given.items("architectures", str), given.text("model_type")
    if not classes and not kind:
        raise ValueError("it has neither architectures nor model_type, so it is no Hugging Face model config")
    known = {name.lower(): found for name, found in _CLASSES.items()}  # the first Llamas are LLaMAForCausalLM
    found = next((known[name.lower()] for name in classes if name.lower() in known), None if classes else kind)
    if found is None or found not in DEFAULTS:
        named = f"{classes[0]} (model_type {kind!r})" if classes and kind else classes[0] if classes else repr(kind)
        raise ValueError(f"the architecture {printable(named)} is not supported, only {', '.join(_CLASSES)}")
    # transformers saves the number of experts under either of two names.
    counts = [entries[key] for key in EXPERT_COUNT.values() if key in entries]
    alias = {EXPERT_COUNT[found]: counts[0]} if counts and found in EXPERT_COUNT else {}
    return found, Config({**DEFAULTS[found], **alias, **entries})
