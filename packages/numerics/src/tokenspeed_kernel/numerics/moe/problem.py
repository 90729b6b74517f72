"""What the shape and the options of a `moe.apply` case mean."""

import math
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import (
    Params,
    sizes,
)
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option
from tokenspeed_kernel.numerics.moe.routers import (
    ROUTER_KEYS,
    SIGMOID_OPTIONS,
    RouterProblem,
    float_dtype,
    number,
    parse_router,
)
from tokenspeed_kernel.numerics.quantization.fp8 import stored_dtype
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.ops.moe import plan as plans
from tokenspeed_kernel.ops.moe.apply import problem_of
from tokenspeed_kernel.ops.moe.formats import (
    ACTIVATIONS,
    ALL,
    FP8_BLOCK,
    INTEGERS,
    WEIGHT_DTYPES,
)
from tokenspeed_kernel.ops.moe.layer import Activation, Layer, Scaling, share_of
from tokenspeed_kernel.ops.moe.scaling import GROUP_STEP
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.signature import FormatSignature

ID_PATTERNS = ("distinct", "repeated", "absent", "one", "foreign")
_VALUES = ("normal", "extreme", "nan_rows")

FP8_GROUP, FP8_MAX = 128, 448.0
FP4_GROUP, FP4_MAX = 16, 6.0

SHAPE_KEYS = (*ROUTER_KEYS, "hidden_size", "intermediate_size")
_INTEGER_OPTIONS = ("group_size", "scale_dtype", "zero_points", "act_order", "order_padding")
_LAYER_OPTIONS = (
    *SIGMOID_OPTIONS,
    *("scoring", "logits_dtype", "topk_ids", "int64_ids", "topk_weights", "ep_size", "ep_rank", "do_finalize"),
    *("weight_dtype", "internal_activation_dtype", "interleaved", "bias", "activation", "alpha", "limit", "beta"),
    *("values", "fp8_scale_block_shape", *_INTEGER_OPTIONS),
)


@attrs.frozen(kw_only=True)
class LayerProblem:
    layer: Layer
    router: RouterProblem
    activation: str
    internal_activation_dtype: str
    bias: torch.dtype | None
    scale_dtype: torch.dtype  # of integer weights
    logits_dtype: torch.dtype | None  # None stands for x's
    ids: str | None  # one of ID_PATTERNS, if the caller has routed
    ids_dtype: torch.dtype
    weights_dtype: torch.dtype
    values: str  # one of _VALUES
    do_finalize: bool


def _activation(params: Params) -> tuple[str, Activation]:
    settings = Activation(number(params, "alpha", 1.0), number(params, "limit", math.inf), number(params, "beta", 0))
    if settings.limit <= 0:
        raise ValueError(f"shape entry 'limit' must be positive, got {settings.limit}")
    names = ACTIVATIONS if settings == Activation() else ("swiglu",)
    name = choice("activation", params.get("activation", names[0]), names)
    return name, settings if name in ("silu", "swiglu") else Activation(function=name)


def _scalings(params: Params, weight_dtype: str, *columns: int) -> tuple[Scaling, ...]:
    """A format ignores the options of the others, so that one shape serves them all."""
    if weight_dtype not in INTEGERS:
        block = params.get("fp8_scale_block_shape", FP8_BLOCK) if weight_dtype == "fp8" else FP8_BLOCK
        if not (isinstance(block, list | tuple) and len(block) == 2 and all(map(_is_side, block))):
            raise ValueError(f"shape entry 'fp8_scale_block_shape' must be two sizes, each maybe -1; got {block!r}")
        return (Scaling((block[0], block[1])),) * 2
    size = params.get("group_size", 128)
    if not _is_side(size) or (size != ALL and size % GROUP_STEP):
        raise ValueError(f"shape entry 'group_size' must be a multiple of {GROUP_STEP}, or -1; got {size!r}")
    zeros, ordered = flag_option(params, "zero_points"), flag_option(params, "act_order")
    stored = (K + ordered * integer_option(params, "order_padding", least=0) for K in columns)
    return tuple(Scaling((1, size if size < K else ALL), zeros, K * ordered) for K in stored)


def _is_side(size: object) -> bool:
    return type(size) is int and (size > 0 or size == ALL)


def layer_problem(params: Params) -> LayerProblem:
    tokens, experts, top_k, hidden, inner = sizes(params, *SHAPE_KEYS, options=_LAYER_OPTIONS)
    scoring = choice("scoring", params.get("scoring", "softmax"), ("softmax", "sigmoid"))
    router = parse_router(scoring, params, tokens, experts, top_k)
    weight_dtype = choice("weight_dtype", params.get("weight_dtype", "unquant"), WEIGHT_DTYPES)
    if weight_dtype in FORMATS and math.gcd(hidden, inner) % (block := FORMATS[weight_dtype].block):
        raise ValueError(
            f"{weight_dtype} needs a hidden_size and an intermediate_size that are multiples of {block}; "
            "round them up, or name another weight_dtype"
        )
    ranks, rank = integer_option(params, "ep_size", least=1), integer_option(params, "ep_rank", least=0)
    if not rank < ranks <= experts:
        raise ValueError(f"ep_size ({ranks}) must exceed ep_rank ({rank}), and not num_experts ({experts})")
    share = share_of(rank, experts, ranks)
    name, activation = _activation(params)
    internal = params.get("internal_activation_dtype", "input")
    return LayerProblem(
        layer=Layer(
            weight_dtype=weight_dtype,
            hidden=hidden,
            inner=inner,
            experts=experts,
            local_experts=len(share),
            first_expert=share.start,
            ranks=ranks,
            interleaved=flag_option(params, "interleaved") and activation.parts == 2,
            activation=activation,
            scalings=_scalings(params, weight_dtype, hidden, inner),
            routing=router.routing,
        ),
        router=router,
        activation=name,
        internal_activation_dtype=choice("internal_activation_dtype", internal, ("input", "fp8")),
        bias=float_dtype(params, "bias"),
        scale_dtype=float_dtype(params, "scale_dtype") or torch.float16,
        logits_dtype=float_dtype(params, "logits_dtype"),
        ids=choice("topk_ids", params["topk_ids"], ID_PATTERNS) if params.get("topk_ids") else None,
        ids_dtype=torch.int64 if flag_option(params, "int64_ids") else torch.int32,
        weights_dtype=float_dtype(params, "topk_weights") or torch.float32,
        values=choice("values", params.get("values", "normal"), _VALUES),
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
        "ep_size": layer.ranks,
        "ispp": layer.inner,
        "fp8_scale_block_shape": layer.scalings[0].block if layer.weight_dtype == "fp8" else None,
        "internal_activation_dtype": problem.internal_activation_dtype,
        "with_bias": problem.bias is not None,
        "routing_mode": "precomputed_topk" if problem.ids else None,
    }


def selection_problem(signature: FormatSignature, params: Params) -> Problem:
    """`APPLY.problem` would need a plan's kernel, which is yet to be chosen by these traits."""
    problem, dtype = layer_problem(params), stored_dtype(signature)
    return problem_of(problem.layer, plans.traits_of(plan_request(problem, dtype)), dtype, problem.router.tokens)
