"""`silu_and_mul` through aiter, which takes bare pointers and ignores strides."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.activation.formats import signature
from tokenspeed_kernel.ops.aiter_library import GFX950, aiter_kernel, call, requiring
from tokenspeed_kernel.ops.core.vendor import dense, is_dense, writing

_kernel = partial(aiter_kernel, "activation.silu_and_mul", traits={"k_align_8": {True}})


# On gfx942 aiter truncates to bf16, which is twice the op's bound.
@_kernel(name="aiter_silu_and_mul_fp16", formats=signature(torch.float16))
@_kernel(name="aiter_silu_and_mul_bf16", formats=signature(torch.bfloat16), on=requiring(GFX950))
def aiter_silu_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    with writing(out, is_dense(out)) as result:
        call("silu_and_mul", (), x, out=result, input=dense(x))
    return out
