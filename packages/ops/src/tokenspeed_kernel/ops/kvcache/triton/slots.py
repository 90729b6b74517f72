"""Writing one token's heads into its slot of a paged cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.ops.quantization.triton.rounding import divide, storable
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.ops.triton_support import View, address, jit, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.ops.triton_support.values import number

Scale = torch.Tensor | float | None


class Cache(NamedTuple):
    """[pages, page size, heads, channels]."""

    data: Any
    page_stride: int
    slot_stride: int
    head_stride: int
    channel_stride: int


class Span(NamedTuple):
    """Some of a head's channels, and the width of the tile that holds them."""

    start: int
    end: int
    width: int


def span(start: int, end: int) -> Span:
    return Span(start, end, next_power_of_2(end - start))


def cache(tensor: torch.Tensor) -> Cache:
    return Cache(for_kernel(tensor), *tensor.stride())


def fp8_max(tensor: torch.Tensor) -> float:
    """Where a store into this tensor saturates, or 0 if it is not FP8."""
    return FP8_MAX.get(tensor.dtype, 0.0)


def heads_per_tile(heads: int, channels: int) -> int:
    """Enough for each of 128 threads to move 16 bytes of a 16-bit type."""
    return min(next_power_of_2(heads), max(1024 // next_power_of_2(channels), 1))


@jit()
def put(
    values: tl.tensor,
    to: Cache,
    slot: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor | None,
    PAGE: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    if FP8_MAX > 0:
        values = values.to(tl.float32)
        if scale is not None:
            values = divide(values, number(scale), inside)
        values = storable(values, to.data, FP8_MAX)
    start = to.data + slot // PAGE * to.page_stride + slot % PAGE * to.slot_stride
    at = start + head.to(tl.int64) * to.head_stride + channel.to(tl.int64) * to.channel_stride
    tl.store(at, values, mask=inside)


@jit()
def get(x: View, token: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """A span of some heads of a token, with its channels' numbers and which of them exist."""
    channel = SPAN.start + tl.arange(0, SPAN.width)[None, :]
    inside = (head < HEADS) & (channel < SPAN.end)
    return tl.load(address(x, token, head, channel), mask=inside), channel, inside
