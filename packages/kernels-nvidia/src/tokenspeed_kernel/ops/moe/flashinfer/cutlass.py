"""What the three formats of `cutlass_fused_moe` share."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, pad_hidden, unpad_hidden
from tokenspeed_kernel.ops.moe.topk_ids import routes_of


def with_paired_biases(first: Projection, second: Projection, dtype: torch.dtype) -> tuple[Projection, Projection]:
    """The binding takes both biases or neither, in the output's dtype."""
    if first.bias is None and second.bias is None:
        return first, second

    def fill(projection: Projection) -> Projection:
        values, scales, bias = projection
        return Projection(values, scales, (values.new_zeros(values.shape[:2]) if bias is None else bias).to(dtype))

    return fill(first), fill(second)


def run(
    quant_scales: list[torch.Tensor],
    *,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    enable_pdl: bool = False,
    **_: object,
) -> torch.Tensor:
    layer = layer_of(w)
    routes = routes_of(w, router_logits, topk_weights, topk_ids, enable_pdl)
    tokens = pad_hidden(x, w.w2_weight.shape[1])
    output = tokens.new_empty(tokens.shape)
    # The binding recognises NVFP4 by this dtype.
    stored = torch.int64 if layer.weight_dtype == "nvfp4" else w.w2_weight.dtype
    with calling(LIBRARY, ("CUTLASS", layer.weight_dtype, x.dtype), x) as fused_moe:
        # tp_rank stays 0, since any other rank would leave out w2's bias.
        fused_moe.cutlass_fused_moe(
            input=tokens,
            token_selected_experts=routes.ids.int(),
            token_final_scales=routes.weights,
            fc1_expert_weights=w.w13_weight.view(stored),
            fc2_expert_weights=w.w2_weight.view(stored),
            output_dtype=x.dtype,
            quant_scales=quant_scales,
            fc1_expert_biases=w.w13_weight_bias,
            fc2_expert_biases=w.w2_weight_bias,
            swiglu_alpha=w.flashinfer_alpha,
            swiglu_beta=w.flashinfer_beta,
            swiglu_limit=w.flashinfer_limit,
            ep_size=layer.ranks,
            ep_rank=layer.rank,
            output=output,
            use_deepseek_fp8_block_scale=layer.weight_dtype == "fp8",
            enable_pdl=enable_pdl,
        )
    return unpad_hidden(output, layer.hidden)
