"""The Triton expert layer on MXFP4 weights, which stay packed in memory."""

from tokenspeed_kernel.ops.moe.triton.registration import register_layer

register_layer("mxfp4")
