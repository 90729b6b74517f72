"""Vendor-neutral ops for LLM inference. Each call runs the fastest correct kernel for its formats and device."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from importlib import import_module
from typing import TYPE_CHECKING

from tokenspeed_kernel.profiling import bootstrap_profiling_from_env

if TYPE_CHECKING:
    from tokenspeed_kernel.ops.attention import (
        attn_merge_state,
        mha_decode_with_kvcache,
        mha_extend_with_kvcache,
        mha_plan,
        mha_prefill,
        mla_decode_with_kvcache,
        mla_prefill,
    )
    from tokenspeed_kernel.ops.embedding import FusedSetKVBufferArg, apply_rope, apply_rope_mla
    from tokenspeed_kernel.ops.gemm import bmm, mm
    from tokenspeed_kernel.ops.kvcache import store_kv_cache
    from tokenspeed_kernel.ops.moe import (
        moe_apply,
        moe_plan,
        moe_process_weights,
        moe_sigmoid_bias_topk,
        moe_softmax_topk,
    )
    from tokenspeed_kernel.ops.quantization import (
        quantize_fp8,
        quantize_fp8_with_scale,
        quantize_mxfp4,
        quantize_mxfp8,
        quantize_nvfp4,
    )
    from tokenspeed_kernel.ops.sampling import argmax, sample
    from tokenspeed_kernel.selection import NoKernelFoundError

__all__ = [
    "FusedSetKVBufferArg",
    "NoKernelFoundError",
    "apply_rope",
    "apply_rope_mla",
    "argmax",
    "attn_merge_state",
    "bmm",
    "mha_decode_with_kvcache",
    "mha_extend_with_kvcache",
    "mha_plan",
    "mha_prefill",
    "mla_decode_with_kvcache",
    "mla_prefill",
    "mm",
    "moe_apply",
    "moe_plan",
    "moe_process_weights",
    "moe_sigmoid_bias_topk",
    "moe_softmax_topk",
    "quantize_fp8",
    "quantize_fp8_with_scale",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "sample",
    "store_kv_cache",
]

# Exports load on first use, so that importing a low layer does not import torch.
_HOMES = {
    "FusedSetKVBufferArg": "ops.embedding",
    "NoKernelFoundError": "selection",
    "apply_rope": "ops.embedding",
    "apply_rope_mla": "ops.embedding",
    "argmax": "ops.sampling",
    "attn_merge_state": "ops.attention",
    "bmm": "ops.gemm",
    "mha_decode_with_kvcache": "ops.attention",
    "mha_extend_with_kvcache": "ops.attention",
    "mha_plan": "ops.attention",
    "mha_prefill": "ops.attention",
    "mla_decode_with_kvcache": "ops.attention",
    "mla_prefill": "ops.attention",
    "mm": "ops.gemm",
    "moe_apply": "ops.moe",
    "moe_plan": "ops.moe",
    "moe_process_weights": "ops.moe",
    "moe_sigmoid_bias_topk": "ops.moe",
    "moe_softmax_topk": "ops.moe",
    "quantize_fp8": "ops.quantization",
    "quantize_fp8_with_scale": "ops.quantization",
    "quantize_mxfp4": "ops.quantization",
    "quantize_mxfp8": "ops.quantization",
    "quantize_nvfp4": "ops.quantization",
    "sample": "ops.sampling",
    "store_kv_cache": "ops.kvcache",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


bootstrap_profiling_from_env()
