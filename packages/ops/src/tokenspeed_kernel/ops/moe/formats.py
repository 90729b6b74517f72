"""The signatures and traits of the mixture-of-experts ops."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # The second is for `do_finalize=False`.
TopK = tuple[torch.Tensor, torch.Tensor]  # weights and ids

Block = tuple[int, int]  # the rows and columns that share a scale

INTEGERS = ("int4", "int8")
WEIGHT_DTYPES = ("unquant", "fp8", "mxfp4", "nvfp4", "mxfp8", *INTEGERS)
ACTIVATIONS = ("silu", "swiglu", "gelu_tanh", "relu2")
ALL = -1  # as a side of a block: the whole of gate, of up or of down
FP8_BLOCK, PER_CHANNEL, PER_TENSOR = (128, 128), (1, ALL), (ALL, ALL)
LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOAT_DTYPES = (*LOGIT_DTYPES, torch.float64)
ROUTING_MODES = ("kernel_routing", "precomputed_topk")


@functools.cache
def signature(dtype: torch.dtype) -> FormatSignature:
    """The signature of `moe.apply`. The weights' format is a trait, since a plan is made before they exist."""
    return format_signature(x=dense_tensor_format(dtype))


@functools.cache
def router_signature(dtype: torch.dtype) -> FormatSignature:
    return format_signature(router_logits=dense_tensor_format(dtype))


BF16, FP16, FP32 = map(signature, LOGIT_DTYPES)
ROUTER_SIGNATURES = tuple(map(router_signature, LOGIT_DTYPES))


def kernel_traits(weight_dtype: str, **differences: set[Any]) -> dict[str, set[Any]]:
    """The traits of a fused MoE kernel that takes the usual options and exchanges no tokens, but for `differences`."""
    return {
        "weight_dtype": {weight_dtype},
        **({"fp8_scale_block_shape": {FP8_BLOCK}} if weight_dtype == "fp8" else {}),
        "activation": {"silu", "swiglu"},
        "routing_mode": set(ROUTING_MODES),
        "internal_activation_dtype": {"input", "fp8"},
        "supports_all_to_all_ep": {False},
        "supports_bias": {False, True},
        "supports_deferred_finalize": {False, True},
        "supports_ep": {False, True},
        "supports_uneven_ep": {False},
        **differences,
    }


def portable_traits(weight_dtype: str, activation_rounding: str = "input") -> dict[str, set[Any]]:
    """Those of a kernel that takes every layer in this format."""
    traits = kernel_traits(
        weight_dtype,
        activation=set(ACTIVATIONS),
        supports_uneven_ep={False, True},
        activation_rounding={activation_rounding},
    )
    traits.pop("fp8_scale_block_shape", None)
    return traits


def plan_traits(
    weight_dtype: str,
    *,
    activation: str | None = None,
    requires_deferred_finalize: bool = False,
    a2a_backend: str | None = None,
    ep_size: int | None = None,
    ispp: int | None = None,
    fp8_scale_block_shape: tuple[int, int] | None = None,
    internal_activation_dtype: str | None = None,
    with_bias: bool = False,
    routing_mode: str | None = None,
) -> dict[str, object]:
    """What a plan asks of a kernel, from `moe_plan`'s arguments. `weight_dtype` is spelt as in `WEIGHT_DTYPES`.

    An ability is requested only when it is needed. The exception is all-to-all, which a kernel does always or never.
    """
    traits: dict[str, object] = {
        "weight_dtype": weight_dtype,
        "supports_all_to_all_ep": a2a_backend == "deepep",
        "internal_activation_dtype": internal_activation_dtype or "input",
    }
    optional = {
        "activation": activation,
        # The op routes before it exchanges tokens, so its kernel only ever sees the outcome.
        "routing_mode": "precomputed_topk" if a2a_backend == "torch" else routing_mode,
        "supports_ep": (ep_size or 1) > 1 or a2a_backend in ("deepep", "torch"),
        "supports_bias": with_bias,
        "supports_deferred_finalize": requires_deferred_finalize,
        "fp8_scale_block_shape": fp8_scale_block_shape if weight_dtype == "fp8" else None,
        "ispp": ispp,
    }
    return traits | {name: value for name, value in optional.items() if value}
