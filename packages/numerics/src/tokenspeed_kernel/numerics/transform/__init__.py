"""The definition of `transform.hadamard_transform`, registered on import."""

from tokenspeed_kernel.numerics.transform.hadamard import HadamardInputGenerator

__all__ = ["HadamardInputGenerator"]
