"""flash-attn 2 and 3 order their optional arguments differently. A call is taken if it has only one meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, ParamSpec

import torch

from tokenspeed_kernel.ops.core.scalars import describe, is_number

P = ParamSpec("P")

_NUMBERS = ("dropout_p", "softcap", "attention_chunk")
_FLAGS = ("causal", "deterministic", "rotary_interleaved")
# Optional tensors, by the numbers of axes that they may have.
_RANKS = {
    "qv": (3, 4),
    **dict.fromkeys(("rotary_cos", "rotary_sin", "block_table", "page_table"), (2,)),
    **dict.fromkeys(("seqused_q", "seqused_k", "cache_seqlens", "cache_batch_idx", "cache_leftpad"), (1,)),
}


def _suits(name: str, value: Any) -> bool:
    """False only if flash-attn could not take the value under that name."""
    is_real = type(value) is float or type(value) is int or is_number(value, Real)
    if name in _NUMBERS:
        return is_real
    if name in _FLAGS:
        return not isinstance(value, torch.Tensor | float) and value in (0, 1)
    if name in ("softmax_scale", "cache_seqlens") and is_real:
        return True
    if name in _RANKS and isinstance(value, torch.Tensor):
        return value.ndim in _RANKS[name]
    return value is None or not (name in _RANKS or name == "softmax_scale")


def _named(op: str, orders: tuple[list[str], ...], values: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    readings = [
        order
        for order in orders
        if len(values) <= len(order)
        and all(name not in keywords and _suits(name, value) for name, value in zip(order, values, strict=False))
    ]
    places = list(zip(*orders, values, strict=False))
    if not readings:
        second, third = (", ".join(order[: len(values)]) for order in orders)
        raise TypeError(
            f"{op}: the last positional arguments ({', '.join(map(describe, values))}) are neither flash-attn 2's "
            f"({second}) nor flash-attn 3's ({third}), or they repeat a keyword; pass them by keyword"
        )
    for second, third, value in places if len(readings) > 1 else ():
        if second != third and value is not None:
            raise TypeError(
                f"{op}: the positional argument {describe(value)} is {second} in flash-attn 2 but {third} in "
                "flash-attn 3; pass it by keyword"
            )
    return {name: value for name, value in zip(readings[0], values, strict=False) if value is not None}


def either_order(shared: int, second: str, third: str) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """The versions agree on `shared` positional arguments. `second` and `third` name those that follow in each."""
    orders = second.split(), third.split()

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        op = function.__name__

        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            if len(args) <= shared:
                return function(*args, **keywords)
            return function(*args[:shared], **_named(op, orders, args[shared:], keywords), **keywords)

        return call

    return decorate
