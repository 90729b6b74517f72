"""GEMM: dense, FP8, INT8, MXFP8, MXFP4 and NVFP4, and the layers of quantized checkpoints."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.gemm.checkpoints import prepare_weight
from tokenspeed_kernel.ops.gemm.mm import bmm, mm
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["QuantizedWeight", "bmm", "kernel_scope", "mm", "prepare_weight"]
