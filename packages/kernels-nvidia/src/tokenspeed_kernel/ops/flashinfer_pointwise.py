"""What the wrappers of FlashInfer's norms, activations and rotary embeddings share."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.core.vendor import ON_REQUEST
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel, requiring
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.platform import platform_for_device

SINCE_AMPERE = requiring((8, 0), (12, 1), "flashinfer")
WITH_FP8 = requiring((8, 9), (12, 1), "flashinfer")
HALF_DTYPES = (torch.bfloat16, torch.float16)

pointwise_kernel = partial(
    flashinfer_kernel,
    on=SINCE_AMPERE,
    formats=tuple(map(signature, HALF_DTYPES)),
    priority=ON_REQUEST,
    features={"pdl"},
)


def pdl(enable_pdl: bool, tensor: torch.Tensor) -> bool:
    """FlashInfer's `enable_pdl`. Left out, it is on for Hopper. Given, it is not always checked against the chip."""
    return enable_pdl and platform_for_device(tensor.device).is_hopper_plus
