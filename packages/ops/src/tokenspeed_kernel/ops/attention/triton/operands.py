"""The arguments that the attention kernels share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

# A distance that no request reaches, and that can be added to a position without overflow.
UNLIMITED = 2**30 - 2**10
# The arguments of both kernels that change from call to call.
VARYING = ("batch", "q_len", "table_stride", "capacity", "pages", "behind", "ahead", "q_heads")


class Heads(NamedTuple):
    """A tensor of [pages, tokens, heads, channels]. For queries, a page is a request of a uniform batch."""

    data: Any
    page_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


def heads(tensor: torch.Tensor) -> Heads:
    """The view of a paged tensor, or of [tokens, heads, channels] as one page."""
    strides = (0, *tensor.stride())
    return Heads(tensor, strides[-4], strides[-3], strides[-2], strides[-1])


def alignment(*views: Heads) -> int:
    """How many elements every head's start is a multiple of. Triton itself only tells 16 from 1."""
    return math.gcd(16, *(stride for view in views for stride in view[1:4]))


class Form(NamedTuple):
    """What a kernel is compiled for, apart from its tiles. Nothing here depends on the batch or the lengths.

    Tiles have power-of-two sides, so a key is read as a `main` piece and an optional `rest`: 192 channels are 128 and
    64, and 96 are 64 and 32. In a `latent` cache the main piece is the value too.
    """

    group: int  # query heads for each KV head
    main: int
    rest: int
    v_size: int
    latent: bool
    page_size: int  # 0 for keys that are not paged
    k_token_stride: int
    v_token_stride: int
    itemsize: int  # of keys and values
    alignment: int
    contiguous: bool  # they can be copied 4 or more bytes at a time
    capped: bool
    late_scale: bool  # the scale is known to be positive, so it can wait until after the row maximum


class Tiling(NamedTuple):
    """A tile is `rows` pairs of query token and head by `keys` keys. The widths are `Form`'s, padded."""

    rows: int
    keys: int
    main: int
    rest: int
    v_size: int
    warps: int = 4
    stages: int = 3
    per_sm: int = 1  # programs that share an SM
    pairs: bool = False  # FP8 values are read two at a time
    wide: bool = False  # two of Hopper's warp groups share the rows, and each takes half of the channels
