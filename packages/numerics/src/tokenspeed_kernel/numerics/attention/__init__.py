"""The definitions of the attention ops, registered on import."""

from tokenspeed_kernel.numerics.attention import softmax
from tokenspeed_kernel.numerics.attention.merge import tolerance

__all__ = ["softmax", "tolerance"]
