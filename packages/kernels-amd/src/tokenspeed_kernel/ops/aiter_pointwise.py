"""What the wrappers of aiter's norm and activation share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from tokenspeed_kernel.ops.aiter_library import GFX950, aiter_kernel, requiring
from tokenspeed_kernel.ops.core.vendor import is_dense
from tokenspeed_kernel.ops.quantization.formats import signature

fp16_kernel = partial(aiter_kernel, formats=signature(torch.float16))
# On gfx942 aiter truncates to bf16, which is twice the ops' bound.
bf16_kernel = partial(aiter_kernel, formats=signature(torch.bfloat16), on=requiring(GFX950))


@contextmanager
def writing(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """Where aiter writes: `out` itself, or a dense tensor that is copied there afterwards."""
    out = out.detach()
    target = out if is_dense(out) else out.new_empty(out.shape)
    yield target
    if target is not out:
        out.copy_(target)
