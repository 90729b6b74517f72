"""MXFP4 experts with bf16 activations through FlashInfer's TensorRT-LLM kernels, on data-centre Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import trtllm
from tokenspeed_kernel.ops.moe.flashinfer.weights import activation_operands, store, swizzled
from tokenspeed_kernel.ops.moe.formats import Result, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import projections

_STEPS = trtllm.FP4_HIDDEN_STEP, 256


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    layer = layer_of(w)
    trtllm.check_routing(layer)
    first, second = map(swizzled, trtllm.shuffled(*projections(w, *_STEPS)))
    store(w, first, second, **activation_operands(layer.activation, first))


def _launch(fused_moe: ModuleType, w: Any, tokens: torch.Tensor, keywords: dict[str, Any]) -> Any:
    return fused_moe.trtllm_fp4_block_scale_routed_moe(
        hidden_states=tokens,
        hidden_states_scale=None,
        output1_scale_scalar=None,
        output1_scale_gate_scalar=None,
        output2_scale_scalar=None,
        **trtllm.fp4_operands(w),
        **keywords,
    )


@trtllm.trtllm_kernel(
    name="flashinfer_trtllm_mxfp4_moe_apply", traits=kernel_traits("mxfp4"), weight_preprocessor=prepare
)
def flashinfer_trtllm_mxfp4_moe_apply(**call: Any) -> Result:
    return trtllm.run(_launch, *_STEPS, **call)
