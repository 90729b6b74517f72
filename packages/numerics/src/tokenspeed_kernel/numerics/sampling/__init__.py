"""The definitions of the sampling ops, which are registered on import."""

from tokenspeed_kernel.numerics.sampling import sample  # noqa: F401
