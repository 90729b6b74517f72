"""`attn_merge_state`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.attention import formats, traits
from tokenspeed_kernel.ops.core.arguments import FLAG, FLOATS, PDL, Call, Input, Output, Problem, Sizes, Static
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import check_range, float32
from tokenspeed_kernel.selection import SelectedKernel

State = tuple[torch.Tensor, torch.Tensor]

_LOG2_E = math.log2(math.e)


def _factor(op: str, name: str, value: Any) -> float:
    check_range(op, name, value, divides=True)
    if (factor := float32(op, name, value)) <= 0:
        raise ValueError(f"{op}: {name} must be positive, got {factor}")
    return factor


MERGE: Op[State] = Op(
    "attention.attn_merge_state",
    out_a=Input("tokens num_heads head_dim", FLOATS),
    lse_a=Input("tokens num_heads", (torch.float32,)),
    out_b=Input("tokens num_heads head_dim", "out_a"),
    lse_b=Input("tokens num_heads", (torch.float32,)),
    lse_scale_log2=Static(float, _factor),
    inplace=FLAG,
    enable_pdl=Static(bool, PDL.check),
    merged=Output(like="out_a", may_be=("out_a",), default="out_a", when="inplace", keyword=None),
    merged_lse=Output(like="lse_a", may_be=("lse_a",), default="lse_a", when="inplace", keyword=None),
    varying=("tokens",),
    kernel_allocates=True,
)


@MERGE.check
def _(a: Call, size: Sizes) -> None:
    if size.head_dim == 0:
        raise ValueError("attn_merge_state: head_dim must be at least 1, got 0")
    a.inplace = a.merged is a.out_a  # Under `torch.compile` the op writes nothing, and its results are copied.


@MERGE.describe
def _(a: Call, size: Sizes) -> Problem:
    return Problem(formats.signature(MERGE.mode, a.out_a.dtype), vars(size), traits.merge(size.head_dim))


@MERGE.adapt
def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., State]:
    def in_place(out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor) -> State:
        launch(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
        mark_written((out_a, lse_a))
        return out_a, lse_a

    launch = partial(kernel.impl, **constants)
    return in_place if a.inplace else launch


def attn_merge_state(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    lse_scale_log2: float = _LOG2_E,
    inplace: bool = False,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> State:
    """Join the results of attention over two sets of keys into the (out, lse) of their union.

    The outputs are [T, H, D], and the LSEs are float32 [T, H]. A side weighs `2 ** (lse * lse_scale_log2)`, so the
    default suits natural logs and 1.0 suits base 2. `inplace` overwrites and returns `out_a` and `lse_a`.
    """
    return MERGE.call(out_a, lse_a, out_b, lse_b, lse_scale_log2, inplace, enable_pdl, None, None, override, solution)
