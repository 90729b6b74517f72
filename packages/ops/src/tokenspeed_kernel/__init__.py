"""Vendor-neutral ops for LLM inference. Each call runs the fastest correct kernel for its formats and device."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from importlib import import_module
from typing import TYPE_CHECKING

from tokenspeed_kernel.profiling import bootstrap_profiling_from_env

if TYPE_CHECKING:
    from tokenspeed_kernel.ops.activation import act_and_mul_quantize_fp8 as act_and_mul_quantize_fp8
    from tokenspeed_kernel.ops.activation import gelu_and_mul as gelu_and_mul
    from tokenspeed_kernel.ops.activation import gelu_tanh_and_mul as gelu_tanh_and_mul
    from tokenspeed_kernel.ops.activation import silu_and_mul as silu_and_mul
    from tokenspeed_kernel.ops.activation import swiglu_oai as swiglu_oai
    from tokenspeed_kernel.ops.attention import attn_merge_state as attn_merge_state
    from tokenspeed_kernel.ops.attention import mha_decode_with_kvcache as mha_decode_with_kvcache
    from tokenspeed_kernel.ops.attention import mha_extend_with_kvcache as mha_extend_with_kvcache
    from tokenspeed_kernel.ops.attention import mha_plan as mha_plan
    from tokenspeed_kernel.ops.attention import mha_prefill as mha_prefill
    from tokenspeed_kernel.ops.attention import mla_decode_with_kvcache as mla_decode_with_kvcache
    from tokenspeed_kernel.ops.attention import mla_prefill as mla_prefill
    from tokenspeed_kernel.ops.embedding import FusedSetKVBufferArg as FusedSetKVBufferArg
    from tokenspeed_kernel.ops.embedding import apply_rope as apply_rope
    from tokenspeed_kernel.ops.embedding import apply_rope_mla as apply_rope_mla
    from tokenspeed_kernel.ops.gemm import QuantizedWeight as QuantizedWeight
    from tokenspeed_kernel.ops.gemm import bmm as bmm
    from tokenspeed_kernel.ops.gemm import mm as mm
    from tokenspeed_kernel.ops.gemm import prepare_weight as prepare_weight
    from tokenspeed_kernel.ops.kvcache import append_kv_cache as append_kv_cache
    from tokenspeed_kernel.ops.kvcache import store_kv_cache as store_kv_cache
    from tokenspeed_kernel.ops.layernorm import qk_rmsnorm as qk_rmsnorm
    from tokenspeed_kernel.ops.layernorm import rmsnorm as rmsnorm
    from tokenspeed_kernel.ops.layernorm import rmsnorm_quantize_fp8 as rmsnorm_quantize_fp8
    from tokenspeed_kernel.ops.moe import moe_apply as moe_apply
    from tokenspeed_kernel.ops.moe import moe_plan as moe_plan
    from tokenspeed_kernel.ops.moe import moe_process_weights as moe_process_weights
    from tokenspeed_kernel.ops.moe import moe_sigmoid_bias_topk as moe_sigmoid_bias_topk
    from tokenspeed_kernel.ops.moe import moe_softmax_topk as moe_softmax_topk
    from tokenspeed_kernel.ops.moe import prepare_experts as prepare_experts
    from tokenspeed_kernel.ops.quantization import nvfp4_global_scale as nvfp4_global_scale
    from tokenspeed_kernel.ops.quantization import quantize_fp8 as quantize_fp8
    from tokenspeed_kernel.ops.quantization import quantize_fp8_with_scale as quantize_fp8_with_scale
    from tokenspeed_kernel.ops.quantization import quantize_int8 as quantize_int8
    from tokenspeed_kernel.ops.quantization import quantize_mxfp4 as quantize_mxfp4
    from tokenspeed_kernel.ops.quantization import quantize_mxfp8 as quantize_mxfp8
    from tokenspeed_kernel.ops.quantization import quantize_nvfp4 as quantize_nvfp4
    from tokenspeed_kernel.ops.sampling import argmax as argmax
    from tokenspeed_kernel.ops.sampling import sample as sample
    from tokenspeed_kernel.ops.transform import hadamard_transform as hadamard_transform
    from tokenspeed_kernel.selection import NoKernelFoundError as NoKernelFoundError

# Exports load on first use, so that importing a low layer does not import torch.
_HOMES = {
    "FusedSetKVBufferArg": "ops.embedding",
    "NoKernelFoundError": "selection",
    "QuantizedWeight": "ops.gemm",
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
    "prepare_experts": "ops.moe",
    "prepare_weight": "ops.gemm",
    "qk_rmsnorm": "ops.layernorm",
    "quantize_fp8": "ops.quantization",
    "quantize_fp8_with_scale": "ops.quantization",
    "quantize_int8": "ops.quantization",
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
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


bootstrap_profiling_from_env()
