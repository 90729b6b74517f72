from tokenspeed_kernel.numerics.quantization.fp8 import VALUES, QuantizationInputGenerator

__all__ = ["VALUES", "QuantizationInputGenerator"]
