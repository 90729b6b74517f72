"""The definitions of the rotary embeddings, which are registered on import."""

from tokenspeed_kernel.numerics.embedding import rope, rope_mla  # noqa: F401
