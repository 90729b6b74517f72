"""The definitions of the mixture-of-experts ops, which are registered on import."""

# A family's tolerance is that of its first op, so `alignment` has to come first.
from tokenspeed_kernel.numerics.moe import alignment, apply  # noqa: F401
from tokenspeed_kernel.numerics.moe.alignment import (
    MoeAlignBlockSizeInputGenerator,
    canonicalize_align_block_size,
    compute_align_block_size_buffer_dims,
    tolerance,
)
from tokenspeed_kernel.numerics.moe.bound import apply_tolerance

__all__ = [
    "MoeAlignBlockSizeInputGenerator",
    "apply_tolerance",
    "canonicalize_align_block_size",
    "compute_align_block_size_buffer_dims",
    "tolerance",
]
