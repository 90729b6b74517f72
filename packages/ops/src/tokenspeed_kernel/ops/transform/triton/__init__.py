"""The portable Hadamard transform."""

from tokenspeed_kernel.ops.transform import formats
from tokenspeed_kernel.ops.transform.triton import hadamard
from tokenspeed_kernel.ops.triton_support.declare import declare

declare(
    "transform.hadamard_transform", hadamard.hadamard_transform, formats.signature, traits={"last_dim": hadamard.SIZES}
)
