"""The portable Triton kernels of the fused MoE and its routers."""
