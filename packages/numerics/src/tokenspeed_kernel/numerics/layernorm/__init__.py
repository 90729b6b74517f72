"""The definitions of the `layernorm` family, registered on import."""

from tokenspeed_kernel.numerics.layernorm import norm  # noqa: F401
