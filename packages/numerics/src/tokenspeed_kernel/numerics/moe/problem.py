"""What the shape and options of an expert layer or a router mean: its settings, the traits it requests and its cost."""

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Cost, Params, dtype_name, dtype_option, sizes
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option, number_option, pdl_features
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK, LOGIT_DTYPES, WEIGHT_DTYPES
from tokenspeed_kernel.ops.moe.layer import Activation, Layer, Routing
from tokenspeed_kernel.ops.moe.plan import traits_of
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.signature import FormatSignature

LOGITS = ("normal", "skewed", "ties", "extreme", "nonfinite")
IDS = ("distinct", "repeated", "absent", "one", "foreign")
VALUES = ("normal", "extreme", "nan_rows")

_ROUTER_KEYS = ("tokens", "num_experts", "top_k")
_LAYER_KEYS = (*_ROUTER_KEYS, "hidden_size", "intermediate_size")
_SOFTMAX_OPTIONS = ("normalize", "routed_scaling_factor", "logits", "enable_pdl")
_SIGMOID_OPTIONS = (*_SOFTMAX_OPTIONS, "correction_bias", "n_group", "topk_group")
_LAYER_OPTIONS = (
    *_SIGMOID_OPTIONS,
    *("scoring", "logits_dtype", "topk_ids", "int64_ids", "topk_weights", "ep_size", "ep_rank", "do_finalize"),
    *("weight_dtype", "internal_activation_dtype", "interleaved", "bias", "activation", "alpha", "limit", "beta"),
    "values",
)


@attrs.frozen(kw_only=True)
class RouterProblem:
    tokens: int
    experts: int
    routing: Routing
    logits: str  # one of LOGITS
    correction_bias: torch.dtype | None
    enable_pdl: bool


@attrs.frozen(kw_only=True)
class LayerProblem:
    layer: Layer
    router: RouterProblem
    activation: str
    internal_activation_dtype: str
    bias: torch.dtype | None
    logits_dtype: torch.dtype | None  # None stands for x's
    ids: str | None  # one of IDS, if the caller has routed
    ids_dtype: torch.dtype
    weights_dtype: torch.dtype
    values: str  # one of VALUES
    do_finalize: bool


def _float_dtype(params: Params, key: str, default: str | None = None) -> torch.dtype | None:
    value = params.get(key, default)
    dtype: torch.dtype | None = choice(key, dtype_option(value), LOGIT_DTYPES) if value else None
    return dtype


def _number(params: Params, key: str, default: float) -> float:
    value = number_option(params, key)
    return default if value is None else float(value)


