"""The Triton expert layer on weights of the activations' own type."""

from tokenspeed_kernel.ops.moe.triton.registration import register_layer

register_layer("unquant")
