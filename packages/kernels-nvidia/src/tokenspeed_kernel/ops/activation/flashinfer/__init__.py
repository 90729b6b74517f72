"""The import path that engines use on NVIDIA. These are the public ops, which select their kernel as usual."""

from tokenspeed_kernel.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]
