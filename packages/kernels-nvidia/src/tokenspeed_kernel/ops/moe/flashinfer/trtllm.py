"""What the formats of FlashInfer's TensorRT-LLM kernels share: a row order, packed routes and deferred finalize.

The GEMMs ship as binaries. How they scale biases, beta and the limit follows the comments in `BatchedGemmInterface.h`,
and the FP4 padding is a cautious guess.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY, moe_kernel
from tokenspeed_kernel.ops.moe.formats import Result
from tokenspeed_kernel.ops.moe.layer import Layer, layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, pad_hidden, refusal, round_up, unpad_hidden
from tokenspeed_kernel.ops.moe.topk_ids import routes_of
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import Priority

# The launcher admits 12.x as well, but its cubins use tensor memory, which only these chips have.
trtllm_kernel = partial(moe_kernel, on=requiring((10, 0), (10, 3), LIBRARY), priority=Priority.SPECIALIZED)
# The FP4 cubins come in tiles up to this deep, and the wheel does not say which of them take a partial one.
FP4_HIDDEN_STEP = 512

_MAX_EXPERTS, _MAX_TOP_K = 2048, 32
_RENORMALIZE = 1  # Given routes, this method only sorts them. Some others would still apply their own limits.


def check_routing(layer: Layer) -> None:
    if layer.experts > _MAX_EXPERTS or layer.routing.top_k > _MAX_TOP_K:
        raise refusal(
            f"FlashInfer's TensorRT-LLM kernels take up to {_MAX_EXPERTS} experts and a top_k of {_MAX_TOP_K}, "
            f"got {layer.experts} and {layer.routing.top_k}"
        )


def shuffled(first: Projection, second: Projection) -> tuple[Projection, Projection]:
    """Up and gate rows alternate. Then, for the transposed epilogue, row 4a + b of each 32 moves to 8b + a."""

    def transpose(part: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
        return torch.unflatten(part, 1, (-1, outer, inner)).transpose(2, 3).flatten(1, 3).contiguous()

    first = first.map(lambda part: transpose(part, 2, part.shape[1] // 2))
    return first.map(lambda part: transpose(part, 8, 4)), second.map(lambda part: transpose(part, 8, 4))


def fp4_operands(w: Any) -> dict[str, Any]:
    return {
        "routing_bias": None,
        "gemm1_weights_scale": w.w13_weight_scale,
        "gemm1_bias": w.w13_weight_bias,
        "gemm2_weights_scale": w.w2_weight_scale,
        "gemm2_bias": w.w2_weight_bias,
    }


def run(
    launch: Callable[[ModuleType, Any, torch.Tensor, dict[str, Any]], Any],
    hidden_step: int,
    inner_step: int,
    *,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
    **_: object,
) -> Result:
    """`launch(fused_moe, w, tokens, keywords)` adds its format's operands to the keywords that all formats take."""
    layer = layer_of(w)
    routes = routes_of(w, router_logits, topk_weights, topk_ids, enable_pdl)
    halves = routes.weights.bfloat16().view(torch.int16), routes.ids.to(torch.int16)
    keywords = {
        "topk_ids": torch.stack(halves, dim=2).view(torch.int32).squeeze(2),  # (id << 16) | weight
        "gemm1_weights": w.w13_weight,
        "gemm2_weights": w.w2_weight,
        "gemm1_alpha": w.flashinfer_alpha,
        "gemm1_beta": w.flashinfer_beta,
        "gemm1_clamp_limit": w.flashinfer_limit,
        "num_experts": layer.experts,
        "top_k": routes.ids.shape[1],
        "n_group": None,
        "topk_group": None,
        "intermediate_size": round_up(layer.inner, inner_step),
        "local_expert_offset": layer.first_expert,
        "local_num_experts": layer.local_experts,
        "routed_scaling_factor": None,
        "routing_method_type": _RENORMALIZE,
        "do_finalize": do_finalize,
        "enable_pdl": enable_pdl,
    }
    tokens = pad_hidden(x, round_up(layer.hidden, hidden_step))
    with calling(LIBRARY, ("TensorRT-LLM", layer.weight_dtype), x) as fused_moe:
        outputs = launch(fused_moe, w, tokens, keywords)
    rows = unpad_hidden(outputs if isinstance(outputs, torch.Tensor) else outputs[0], layer.hidden)
    if do_finalize:
        return rows
    # FlashInfer's copy of the weights is rounded to bf16, and unwritten for absent experts.
    if topk_weights is None or routes.merged_into is None:
        return rows, routes.weights, outputs[2]
    index = outputs[2].view(routes.ids.shape).gather(1, routes.merged_into)
    return rows, topk_weights.detach().float().contiguous(), index.flatten()
