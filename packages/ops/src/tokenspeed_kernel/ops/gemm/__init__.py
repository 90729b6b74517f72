"""Matrix products: dense, and FP8 with a scale per tensor, per channel or per block."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.gemm.api import bmm, mm
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["bmm", "kernel_scope", "mm"]
