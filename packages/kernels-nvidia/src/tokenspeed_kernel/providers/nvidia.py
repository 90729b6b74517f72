"""The kernels for NVIDIA GPUs, which of them are fastest on Hopper, and which have passed their checks."""

from pathlib import Path

MEASUREMENTS = (Path(__file__).with_name("hopper.json"),)
RECORDS = (Path(__file__).with_name("nvidia_verified.json"),)

KERNEL_MODULES = (
    "tokenspeed_kernel.ops.activation.flashinfer.kernels",
    "tokenspeed_kernel.ops.attention.flashinfer.kernels",
    "tokenspeed_kernel.ops.attention.gluon_sm90.decode",
    "tokenspeed_kernel.ops.attention.gluon_sm90.prefill",
    "tokenspeed_kernel.ops.embedding.flashinfer",
    "tokenspeed_kernel.ops.gemm.deep_gemm",
    "tokenspeed_kernel.ops.gemm.flashinfer",
    "tokenspeed_kernel.ops.gemm.gluon_sm90.mixed",
    "tokenspeed_kernel.ops.gemm.gluon_sm90.w8a8",
    "tokenspeed_kernel.ops.gemm.sm90_priorities",
    "tokenspeed_kernel.ops.layernorm.flashinfer.kernels",
    "tokenspeed_kernel.ops.moe.flashinfer.cutedsl_deepep_nvfp4",
    "tokenspeed_kernel.ops.moe.flashinfer.cutlass_fp8",
    "tokenspeed_kernel.ops.moe.flashinfer.cutlass_nvfp4",
    "tokenspeed_kernel.ops.moe.flashinfer.cutlass_unquant",
    "tokenspeed_kernel.ops.moe.flashinfer.trtllm_mxfp4",
    "tokenspeed_kernel.ops.moe.flashinfer.trtllm_nvfp4",
    "tokenspeed_kernel.ops.moe.flashinfer.trtllm_unquant",
    "tokenspeed_kernel.ops.moe.gluon_sm90.layer",
    "tokenspeed_kernel.ops.moe.gluon_sm90.mixed",
)
