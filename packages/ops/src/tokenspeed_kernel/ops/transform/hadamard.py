"""`hadamard_transform`."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.core.arguments import FLOATS, PDL, Call, Dynamic, Input, Problem, Result, Sizes
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import float32
from tokenspeed_kernel.ops.transform.formats import signature

HADAMARD: Op[torch.Tensor] = Op(
    "transform.hadamard_transform",
    x=Input("*M K", FLOATS),
    scale=Dynamic(float, float32),
    out=Result(like="x"),
    enable_pdl=PDL,
    positional=("x",),
)


@HADAMARD.describe
def _(a: Call, size: Sizes) -> Problem:
    return Problem(signature(a.x.dtype), shape={"M": size.M, "K": size.K}, options={"last_dim": size.K})


@HADAMARD.check
def _(a: Call, size: Sizes) -> None:
    if isinstance(K := size.K, int) and K.bit_count() != 1:  # A symbolic length is checked when the graph runs.
        raise ValueError(
            f"hadamard_transform: the length of x's last axis must be a power of two, got {K}; pad it with zeros"
        )


def hadamard_transform(
    x: torch.Tensor,
    *,
    scale: float = 1.0,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Return `x @ H * scale` as a new tensor, where H[i, j] is -1 if `i & j` has an odd number of bits, and else 1.

    The length K of x's last axis must be a power of two. `scale=K ** -0.5` makes the transform its own inverse.
    """
    return HADAMARD.call(x, scale, enable_pdl, override, solution)
