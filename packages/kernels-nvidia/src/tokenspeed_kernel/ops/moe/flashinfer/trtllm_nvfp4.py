"""NVFP4 experts and activations through FlashInfer's TensorRT-LLM kernels, on data-centre Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import trtllm
from tokenspeed_kernel.ops.moe.flashinfer.weights import (
    activation_operands,
    check_one_limit_serves,
    global_scales,
    store,
    swizzled,
    with_bias_in,
)
from tokenspeed_kernel.ops.moe.formats import Result, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import projections
from tokenspeed_kernel.platform import load_library

_STEPS = trtllm.FP4_HIDDEN_STEP, 128


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    layer = layer_of(w)
    trtllm.check_routing(layer)
    scales = global_scales(w)
    check_one_limit_serves(w, scales)
    # x is quantized once for all experts, so it takes the scale that clips none of them.
    x = scales.x.amax(dim=0, keepdim=True)
    # The biases, beta and the limit meet the raw accumulators, which count in these units.
    up, gate, down = x * scales.up, x * scales.gate, scales.h * scales.down
    first, second = projections(w, *_STEPS)
    first, second = trtllm.shuffled(with_bias_in(first, up, gate), with_bias_in(second, down))
    store(
        w,
        *map(swizzled, (first, second)),
        x_factor=1 / x,
        gate_factor=gate,
        h_factor=up / scales.h,
        w2_factor=down,
        **activation_operands(layer.activation, first, up),
    )


def _launch(fused_moe: ModuleType, w: Any, tokens: torch.Tensor, keywords: dict[str, Any]) -> Any:
    values, scales = load_library("flashinfer").fp4_quantize(
        input=tokens, global_scale=w.flashinfer_x_factor, is_sf_swizzled_layout=False, enable_pdl=keywords["enable_pdl"]
    )
    return fused_moe.trtllm_fp4_block_scale_routed_moe(
        hidden_states=values,
        hidden_states_scale=scales.view(torch.float8_e4m3fn),
        output1_scale_scalar=w.flashinfer_h_factor,
        output1_scale_gate_scalar=w.flashinfer_gate_factor,
        output2_scale_scalar=w.flashinfer_w2_factor,
        **trtllm.fp4_operands(w),
        **keywords,
    )


@trtllm.trtllm_kernel(
    name="flashinfer_trtllm_nvfp4_moe_apply",
    traits=kernel_traits("nvfp4", activation_rounding={"fp4"}, has_input_scales={True}),
    weight_preprocessor=prepare,
)
def flashinfer_trtllm_nvfp4_moe_apply(**call: Any) -> Result:
    return trtllm.run(_launch, *_STEPS, **call)
