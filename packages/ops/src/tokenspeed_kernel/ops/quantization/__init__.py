"""Quantization to FP8, with a given scale or with scales taken from the data, and to INT8, MXFP8, MXFP4 and NVFP4."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.quantization.fp8 import quantize_fp8, quantize_fp8_with_scale
from tokenspeed_kernel.ops.quantization.int8 import quantize_int8
from tokenspeed_kernel.ops.quantization.quantize_mx import (
    nvfp4_global_scale,
    quantize_mxfp4,
    quantize_mxfp8,
    quantize_nvfp4,
)
from tokenspeed_kernel.profiling import kernel_scope

__all__ = [
    "kernel_scope",
    "nvfp4_global_scale",
    "quantize_fp8",
    "quantize_fp8_with_scale",
    "quantize_int8",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
]
