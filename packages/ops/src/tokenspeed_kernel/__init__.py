"""Vendor-neutral ops for LLM inference. Each call runs the fastest correct kernel for its formats and device."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from importlib import import_module
from typing import TYPE_CHECKING

from tokenspeed_kernel.profiling import bootstrap_profiling_from_env

if TYPE_CHECKING:
    from tokenspeed_kernel.ops.activation import (
        act_and_mul_quantize_fp8,
        gelu_and_mul,
        gelu_tanh_and_mul,
        silu_and_mul,
        swiglu_oai,
    )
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
    from tokenspeed_kernel.ops.kvcache import append_kv_cache, store_kv_cache
    from tokenspeed_kernel.ops.layernorm import qk_rmsnorm, rmsnorm, rmsnorm_quantize_fp8
    from tokenspeed_kernel.ops.moe import (
        moe_apply,
        moe_plan,
        moe_process_weights,
        moe_sigmoid_bias_topk,
        moe_softmax_topk,
    )
    from tokenspeed_kernel.ops.quantization import (
        nvfp4_global_scale,
        quantize_fp8,
        quantize_fp8_with_scale,
        quantize_mxfp4,
        quantize_mxfp8,
        quantize_nvfp4,
    )
    from tokenspeed_kernel.ops.sampling import argmax, sample
    from tokenspeed_kernel.ops.transform import hadamard_transform
    from tokenspeed_kernel.selection import NoKernelFoundError

__all__ = [
    "FusedSetKVBufferArg",
    "NoKernelFoundError",
    "act_and_mul_quantize_fp8",
    "append_kv_cache",
    "apply_rope",
    "apply_rope_mla",
    "argmax",
    "attn_merge_state",
    "bmm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "hadamard_transform",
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
    "nvfp4_global_scale",
    "qk_rmsnorm",
    "quantize_fp8",
    "quantize_fp8_with_scale",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "rmsnorm",
    "rmsnorm_quantize_fp8",
    "sample",
    "silu_and_mul",
    "store_kv_cache",
    "swiglu_oai",
]

# Exports load on first use, so that importing a low layer does not import torch.
_HOMES = {
    "FusedSetKVBufferArg": "ops.embedding",
    "NoKernelFoundError": "selection",
    "act_and_mul_quantize_fp8": "ops.activation",
    "append_kv_cache": "ops.kvcache",
    "apply_rope": "ops.embedding",
    "apply_rope_mla": "ops.embedding",
    "argmax": "ops.sampling",
    "attn_merge_state": "ops.attention",
    "bmm": "ops.gemm",
    "gelu_and_mul": "ops.activation",
    "gelu_tanh_and_mul": "ops.activation",
    "hadamard_transform": "ops.transform",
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
    "nvfp4_global_scale": "ops.quantization",
    "qk_rmsnorm": "ops.layernorm",
    "quantize_fp8": "ops.quantization",
    "quantize_fp8_with_scale": "ops.quantization",
    "quantize_mxfp4": "ops.quantization",
    "quantize_mxfp8": "ops.quantization",
    "quantize_nvfp4": "ops.quantization",
    "rmsnorm": "ops.layernorm",
    "rmsnorm_quantize_fp8": "ops.layernorm",
    "sample": "ops.sampling",
    "silu_and_mul": "ops.activation",
    "store_kv_cache": "ops.kvcache",
    "swiglu_oai": "ops.activation",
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
