"""The definitions of the `activation` family, registered on import."""

from tokenspeed_kernel.numerics.activation import definitions
from tokenspeed_kernel.numerics.activation.generator import ActivationInputGenerator

__all__ = ["ActivationInputGenerator", "definitions"]
