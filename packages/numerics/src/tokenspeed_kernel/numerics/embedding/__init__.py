"""The definitions of the rotary embeddings, which are registered on import."""

from tokenspeed_kernel.numerics.embedding import definitions  # noqa: F401
from tokenspeed_kernel.numerics.embedding.generator import LatentRopeInputGenerator, RopeInputGenerator

__all__ = ["LatentRopeInputGenerator", "RopeInputGenerator"]
