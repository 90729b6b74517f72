"""The definitions of the attention ops, registered on import."""

from tokenspeed_kernel.numerics.attention import softmax
from tokenspeed_kernel.numerics.attention.generator import AttentionInputGenerator
from tokenspeed_kernel.numerics.attention.merge import MergeInputGenerator, tolerance

__all__ = ["AttentionInputGenerator", "MergeInputGenerator", "softmax", "tolerance"]
