from tokenspeed_kernel.numerics.quantization.fp8 import to_fp8

__all__ = ["to_fp8"]
