"""The Triton expert layer on NVFP4 weights, which stay packed in memory. The input scales are not needed."""

from tokenspeed_kernel.ops.moe.triton.registration import register_layer

register_layer("nvfp4")
