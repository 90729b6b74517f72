"""`sample`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import PDL, Call, Input, Problem, Scalar, Sizes
from tokenspeed_kernel.ops.core.compile import functional
from tokenspeed_kernel.ops.core.declaration import Values
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import describe, is_number
from tokenspeed_kernel.ops.sampling.argmax import IDS, check_ids
from tokenspeed_kernel.ops.sampling.formats import ID_DTYPES, LOGIT_DTYPES, signature
from tokenspeed_kernel.ops.sampling.noise import fresh_noise, make_captures_wait

NAMES = ("temperature", "top_k", "top_p", "min_p", "seed", "offset")
FILTERS = ("top_k", "top_p", "min_p")
INTEGERS = ("top_k", "seed", "offset")

_FLOAT_DTYPES = (*LOGIT_DTYPES, torch.float64)
_WORD = (int, -(2**63), 2**64 - 1, "an integer from -2^63 to 2^64 - 1")
# The type of each as a number, its least and largest value, and those in words.
_NUMBERS: dict[str, tuple[Any, float, float, str]] = {
    "temperature": (float, 0, torch.finfo(torch.float32).max, "a finite float32 number of 0 or more"),
    "top_k": (int, -(2**63), 2**63 - 1, "None, a 64-bit integer"),
    "top_p": (float, 0, math.inf, "None, a number of 0 or more"),
    "min_p": (float, -math.inf, 1, "None, a number of 1 or less"),
    "seed": _WORD,
    "offset": _WORD,
}


def checked_number(op: str, name: str, value: Any) -> Any:
    """A Python number, or None for a filter. Integers wrap into signed 64 bits."""
    if value is None and name in FILTERS:
        return None
    kind, least, largest, words = _NUMBERS[name]
    if type(value) is not kind and is_number(value, Integral if kind is int else Real):
        value = kind(value)
    if type(value) is not kind or not least <= value <= largest:
        raise ValueError(f"{op}: {name} must be {words} or a tensor, got {describe(value)}")
    return value - 2**64 if kind is int and value >= 2**63 else value


def unless_off(name: str, size: int, value: float) -> float | None:
    """None for a number that makes a filter keep all `size` tokens."""
    if name == "top_k":
        return value if 0 < value < size else None
    return None if (value >= 1 if name == "top_p" else name == "min_p" and value <= 0) else value


def _unspecializing(op: Op[Any]) -> Callable[[Values], Any]:
    """A float that changes between calls becomes a tensor: as an operator's argument, each value would recompile."""
    trace = functional(op)

    def with_tensors(values: Values) -> Any:
        # It imports sympy, which eager calls have no use for.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        for name in NAMES:
            if name not in INTEGERS and not isinstance(values[name], torch.Tensor):
                number = checked_number(op.name, name, values[name])
                if number is not None and not has_static_value(number):
                    values[name] = values["logits"].new_ones(1, dtype=torch.float32) * number
        return trace(values)

    return with_tensors


SAMPLE: Op[torch.Tensor] = Op(
    "sampling.sample",
    logits=Input("*M V", LOGIT_DTYPES),
    temperature=Scalar(float, checked_number),
    top_k=Scalar(int, checked_number),
    top_p=Scalar(float, checked_number),
    min_p=Scalar(float, checked_number),
    seed=Scalar(int, checked_number),
    offset=Scalar(int, checked_number),
    out=IDS,
    enable_pdl=PDL,
    trace=_unspecializing,
)


@SAMPLE.check
def _(a: Call, size: Sizes) -> None:
    check_ids("sample", a, size)
    if a.temperature is None:
        checked_number("sample", "temperature", None)
    for name in NAMES:
        if isinstance(value := getattr(a, name), torch.Tensor):
            dtypes, words = (ID_DTYPES, "an int32 or int64") if name in INTEGERS else (_FLOAT_DTYPES, "a float")
            if value.dtype not in dtypes or (value.shape != size.leading and value.numel() != 1):
                raise ValueError(
                    f"sample: {name} must be {words} tensor of shape {list(size.leading)} or of one element, "
                    f"got {describe(value)}"
                )


@SAMPLE.describe
def _(a: Call, size: Sizes) -> Problem:
    """Kernels get a tensor with an entry for each row, and None for a filter that is off."""
    if a.logits.device.type == "cuda":  # Once is enough. A compiled call comes here too, but not to `fresh_noise`.
        make_captures_wait()
    rows, views = size.M, dict[str, Any]()
    for name in NAMES:
        if isinstance(value := getattr(a, name), torch.Tensor):
            if value.shape != (rows,):
                views[name] = lambda x: x.reshape(-1).expand(rows)
        elif value is not None and name in FILTERS:
            views[name] = partial(unless_off, name, size.V)
    return Problem(signature(a.logits.dtype), shape={"M": rows, "V": size.V}, views=views)


def sample(
    logits: torch.Tensor,
    *,
    temperature: torch.Tensor | float = 1.0,
    top_k: torch.Tensor | int | None = None,
    top_p: torch.Tensor | float | None = None,
    min_p: torch.Tensor | float | None = None,
    seed: torch.Tensor | int | None = None,
    offset: torch.Tensor | int | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> torch.Tensor:
    """Draw a token from softmax(logits / temperature) for each row of [..., V], as int64 [...] or in `out`.

    Only the `top_k` best tokens can win, and of those only the fewest that hold `top_p` of their mass and the ones at
    least `min_p` times as likely as the best. Temperature 0 gives `argmax`. Each setting is a number, or a tensor with
    one element or one for each row.

    Each row, call and graph replay takes fresh noise from torch's generator for the logits' device. With both `seed`
    and `offset`, a draw depends only on the row's logits and settings instead: give each request its own seed, and
    each of its tokens a new offset.
    """
    if seed is None or offset is None:
        seed, offset = fresh_noise(logits, seed, offset)
    return SAMPLE.call(logits, temperature, top_k, top_p, min_p, seed, offset, out, enable_pdl, override, solution)
