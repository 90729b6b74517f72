"""`silu_and_mul` through aiter, which takes bare pointers and ignores strides."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.aiter_library import call
from tokenspeed_kernel.ops.aiter_pointwise import bf16_kernel, fp16_kernel, writing
from tokenspeed_kernel.ops.core.vendor import dense


@fp16_kernel("activation.silu_and_mul", name="aiter_silu_and_mul_fp16", traits={"k_align_8": {True}})
@bf16_kernel("activation.silu_and_mul", name="aiter_silu_and_mul_bf16", traits={"k_align_8": {True}})
def aiter_silu_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    with writing(out) as result:
        call("silu_and_mul", (), x, out=result, input=dense(x))
    return out
