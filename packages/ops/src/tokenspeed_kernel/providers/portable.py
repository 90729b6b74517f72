"""The kernels that need no vendor library."""

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.activation.triton.kernels",
    "tokenspeed_kernel.ops.attention.triton.balanced",
    "tokenspeed_kernel.ops.attention.triton.merge",
    "tokenspeed_kernel.ops.attention.triton.tiled",
    "tokenspeed_kernel.ops.embedding.triton",
    "tokenspeed_kernel.ops.gemm.torch_blas",
    "tokenspeed_kernel.ops.gemm.triton.matmul",
    "tokenspeed_kernel.ops.gemm.triton.mixed",
    "tokenspeed_kernel.ops.gemm.triton.w8a8",
    "tokenspeed_kernel.ops.kvcache.triton.append",
    "tokenspeed_kernel.ops.kvcache.triton.store",
    "tokenspeed_kernel.ops.layernorm.triton.kernels",
    "tokenspeed_kernel.ops.moe.triton.fused_moe",
    "tokenspeed_kernel.ops.moe.triton.mxfp4",
    "tokenspeed_kernel.ops.moe.triton.routers",
    "tokenspeed_kernel.ops.quantization.triton.fp8",
    "tokenspeed_kernel.ops.quantization.triton.int8",
    "tokenspeed_kernel.ops.quantization.triton.microscaled",
    "tokenspeed_kernel.ops.sampling.triton.argmax",
    "tokenspeed_kernel.ops.sampling.triton.sample",
    "tokenspeed_kernel.ops.transform.triton",
    "tokenspeed_kernel.ops.triton_cache",  # no kernels, but all of Triton's need it before they compile
)
