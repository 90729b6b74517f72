"""The kernels for AMD GPUs."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.attention.gfx942",
    "tokenspeed_kernel.ops.gemm.gfx942",
    "tokenspeed_kernel.ops.quantization.gfx942",
)