def _router(scoring: str, params: Params, tokens: int, experts: int, top_k: int) -> RouterProblem:
    groups, chosen = (integer_option(params, key, least=1) for key in ("n_group", "topk_group"))
    if scoring == "softmax" and (groups > 1 or params.get("correction_bias")):
        raise ValueError("groups and a correction bias need scoring=sigmoid")
    if experts % groups or chosen > groups:
        raise ValueError(f"n_group ({groups}) must divide num_experts ({experts}) and reach topk_group ({chosen})")
    if top_k > (eligible := experts // groups * chosen):
        raise ValueError(f"top_k ({top_k}) cannot exceed the {eligible} experts that a token chooses from")
    normalize = flag_option({"normalize": True, **params}, "normalize")
    return RouterProblem(
        tokens=tokens,
        experts=experts,
        routing=Routing(top_k, scoring, normalize, _number(params, "routed_scaling_factor", 1.0), groups, chosen),
        logits=choice("logits", params.get("logits", "normal"), LOGITS),
        correction_bias=_float_dtype(params, "correction_bias", "fp32" if scoring == "sigmoid" else None),
        enable_pdl=flag_option(params, "enable_pdl"),
    )


def router_problem(scoring: str, params: Params) -> RouterProblem:
    options = _SOFTMAX_OPTIONS if scoring == "softmax" else _SIGMOID_OPTIONS
    return _router(scoring, params, *sizes(params, *_ROUTER_KEYS, options=options))


def _activation(params: Params) -> tuple[str, Activation]:
    settings = Activation(_number(params, "alpha", 1.0), _number(params, "limit", math.inf), _number(params, "beta", 0))
    if settings.limit <= 0:
        raise ValueError(f"shape entry 'limit' must be positive, got {settings.limit}")
    names = ("silu", "swiglu") if settings == Activation() else ("swiglu",)
    return choice("activation", params.get("activation", names[0]), names), settings


def layer_problem(params: Params) -> LayerProblem:
    tokens, experts, top_k, hidden, inner = sizes(params, *_LAYER_KEYS, options=_LAYER_OPTIONS)
    scoring = choice("scoring", params.get("scoring", "softmax"), ("softmax", "sigmoid"))
    router = _router(scoring, params, tokens, experts, top_k)
    weight_dtype = choice("weight_dtype", params.get("weight_dtype", "unquant"), WEIGHT_DTYPES)
    if weight_dtype in FORMATS and math.gcd(hidden, inner) % (block := FORMATS[weight_dtype].block):
        raise ValueError(
            f"{weight_dtype} needs a hidden_size and an intermediate_size that are multiples of {block}; "
            "round them up, or name another weight_dtype"
        )
    ranks, rank = integer_option(params, "ep_size", least=1), integer_option(params, "ep_rank", least=0)
    if experts % ranks or rank >= ranks:
        raise ValueError(f"ep_size ({ranks}) must divide num_experts ({experts}) and exceed ep_rank ({rank})")
    name, activation = _activation(params)
    internal = params.get("internal_activation_dtype", "input")
    return LayerProblem(
        layer=Layer(
            weight_dtype=weight_dtype,
            hidden=hidden,
            inner=inner,
            experts=experts,
            local_experts=experts // ranks,
            first_expert=experts // ranks * rank,
            interleaved=flag_option(params, "interleaved"),
            activation=activation,
            routing=router.routing,
        ),
        router=router,
        activation=name,
        internal_activation_dtype=choice("internal_activation_dtype", internal, ("input", "fp8")),
        bias=_float_dtype(params, "bias"),
        logits_dtype=_float_dtype(params, "logits_dtype"),
        ids=choice("topk_ids", params["topk_ids"], IDS) if params.get("topk_ids") else None,
        ids_dtype=torch.int64 if flag_option(params, "int64_ids") else torch.int32,
        weights_dtype=_float_dtype(params, "topk_weights") or torch.float32,
        values=choice("values", params.get("values", "normal"), VALUES),
        do_finalize=flag_option({"do_finalize": True, **params}, "do_finalize"),
    )


def plan_request(problem: LayerProblem, dtype: torch.dtype) -> dict[str, Any]:
    """The entries of `moe_plan`'s result that do not depend on the kernel."""
    layer = problem.layer
    unused = ("a2a_backend", "deepep_group", "process_group", "deepep_mode", "requested_solution", "override")
    return dict.fromkeys((*unused, "deepep_low_latency_max_num_tokens_per_gpu")) | {
        "weight_dtype": layer.weight_dtype,
        "input_dtype": dtype,
        "activation": problem.activation,
        "requires_deferred_finalize": not problem.do_finalize,
        "ep_size": layer.experts // layer.local_experts,
        "ispp": layer.inner,
        "fp8_scale_block_shape": FP8_BLOCK if layer.weight_dtype == "fp8" else None,
        "internal_activation_dtype": problem.internal_activation_dtype,
        "with_bias": problem.bias is not None,
        "routing_mode": "precomputed_topk" if problem.ids else None,
    }


def layer_traits(signature: FormatSignature, params: Params) -> dict[str, Any]:
    return traits_of(plan_request(layer_problem(params), _dtype(signature, "x")))


def recorded_sizes(params: Params) -> dict[str, int]:
    shared = ("ep_size",) if params.get("ep_size", 1) > 1 else ()
    return {key: params[key] for key in (*_LAYER_KEYS, *shared)}


def router_traits(scoring: str, signature: FormatSignature, params: Params) -> dict[str, Any]:
    router_problem(scoring, params)
    return {}


router_features = pdl_features


def _dtype(signature: FormatSignature, role: str) -> torch.dtype:
    if (operand := signature.format_for(role)) is None:
        raise ValueError(f"this op's signature has the role {role}, but this one is {signature}")
    return operand.storage_dtype


def _matrix_bytes(weight_dtype: str, rows: int, columns: int, dtype: torch.dtype) -> int:
    """With its scales."""
    if weight_dtype == "unquant":
        return rows * columns * dtype.itemsize
    if weight_dtype == "fp8":
        return rows * columns + 4 * ceil_div(rows, FP8_BLOCK[0]) * ceil_div(columns, FP8_BLOCK[1])
    return rows * (columns // 2 + columns // FORMATS[weight_dtype].block)


def layer_cost(signature: FormatSignature, params: Params) -> Cost:
    """For tokens that choose evenly: only the experts that some token is expected to choose are read."""
    problem, dtype = layer_problem(params), _dtype(signature, "x")
    layer, tokens = problem.layer, problem.router.tokens
    H, inner, chance = layer.hidden, layer.inner, layer.routing.top_k / layer.experts
    used = layer.local_experts * (1 - (1 - chance) ** tokens)
    expert = 2 * _matrix_bytes(layer.weight_dtype, inner, H, dtype) + _matrix_bytes(layer.weight_dtype, H, inner, dtype)
    expert += (2 * inner + H) * problem.bias.itemsize if problem.bias else 0
    routing = layer.experts * (problem.logits_dtype or dtype).itemsize
    if problem.ids:
        routing = layer.routing.top_k * (problem.ids_dtype.itemsize + problem.weights_dtype.itemsize)
    moved = {"w": round(used * expert), "routing": tokens * routing}
    moved |= dict.fromkeys(("x", "out"), tokens * H * dtype.itemsize)
    flops = round(tokens * chance * layer.local_experts * 6 * H * inner)
    return Cost(flops, moved, "fp8" if layer.weight_dtype == "fp8" else dtype_name(dtype))


def router_cost(scoring: str, signature: FormatSignature, params: Params) -> Cost:
    problem = router_problem(scoring, params)
    scores, winners = problem.tokens * problem.experts, problem.tokens * problem.routing.top_k
    moved = {"router_logits": scores * _dtype(signature, "router_logits").itemsize, "weights": 4 * winners}
    return Cost(scores, moved | {"ids": winners * (8 if scoring == "softmax" else 4)})
