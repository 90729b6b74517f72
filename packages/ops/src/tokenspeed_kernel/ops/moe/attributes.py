"""Reading `w`, the module or namespace that holds a layer's weights and settings."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.ops.internals import own_tensors
from tokenspeed_kernel.ops.moe.layer import LAYER_ATTRIBUTE, PROJECTIONS

Attributes = Mapping[str, Any]

PREPARATION_ATTRIBUTE = "_tskernel_preparation"
CORRECTION_BIAS = "w.routing_config['correction_bias']"  # as messages name it
BIASES = ("w13_weight_bias", "w2_weight_bias")
_PLAIN = ("w13_weight", "w2_weight", *BIASES)
_MICROSCALED = (*_PLAIN, "w13_weight_scale", "w2_weight_scale", "w13_input_scale", "w2_input_scale")
_INTEGERS = (*_PLAIN, *(f"{name}_weight_{end}" for end in ("scale", "zero_point", "order") for name in PROJECTIONS))
TENSORS = {
    "unquant": _PLAIN,
    "fp8": (*_PLAIN, "w13_weight_scale_inv", "w2_weight_scale_inv", "w13_weight_scale", "w2_weight_scale"),
    "mxfp8": _MICROSCALED,
    "mxfp4": _MICROSCALED,
    "nvfp4": (*_MICROSCALED, "w13_weight_scale_2", "w2_weight_scale_2"),
    "mxint4": _MICROSCALED,
    "int4": _INTEGERS,
    "int8": _INTEGERS,
}
PLAIN_SETTINGS = (  # New ones go first, where an older pickle's are padded.
    "group_size",
    "w2_group_size",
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


def tensors_in(found: Attributes, names: Iterable[str]) -> dict[str, torch.Tensor]:
    return {name: tensor for name in names if isinstance(tensor := found.get(name), torch.Tensor)}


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


# What follows finds settings and tensors that a layer holds under another library's names, and that would be dropped in
# silence. A layer may hold anything else. So may it hold these, beside the name that is read or with a value that
# changes nothing. `torch.compile` traces all of this, and no tensor's values are read.

_OTHER_BIASES = {
    "w13_weight_bias": ("w13_bias", "gate_up_proj_bias"),
    "w2_weight_bias": ("w2_bias", "down_proj_bias"),
}
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_UNREAD_SCALES = {
    "unquant": ("weight_scale", "weight_scale_inv", *_GLOBAL_SCALES),
    "fp8": _GLOBAL_SCALES,
    **dict.fromkeys(("mxfp8", "mxfp4", "int4", "int8"), _GLOBAL_SCALES),
}
# By the entry of integer weights that is read: what checkpoints hold in its place.
_PACKED = {"weight_zero_point": ("qzeros", "zeros", "weight_zeros"), "weight_order": ("g_idx", "weight_g_idx")}
_ALPHAS = ("swiglu_alpha", "gemm1_alpha")
_LIMITS = ("swiglu_limit", "gemm1_clamp_limit")
_BETAS = ("swiglu_beta", "gemm1_beta")
# By the key that is read: its other names, in `routing_config` or on `w`.
_ROUTING = {
    "routing_method_type": ("scoring_func", "score_func", "score_function"),
    "normalize_topk_weights": ("norm_topk_prob", "renormalize", "route_norm"),
    "correction_bias": ("e_score_correction_bias", "expert_bias", "routing_bias"),
    "n_group": ("num_expert_group", "n_groups", "num_groups"),
    "routed_scaling_factor": ("route_scale", "routed_scale", "scaling_factor"),
}


def check_all_read(op: str, w: Any, weight_dtype: str, routes: bool) -> None:
    if fault := unread(w, weight_dtype, routes):
        raise ValueError(f"{op}: {fault}")


def unread(w: Any, weight_dtype: str, routes: bool) -> str | None:
    """The first such name, and what to pass. Routing counts only if the op `routes`, in a call without a top-k."""
    if isinstance(w, Rebuilt):  # Its original was checked in the trace.
        return None
    is_prepared = getattr(w, PREPARATION_ATTRIBUTE, None) is not None  # A preprocessor frees and adds tensors.
    fault = None if is_prepared else _tensors(w, weight_dtype)
    return fault or _swiglu(w) or (_routing(w) if routes else None)


def _tensors(w: Any, weight_dtype: str) -> str | None:
    for own, names in _OTHER_BIASES.items():
        for name in names:
            if _holds_values(getattr(w, name, None)) and getattr(w, own, None) is None:
                return _advice(f"w.{name}", f"it as w.{own}")
    for scale in _UNREAD_SCALES.get(weight_dtype, ()):
        for name in f"w13_{scale}", f"w2_{scale}":
            if _holds_values(getattr(w, name, None)):
                return (
                    f"w.{name} is not read by a plan for {weight_dtype} weights, which would change the result; "
                    "make the plan for the weights' format, or set it to None if they already include it"
                )
    for own, ends in _PACKED.items() if weight_dtype in ("int4", "int8") else ():
        for prefix in PROJECTIONS:
            for end in ends:
                if _holds_values(getattr(w, f"{prefix}_{end}", None)) and getattr(w, f"{prefix}_{own}", None) is None:
                    return _advice(f"w.{prefix}_{end}", f"w.{prefix}_{own}, which prepare_experts makes from it")
    return None


def _swiglu(w: Any) -> str | None:
    arg = getattr(w, "swiglu_arg", None)
    for own, given, names, neutral in (
        ("swiglu_arg.alpha", _entry(arg, "alpha"), _ALPHAS, (1,)),
        ("swiglu_arg.limit", _entry(arg, "limit"), _LIMITS, (0, math.inf)),
        ("swiglu_beta", getattr(w, "swiglu_beta", None), _BETAS, (0,)),
    ):
        if given is not None:
            continue
        for name in names:
            if _differs(getattr(w, name, None), neutral):
                return _advice(f"w.{name}", f"it as w.{own}")
        for name in (*names, "beta") if own == "swiglu_beta" else names:
            if _differs(_entry(arg, name), neutral):
                return _advice(f"w.swiglu_arg.{name}", f"it as w.{own}")
    return None


def _routing(w: Any) -> str | None:
    config = getattr(w, "routing_config", None)
    neutrals: dict[str, tuple[object, ...]] = {
        "routing_method_type": ("softmax",),
        "normalize_topk_weights": (_entry(config, "routing_method_type") != 0,),
        "correction_bias": (),
        "n_group": (0, 1),
        "routed_scaling_factor": (1,),
    }
    for own, names in _ROUTING.items():
        if _entry(config, own) is not None:
            continue
        right = f"it as w.routing_config['{own}']"
        if own == "routing_method_type":
            right = f"w.routing_config['{own}'], which is 2 for a sigmoid"
        for name in names:
            if _differs(_entry(config, name), neutrals[own]):
                return _advice(f"w.routing_config['{name}']", right)
        # An engine that keeps a factor on the layer may apply it to the result itself.
        for name in () if own == "routed_scaling_factor" else (own, *names):
            neutral = (1, 4) if name == "routing_method_type" else neutrals[own]
            if _differs(getattr(w, name, None), neutral):
                return _advice(f"w.{name}", right)
    return None


def _entry(settings: Any, name: str) -> Any:
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


def _holds_values(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0


def _differs(value: object, neutral: tuple[object, ...]) -> bool:
    return value not in neutral if isinstance(value, (int, float, str)) else _holds_values(value)


def _advice(name: str, right: str) -> str:
    return f"{name} is not read, and would change the result; pass {right}, or set it to None"
