"""What a kernel needs to know about a fused MoE layer, apart from its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import attrs

from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK, INTEGERS, Block

LAYER_ATTRIBUTE = "_tskernel_layer"
PROJECTIONS = "w13", "w2"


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


class _Record:
    """A pickle holds the arguments, so a field that it lacks gets its default."""

    __slots__ = ()

    def __getstate__(self: Any) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)


@attrs.frozen(getstate_setstate=False)
class Activation(_Record):
    """By default `g * sigmoid(alpha * g) * (u + beta)`, for g = min(gate, limit) and u = up clipped to the limit.

    The other functions take no numbers: "gelu_tanh" is `gelu_tanh(gate) * up`, and "relu2" is `relu(up)^2`.
    """

    alpha: float = 1.0
    limit: float = math.inf
    beta: float = 0.0
    function: str = "swiglu"

    @property
    def name(self) -> str:
        return "silu" if self == SILU else self.function

    @property
    def parts(self) -> int:
        """The matrices in w13: gate and up, or up alone."""
        return 1 if self.function == "relu2" else 2

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.alpha), float(self.limit), float(self.beta)


SILU = Activation()


class Scaling(NamedTuple):
    """How one projection of FP8 or integer weights is stored."""

    block: Block = FP8_BLOCK
    zeros: bool = False
    order: int = 0  # the number of stored columns, if an order says which input each of them multiplies


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Layer(_Record):
    """The checked settings of one rank's experts. It owns the ids from `first_expert` up to `+ local_experts`."""

    weight_dtype: str  # one of `WEIGHT_DTYPES`
    hidden: int
    inner: int  # the intermediate size as stored on this rank, padding included
    experts: int
    local_experts: int
    first_expert: int = 0
    ranks: int = attrs.Factory(lambda self: self.experts // self.local_experts, takes_self=True)
    interleaved: bool = False  # gate and up rows alternate; otherwise all gate rows come first
    activation: Activation = SILU
    scalings: tuple[Scaling, ...] = Scaling(), Scaling()  # of w13 and w2
    routing: Routing

    @property
    def rank(self) -> int:
        rank: int = owner_of(self.first_expert, self.experts, self.ranks)
        return rank

    def sizes(self, name: str) -> tuple[int, int, int]:
        """How many matrices "w13" or "w2" stacks, and the outputs and inputs of each."""
        return (self.activation.parts, self.inner, self.hidden) if name == "w13" else (1, self.hidden, self.inner)

    def scaling(self, name: str) -> Scaling:
        return self.scalings[PROJECTIONS.index(name)]

    @property
    def rare_traits(self) -> dict[str, object]:
        """What it asks of a kernel that few kernels have, whether or not the plan was told."""
        wanted: dict[str, object] = {"supports_uneven_ep": self.experts % self.ranks != 0}
        if self.activation.function != SILU.function:
            wanted["activation"] = self.activation.function
        if self.weight_dtype in INTEGERS:
            wanted["group_size"] = self.scalings[0].block[1]
            wanted["supports_zero_points"] = any(each.zeros for each in self.scalings)
            wanted["supports_act_order"] = any(each.order for each in self.scalings)
        elif self.scalings[0].block != FP8_BLOCK:
            wanted["fp8_scale_block_shape"] = self.scalings[0].block
        return {name: value for name, value in wanted.items() if value}


def share_of(rank: int, experts: int, ranks: int) -> range:
    """The ids that a rank owns. The first `experts % ranks` ranks hold one more than the others."""
    each, extra = divmod(experts, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def owner_of(ids: Any, experts: int, ranks: int) -> Any:
    """The rank that `share_of` gives an id, or each id in a tensor. That of -1 is negative."""
    each, extra = divmod(experts, ranks)
    if not extra:
        return ids // each
    larger, smaller = ids // (each + 1), (ids - extra) // each
    return max(larger, smaller) if isinstance(ids, int) else larger.maximum(smaller)


def scale_name(get: Callable[[str, None], Any], name: str, weight_dtype: str) -> str:
    """The attribute with the scales of "w13" or "w2". Checkpoints have two names for those of FP8."""
    usual, other = f"{name}_weight_scale_inv", f"{name}_weight_scale"
    return usual if weight_dtype == "fp8" and (get(usual, None) is not None or get(other, None) is None) else other


def scales_of(w: Any, name: str) -> Any:
    """The scales of "w13" or "w2", or None for weights that are not quantized."""
    kind = layer_of(w).weight_dtype
    return None if kind == "unquant" else getattr(w, scale_name(partial(getattr, w), name, kind))


def layer_of(w: Any) -> Layer:
    """The record that `moe_process_weights` leaves on the weights before any kernel or preprocessor sees them."""
    layer: Layer = getattr(w, LAYER_ATTRIBUTE)
    return layer


def correction_bias_of(w: Any) -> Any:
    """The contiguous tensor that sigmoid routing adds to its scores, or None."""
    bias = (getattr(w, "routing_config", None) or {}).get("correction_bias")
    return None if bias is None else bias.contiguous()
