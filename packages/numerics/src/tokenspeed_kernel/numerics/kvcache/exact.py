"""The KV store in float64, and its bound.

A store is defined to the bit. Where its input is only known to lie in an interval, so does what it stores, because
dividing by a positive scale, saturating and rounding all keep the order of values.
"""

from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32, round_to_fp8
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.tensors import as_factor

Interval = tuple[torch.Tensor, torch.Tensor]


def within(low: torch.Tensor, high: torch.Tensor) -> Tolerance:
    """For a result that may be anything from `low` to `high`, as the expected one is."""
    return Tolerance(finite_part(high.double() - low.double()), 0.0, match_nonfinite=True)


def _stored(inputs: Inputs, name: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots that are written, and their float64 values."""
    cache, scale, slots = inputs[f"{name}_cache"], inputs[f"{name}_scale"], inputs["slots"].long()
    values = x.double()
    if scale is not None:
        values = divide_in_fp32(values, as_factor(scale, x.device))
    if cache.dtype != x.dtype:
        values = round_to_fp8(values, cache.dtype)
    inside = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    return slots[inside], values[inside]


def evaluate(inputs: Inputs) -> None:
    for name in "kv":
        cache = inputs[f"{name}_cache"]
        slots, values = _stored(inputs, name, inputs[name])
        bits(cache)[slots // cache.shape[1], slots % cache.shape[1]] = bits(values.float().to(cache.dtype))


def cache_tolerance(inputs: Inputs, name: str, source: Interval) -> Tolerance:
    """Of the cache for `name`, "k" or "v". A slot that several tokens name may hold any of them."""
    cache, ends = inputs[f"{name}_cache"], []
    for x, reduction in zip(source, ("amin", "amax"), strict=True):
        slots, values = _stored(inputs, name, x)
        end = values.new_zeros(cache.shape).flatten(0, 1)
        end.scatter_reduce_(0, slots[:, None, None].expand_as(values), values, reduction, include_self=False)
        ends.append(end.view(cache.shape))
    return within(*ends)


def tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    return tuple(cache_tolerance(inputs, name, (inputs[name], inputs[name])) for name in "kv")
