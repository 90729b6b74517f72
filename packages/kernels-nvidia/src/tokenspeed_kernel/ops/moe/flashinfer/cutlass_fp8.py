"""Block FP8 experts through FlashInfer's CUTLASS entry point, which has this format on Hopper only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY, cutlass, moe_kernel
from tokenspeed_kernel.ops.moe.flashinfer.weights import activation_operands, store
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of, scales_of
from tokenspeed_kernel.ops.moe.padding import projections, refusal
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import Priority


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    layer = layer_of(w)
    if layer.interleaved:
        raise refusal("interleaved FP8 rows have a scale for each 64 gate rows, and FlashInfer takes one for each 128")
    first, second = (
        projection._replace(values=projection.values.view(torch.float8_e4m3fn))
        for projection in cutlass.with_paired_biases(*projections(w, *FP8_BLOCK), plan["input_dtype"])
    )
    store(w, first, second, **activation_operands(layer.activation, first))


@moe_kernel(
    name="flashinfer_cutlass_fp8_moe_apply",
    on=requiring((9, 0), (9, 0), LIBRARY),
    priority=Priority.PERFORMANT,
    traits=kernel_traits("fp8", activation_rounding={"fp8"}, supports_deferred_finalize={False}),
    weight_preprocessor=prepare,
)
def flashinfer_cutlass_fp8_moe_apply(*, w: Any, **call: Any) -> torch.Tensor:
    return cutlass.run([scales_of(w, "w13"), scales_of(w, "w2")], w=w, **call)
