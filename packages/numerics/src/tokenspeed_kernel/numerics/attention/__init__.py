"""The definitions of the attention ops, registered on import."""

from tokenspeed_kernel.numerics.attention.definitions import tolerance
from tokenspeed_kernel.numerics.attention.generator import AttentionInputGenerator
from tokenspeed_kernel.numerics.attention.merge import MergeInputGenerator

__all__ = ["AttentionInputGenerator", "MergeInputGenerator", "tolerance"]
