"""The definitions of the `quantization` family, registered on import."""

from tokenspeed_kernel.numerics.quantization import fp8, int8, quantize_mx  # noqa: F401
