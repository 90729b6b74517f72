"""The expert layer for Hopper on block FP8 weights."""

from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK
from tokenspeed_kernel.ops.moe.gluon_sm90.layer import declare_layer

gluon_fp8_moe_apply = declare_layer("fp8", rounding="fp8", fp8_scale_block_shape={FP8_BLOCK})
