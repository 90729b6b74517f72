"""The expert layer for Hopper on 16-bit weights."""

from tokenspeed_kernel.ops.moe.gluon_sm90.layer import declare_layer

gluon_unquant_moe_apply = declare_layer("unquant", rounding="input")
