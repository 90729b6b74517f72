"""The definitions of `quantization.fp8` and `quantization.fp8_with_scale`, registered on import."""

from tokenspeed_kernel.numerics.quantization.definitions import tolerance
from tokenspeed_kernel.numerics.quantization.generator import QuantizationInputGenerator

__all__ = ["QuantizationInputGenerator", "tolerance"]
