"""Rotary position embeddings, alone or fused with the KV store or with FP8 quantization."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.embedding.rope import FusedSetKVBufferArg, apply_rope
from tokenspeed_kernel.ops.embedding.rope_mla import apply_rope_mla
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["FusedSetKVBufferArg", "apply_rope", "apply_rope_mla", "kernel_scope"]
