"""GEMM: dense, FP8 with a scale per tensor, per channel or per block, and MXFP8, MXFP4 and NVFP4."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.gemm.mm import bmm, mm
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["bmm", "kernel_scope", "mm"]
