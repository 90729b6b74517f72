"""NVFP4 experts and activations through FlashInfer's CUTLASS kernels, on every Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY, cutlass, moe_kernel
from tokenspeed_kernel.ops.moe.flashinfer.weights import (
    activation_operands,
    check_one_limit_serves,
    global_scales,
    store,
    swizzled,
    with_bias_in,
)
from tokenspeed_kernel.ops.moe.formats import BF16, FP16, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import projections
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import Priority

_STEP = 64  # Four scales, the width of a swizzled tile.


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    scales = global_scales(w)
    check_one_limit_serves(w, scales)
    # The first GEMM has one factor per expert. With the gate's, up and h come out in this unit, which h's quantizer
    # then takes off.
    unit = scales.up / scales.gate
    first, second = projections(w, _STEP, _STEP)
    first = with_bias_in(first, unit, torch.ones_like(unit))
    store(
        w,
        *map(swizzled, cutlass.with_paired_biases(first, second, plan["input_dtype"])),
        x_factor=1 / scales.x,
        w13_factor=scales.x * scales.gate,
        h_factor=unit / scales.h,
        w2_factor=scales.h * scales.down,
        **activation_operands(layer_of(w).activation, first, unit),
    )


@moe_kernel(
    name="flashinfer_cutlass_nvfp4_moe_apply",
    on=requiring((10, 0), (12, 1), LIBRARY),
    formats=(BF16, FP16),
    priority=Priority.PERFORMANT,
    traits=kernel_traits(
        "nvfp4", activation_rounding={"fp4"}, has_input_scales={True}, supports_deferred_finalize={False}
    ),
    weight_preprocessor=prepare,
)
def flashinfer_cutlass_nvfp4_moe_apply(*, w: Any, **call: Any) -> torch.Tensor:
    first = [w.flashinfer_x_factor, w.w13_weight_scale.view(torch.int32), w.flashinfer_w13_factor]
    second = [w.flashinfer_h_factor, w.w2_weight_scale.view(torch.int32), w.flashinfer_w2_factor]
    return cutlass.run(first + second, w=w, **call)
