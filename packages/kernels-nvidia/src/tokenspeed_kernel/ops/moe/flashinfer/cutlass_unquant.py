"""16-bit experts through FlashInfer's CUTLASS kernels, from Ada to Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY, cutlass, moe_kernel
from tokenspeed_kernel.ops.moe.flashinfer.weights import activation_operands, store
from tokenspeed_kernel.ops.moe.formats import BF16, FP16, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import projections
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import Priority

_STEP = 16  # The strictest epilogue stores 256 bits at a time.


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    first, second = cutlass.with_paired_biases(*projections(w, _STEP, _STEP), plan["input_dtype"])
    store(w, first, second, **activation_operands(layer_of(w).activation, first))


@moe_kernel(
    name="flashinfer_cutlass_unquant_moe_apply",
    on=requiring((8, 9), (12, 1), LIBRARY),
    formats=(BF16, FP16),
    priority=Priority.PERFORMANT,
    traits=kernel_traits("unquant", supports_deferred_finalize={False}),
    weight_preprocessor=prepare,
)
def flashinfer_cutlass_unquant_moe_apply(**call: Any) -> torch.Tensor:
    return cutlass.run([], **call)
