"""A plugin with one Triton kernel, which takes over `silu_and_mul` for 16-bit rows on any GPU."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.triton_support import TRITON, View, address, jit, launching, tl, view
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import format_signatures

_BLOCK = 1024


@jit()
def _silu_and_mul_kernel(x: View, out: View, size: int, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < size
    gate = tl.load(address(x, 0, row, columns), inside).to(tl.float32)
    up = tl.load(address(x, 0, row, size + columns), inside).to(tl.float32)
    tl.store(address(out, 0, row, columns), gate * tl.sigmoid(gate) * up, inside)


def acme_silu_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A kernel takes the arguments of its op's reference: here, x is [rows, 2 * size] and out is [rows, size]."""
    rows, size = out.shape
    with launching(x):
        _silu_and_mul_kernel[rows, -(-size // _BLOCK)](view(x), view(out), size, BLOCK=_BLOCK)
    return out


def register() -> None:
    # It declares no evidence, so each GPU checks it against the reference before its first use.
    register_kernel(
        "activation",
        "silu_and_mul",
        name="acme_silu_and_mul",
        solution="acme",
        signatures=format_signatures("x", "dense", {"bf16", "fp16"}),
        capability=TRITON,
        priority=Priority.PLUGIN,
    )(acme_silu_and_mul)
