"""The kernels for NVIDIA GPUs."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.attention.flashinfer.decode",
    "tokenspeed_kernel.ops.attention.flashinfer.extend",
    "tokenspeed_kernel.ops.attention.flashinfer.prefill",
    "tokenspeed_kernel.ops.gemm.deep_gemm",
    "tokenspeed_kernel.ops.gemm.hopper",
)
