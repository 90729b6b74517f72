"""bf16 experts through FlashInfer's TensorRT-LLM kernels, on data-centre Blackwell."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from tokenspeed_kernel.ops.moe.flashinfer import trtllm
from tokenspeed_kernel.ops.moe.flashinfer.weights import activation_operands, store
from tokenspeed_kernel.ops.moe.formats import Result, kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, projections, refusal

_STEP = 128
_BLOCK_K = 64  # 128 bytes


def _block_major(projection: Projection) -> Projection:
    """[E, rows, K] as [E, K / block, rows, block]."""
    return projection._replace(values=projection.values.unflatten(2, (-1, _BLOCK_K)).transpose(1, 2).contiguous())


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    layer = layer_of(w)
    trtllm.check_routing(layer)
    first, second = projections(w, _STEP, _STEP)
    if first.bias is not None or second.bias is not None:
        raise refusal("FlashInfer's TensorRT-LLM kernel for bf16 takes no bias")
    store(w, *map(_block_major, trtllm.shuffled(first, second)), **activation_operands(layer.activation, first))


def _launch(fused_moe: ModuleType, w: Any, tokens: torch.Tensor, keywords: dict[str, Any]) -> Any:
    return fused_moe.trtllm_bf16_routed_moe(hidden_states=tokens, **keywords)


@trtllm.trtllm_kernel(
    name="flashinfer_trtllm_unquant_moe_apply",
    traits=kernel_traits("unquant", supports_bias={False}),
    weight_preprocessor=prepare,
)
def flashinfer_trtllm_unquant_moe_apply(**call: Any) -> Result:
    return trtllm.run(_launch, _STEP, _STEP, **call)
