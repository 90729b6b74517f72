"""The definitions of the `quantization` family, registered on import."""

from tokenspeed_kernel.numerics.quantization.definitions import tolerance
from tokenspeed_kernel.numerics.quantization.generator import QuantizationInputGenerator
from tokenspeed_kernel.numerics.quantization.microscaled import MicroscaledInputGenerator

__all__ = ["MicroscaledInputGenerator", "QuantizationInputGenerator", "tolerance"]
