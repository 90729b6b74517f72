"""Reading `w`, the module or namespace that holds a layer's weights and settings."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.ops.internals import own_tensors
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE

Attributes = Mapping[str, Any]

PREPARATION_ATTRIBUTE = "_tskernel_preparation"
BIASES = ("w13_weight_bias", "w2_weight_bias")
_PLAIN = ("w13_weight", "w2_weight", *BIASES)
_MICROSCALED = (*_PLAIN, "w13_weight_scale", "w2_weight_scale", "w13_input_scale", "w2_input_scale")
TENSORS = {
    "unquant": _PLAIN,
    "fp8": (*_PLAIN, "w13_weight_scale_inv", "w2_weight_scale_inv"),
    "mxfp4": _MICROSCALED,
    "nvfp4": (*_MICROSCALED, "w13_weight_scale_2", "w2_weight_scale_2"),
    "mxint4": _MICROSCALED,
}
PLAIN_SETTINGS = (
    "top_k",
    "num_experts",
    "num_local_experts",
    "hidden_size",
    "intermediate_size",
    "tp_rank",
    "tp_size",
    "ep_rank",
    "ep_size",
    "activation",
    "swiglu_beta",
    "w13_input_layout",
)
ROUTING_SETTINGS = ("routing_method_type", "n_group", "topk_group", "routed_scaling_factor", "normalize_topk_weights")
SETTINGS = (*PLAIN_SETTINGS, "alpha", "limit", *ROUTING_SETTINGS)

_NAMES = frozenset({*PLAIN_SETTINGS, "swiglu_arg", "routing_config", LAYER_ATTRIBUTE, PREPARATION_ATTRIBUTE}).union(
    *TENSORS.values()
)
_NO_ROUTING = (None,) * len(ROUTING_SETTINGS)


def attributes_of(w: Any) -> Attributes:
    """`w`'s attributes by name. On a module this is many times faster than `getattr`, above all for absent ones."""
    found: dict[str, Any] = w.__dict__
    if isinstance(w, torch.nn.Module):
        found = {**found, **own_tensors(w)}
    if computed := _computed(w.__class__):
        found = found | {name: getattr(w, name, None) for name in computed}
    return found


@functools.lru_cache(maxsize=256)
def _computed(kind: Any) -> frozenset[str]:
    """The names that an instance's dict does not answer for: properties, class attributes, or all with a hook."""
    if getattr(kind, "__getattr__", None) not in (None, torch.nn.Module.__getattr__):
        return _NAMES
    return frozenset(name for name in _NAMES if hasattr(kind, name))


def check_holder(op: str, w: object) -> None:
    if isinstance(w, Mapping | torch.Tensor) or not hasattr(w, "__dict__"):
        raise TypeError(
            f"{op}: w must be a module or a namespace with the weights as attributes, not {type(w).__name__}"
        )
    config = getattr(w, "routing_config", None)
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(f"{op}: w.routing_config must be a dict or None, not {type(config).__name__}")
    arg = getattr(w, "swiglu_arg", None)
    if not (arg is None or isinstance(arg, Mapping) or hasattr(arg, "alpha") or hasattr(arg, "limit")):
        raise TypeError(f"{op}: w.swiglu_arg must be None or have `alpha` and `limit`, not {type(arg).__name__}")


def settings_of(found: Attributes) -> tuple[Any, ...]:
    """The values of `SETTINGS`, unchecked, with None for those that are absent."""
    arg, config = found.get("swiglu_arg"), found.get("routing_config")
    swiglu: tuple[Any, Any]
    if arg is None:
        swiglu = None, None
    elif isinstance(arg, Mapping):
        swiglu = arg.get("alpha"), arg.get("limit")
    else:
        swiglu = getattr(arg, "alpha", None), getattr(arg, "limit", None)
    routing = _NO_ROUTING if config is None else map(config.get, ROUTING_SETTINGS)
    return (*map(found.get, PLAIN_SETTINGS), *swiglu, *routing)


def correction_bias_in(found: Attributes) -> Any:
    config = found.get("routing_config")
    return None if config is None else config.get("correction_bias")


class Rebuilt(SimpleNamespace):
    """The `w` of a compiled call, made of what the trace read."""


def holder(settings: Mapping[str, Any], correction_bias: torch.Tensor | None, others: Attributes) -> Rebuilt:
    """A `w` that has these `SETTINGS`, and `others` as further attributes."""
    alpha, limit = settings["alpha"], settings["limit"]
    routing = {name: settings[name] for name in ROUTING_SETTINGS} | {"correction_bias": correction_bias}
    found = {name: settings[name] for name in PLAIN_SETTINGS} | {
        "swiglu_arg": None if alpha is None and limit is None else SimpleNamespace(alpha=alpha, limit=limit),
        "routing_config": {name: value for name, value in routing.items() if value is not None},
    }
    return Rebuilt(**found | dict(others))
