"""The kernels for AMD GPUs."""

KERNEL_MODULES = ("tokenspeed_kernel.ops.gemm.gfx942",)
