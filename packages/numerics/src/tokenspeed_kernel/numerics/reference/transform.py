"""The reference Hadamard transform."""

import torch

from tokenspeed_kernel.numerics.reference.rows import reference, widened
from tokenspeed_kernel.ops.rows import copied

__all__ = ["torch_hadamard_transform"]


@reference("transform", "hadamard_transform")
def torch_hadamard_transform(x: torch.Tensor, *, scale: float, out: torch.Tensor) -> torch.Tensor:
    """One level of butterflies for each bit of the column's index."""
    values = widened(x, out)
    for bit in range(x.shape[1].bit_length() - 1):
        low, high = values.unflatten(1, (-1, 2, 1 << bit)).unbind(2)
        values = torch.stack((low + high, low - high), dim=2).flatten(1)
    return copied(values * scale, out)
