from tokenspeed_kernel.ops.quantization.triton.fp8 import quantize_per_group

__all__ = ["quantize_per_group"]
