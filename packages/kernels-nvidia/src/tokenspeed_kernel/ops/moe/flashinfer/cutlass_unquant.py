"""16-bit experts through FlashInfer's CUTLASS kernels, from Ada to Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import cutlass
from tokenspeed_kernel.ops.moe.flashinfer.library import LIBRARY, register
from tokenspeed_kernel.ops.moe.flashinfer.weights import activation_operands, projections, store
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.nvidia_libraries import requiring

_STEP = 16  # The strictest epilogue stores 256 bits at a time.


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    first, second = cutlass.with_paired_biases(*projections(w, _STEP, _STEP), plan["input_dtype"])
    store(w, first, second, **activation_operands(layer_of(w).activation, first))


@register(
    "cutlass_unquant",
    requiring((8, 9), (12, 1), LIBRARY),
    cutlass.PRIORITY,
    prepare,
    dtypes=(torch.bfloat16, torch.float16),
)
def flashinfer_cutlass_unquant_moe_apply(**call: Any) -> torch.Tensor:
    return cutlass.run([], **call)
