"""The gated activations of an MLP, alone and fused with FP8 quantization."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.activation.gated import (
    act_and_mul_quantize_fp8,
    gelu_and_mul,
    gelu_tanh_and_mul,
    silu_and_mul,
    swiglu_oai,
)
from tokenspeed_kernel.profiling import kernel_scope

__all__ = [
    "act_and_mul_quantize_fp8",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "kernel_scope",
    "silu_and_mul",
    "swiglu_oai",
]
