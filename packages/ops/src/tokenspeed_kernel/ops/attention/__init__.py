"""Attention over ragged batches and paged caches: multi-head (MHA, with any GQA ratio) and latent (MLA)."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.attention.debug import debug_attention
from tokenspeed_kernel.ops.attention.merge import attn_merge_state
from tokenspeed_kernel.ops.attention.mha import mha_decode_with_kvcache, mha_extend_with_kvcache, mha_plan, mha_prefill
from tokenspeed_kernel.ops.attention.mla import mla_decode_with_kvcache, mla_prefill
from tokenspeed_kernel.profiling import kernel_scope

__all__ = [
    "attn_merge_state",
    "debug_attention",
    "kernel_scope",
    "mha_decode_with_kvcache",
    "mha_extend_with_kvcache",
    "mha_plan",
    "mha_prefill",
    "mla_decode_with_kvcache",
    "mla_prefill",
]
