"""The kernels for AMD GPUs."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.activation.aiter",
    "tokenspeed_kernel.ops.attention.aiter",
    "tokenspeed_kernel.ops.attention.gfx942",
    "tokenspeed_kernel.ops.gemm.aiter",
    "tokenspeed_kernel.ops.gemm.gfx942",
    "tokenspeed_kernel.ops.layernorm.aiter",
    "tokenspeed_kernel.ops.moe.aiter",
    "tokenspeed_kernel.ops.moe.gluon.mxfp4",
    "tokenspeed_kernel.ops.quantization.gfx942",
)
