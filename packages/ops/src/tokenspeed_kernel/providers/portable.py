"""The kernels that need no vendor library."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.attention.triton",
    "tokenspeed_kernel.ops.gemm.torch_blas",
    "tokenspeed_kernel.ops.gemm.torch_scaled",
    "tokenspeed_kernel.ops.gemm.triton",
    "tokenspeed_kernel.ops.quantization.triton",
)
