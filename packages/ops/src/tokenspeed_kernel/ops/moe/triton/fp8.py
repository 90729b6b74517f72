"""The Triton expert layer on block FP8 weights. Large batches quantize their activations too, where the GPU has FP8."""

from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK
from tokenspeed_kernel.ops.moe.triton.registration import register_layer

register_layer("fp8", rounding="fp8", fp8_scale_block_shape={FP8_BLOCK})
