"""Each token's experts, in a form that a vendor library cannot get wrong.

Our routers choose them. FlashInfer's own differ on ties and NaN, and some drop `routed_scaling_factor`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.moe.layer import correction_bias_of, layer_of
from tokenspeed_kernel.ops.moe.routers import route


class Routes(NamedTuple):
    """Contiguous [T, top_k] tensors. A token's ids are distinct and within the layer, or -1."""

    ids: torch.Tensor
    weights: torch.Tensor  # float32
    merged_into: torch.Tensor | None = None  # The slot that stands for each slot, where ids may have been repeated.


def routes_of(
    w: Any,
    router_logits: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    topk_ids: torch.Tensor | None,
    enable_pdl: bool,
) -> Routes:
    if topk_weights is not None and topk_ids is not None:
        return _merge_repeats(topk_ids.contiguous(), topk_weights.detach().float(), layer_of(w).experts)
    assert router_logits is not None
    weights, ids = route(router_logits, layer_of(w).routing, correction_bias_of(w), enable_pdl)
    return Routes(ids.contiguous(), weights.detach().contiguous())


def _merge_repeats(ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Routes:
    """Give a repeated id's weights to its first slot. Each of the libraries keeps one row per token and expert."""
    same = ids[:, :, None] == ids[:, None, :]
    first = same.view(torch.uint8).argmax(dim=2)
    kept = (first == torch.arange(ids.shape[1], device=ids.device)) & (ids >= 0) & (ids < experts)
    totals = torch.where(same & kept[:, :, None], weights[:, None, :], 0.0).sum(dim=2)
    return Routes(torch.where(kept, ids, -1).contiguous(), totals.contiguous(), first)
