"""The definitions of the `layernorm` family, registered on import."""

from tokenspeed_kernel.numerics.layernorm import definitions
from tokenspeed_kernel.numerics.layernorm.generator import NormInputGenerator

__all__ = ["NormInputGenerator", "definitions"]
