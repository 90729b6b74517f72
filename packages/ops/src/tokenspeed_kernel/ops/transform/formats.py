"""The signature of this family's kernels: a dense `x`."""

from tokenspeed_kernel.ops.quantization.formats import signature

__all__ = ["signature"]
