"""The definitions of the `activation` family, registered on import."""

from tokenspeed_kernel.numerics.activation import gated  # noqa: F401
