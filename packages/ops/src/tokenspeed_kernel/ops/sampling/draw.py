"""`sample`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.mutation import copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.sampling.calling import check_rows, new_ids, run
from tokenspeed_kernel.ops.sampling.formats import LOGIT_DTYPES
from tokenspeed_kernel.ops.sampling.settings import NAMES, checked, for_kernel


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
    if not are_plain(logits, temperature, top_k, top_p, min_p, seed, offset, out):
        return call_plain(sample, locals())
    check_rows("sample", logits, out)
    if logits.dtype not in LOGIT_DTYPES:
        raise ValueError(f"sample: logits must be bfloat16, float16 or float32, got {logits.dtype}")
    if seed is None or offset is None:
        seed, offset = _fresh_noise(logits, seed, offset)
    given = temperature, top_k, top_p, min_p, seed, offset
    values = [checked(name, value, logits) for name, value in zip(NAMES, given, strict=True)]
    if not is_compiling():
        return run("sample", logits, for_kernel(logits, values), out, enable_pdl, override, solution)
    values = [_unspecialized(value, logits) for value in values]
    # An operator's argument has one type, so each setting gets a place for a tensor and one for a number.
    tensors = [value.detach() if isinstance(value, torch.Tensor) else None for value in values]
    numbers = [None if isinstance(value, torch.Tensor) else value for value in values]
    ids: torch.Tensor = _traced(logits.detach(), tensors, *numbers, enable_pdl, override, solution)
    return copy_into("sample", "out", out, ids)


def _fresh_noise(logits: torch.Tensor, seed: object, offset: object) -> tuple[torch.Tensor, int]:
    """A seed for each row. It is drawn outside the operator, which a compiler may merge with an equal call."""
    if seed is not None or offset is not None:
        given, missing = ("offset", "seed") if seed is None else ("seed", "offset")
        raise ValueError(
            f"sample: {given} was given without {missing}. Pass neither for fresh noise, or both for a repeatable "
            "draw: a seed for each request, and a new offset for each of its tokens"
        )
    return torch.randint(2**62, logits.shape[:-1], device=logits.device), 0


def _unspecialized(value: Any, logits: torch.Tensor) -> Any:
    """A float that changes between calls becomes a tensor: as an operator's argument, each value would recompile."""
    # It imports sympy, which eager calls have no use for.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(value, float) and not has_static_value(value):
        return logits.new_ones(1, dtype=torch.float32) * value
    return value


@torch.library.custom_op("tskernel::sample", mutates_args=())
def _traced(
    logits: torch.Tensor,
    tensors: Sequence[torch.Tensor | None],
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    seed: int | None,
    offset: int | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> torch.Tensor:
    numbers = temperature, top_k, top_p, min_p, seed, offset
    values: list[Any] = [number if tensor is None else tensor for tensor, number in zip(tensors, numbers, strict=True)]
    return run("sample", logits, for_kernel(logits, values), None, enable_pdl, override, solution)


@_traced.register_fake
def _(logits: torch.Tensor, *_: object) -> torch.Tensor:
    return new_ids(logits)
