"""The kernels for NVIDIA GPUs."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.gemm.deep_gemm",
    "tokenspeed_kernel.ops.gemm.hopper",
)
