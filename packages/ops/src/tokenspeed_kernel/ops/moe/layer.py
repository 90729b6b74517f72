"""What a kernel needs to know about a fused MoE layer, apart from its tensors."""

from __future__ import annotations

import math
from typing import Any

import attrs

LAYER_ATTRIBUTE = "_tskernel_layer"


@attrs.frozen
class Routing:
    """How logits become `top_k` experts and their weights.

    The scores are a softmax over all experts, or a sigmoid of each. The best `top_k` win; with a sigmoid they are
    ranked by score plus correction bias, within the `chosen_groups` groups whose two best sum highest.
    """

    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    normalize: bool = True  # divide the winners' scores by their sum
    scale: float = 1.0  # and then multiply them by this
    groups: int = 1
    chosen_groups: int = 1


@attrs.frozen
class Activation:
    """`g * sigmoid(alpha * g) * (u + beta)`, for g = min(gate, limit) and u = up clipped to the limit either way."""

    alpha: float = 1.0
    limit: float = math.inf
    beta: float = 0.0


SILU = Activation()


@attrs.frozen(kw_only=True)
class Layer:
    """The checked settings of one rank's experts. It owns the ids from `first_expert` up to `+ local_experts`."""

    weight_dtype: str  # "unquant", "fp8", "mxfp4" or "nvfp4"
    hidden: int
    inner: int  # the intermediate size as stored on this rank, padding included
    experts: int
    local_experts: int
    first_expert: int = 0
    interleaved: bool = False  # gate and up rows alternate; otherwise all gate rows come first
    activation: Activation = SILU
    routing: Routing


def layer_of(w: Any) -> Layer:
    """The record that `moe_process_weights` leaves on the weights before any kernel or preprocessor sees them."""
    layer: Layer = getattr(w, LAYER_ATTRIBUTE)
    return layer


def correction_bias_of(w: Any) -> Any:
    """The contiguous tensor that sigmoid routing adds to its scores, or None."""
    bias = (getattr(w, "routing_config", None) or {}).get("correction_bias")
    return None if bias is None else bias.contiguous()
