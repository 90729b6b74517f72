"""What the wrappers of aiter's norm and activation share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import GFX950, Kernel, register
from tokenspeed_kernel.ops.core.vendor import is_dense
from tokenspeed_kernel.ops.quantization.formats import signature


def register_rounding(op: str, traits: Mapping[str, Set[Any]]) -> Callable[[Kernel], Kernel]:
    """fp16 on both chips, and bf16 on gfx950. On gfx942 aiter truncates to bf16, which is twice the ops' bound."""
    mode = op.partition(".")[2]
    fp16 = register(op, f"{mode}_fp16", signatures=[signature(torch.float16)], traits=traits)
    bf16 = register(op, f"{mode}_bf16", GFX950, signatures=[signature(torch.bfloat16)], traits=traits)
    return lambda kernel: fp16(bf16(kernel))


@contextmanager
def writing(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """Where aiter writes: `out` itself, or a dense tensor that is copied there afterwards."""
    out = out.detach()
    target = out if is_dense(out) else out.new_empty(out.shape)
    yield target
    if target is not out:
        out.copy_(target)
