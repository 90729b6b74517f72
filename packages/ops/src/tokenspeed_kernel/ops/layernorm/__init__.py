"""RMSNorm: of rows, of attention heads, and fused with FP8 quantization."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.layernorm.norm import qk_rmsnorm, rmsnorm, rmsnorm_quantize_fp8
from tokenspeed_kernel.profiling import kernel_scope

__all__ = ["kernel_scope", "qk_rmsnorm", "rmsnorm", "rmsnorm_quantize_fp8"]
