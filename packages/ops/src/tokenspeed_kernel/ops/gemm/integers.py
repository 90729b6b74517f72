"""Integer weights in plain torch: unpacking a checkpoint's words, and sorting columns into whole groups."""

from __future__ import annotations

from typing import NamedTuple

import torch

_PIECE = 32


def unpack_nibbles(pairs: torch.Tensor) -> torch.Tensor:
    """Bytes [..., n] as [..., 2n], the low nibble first."""
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = torch.nn.functional.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """A matrix of int32 as uint8 [rows, 4 * words]. It is a view if the matrix is contiguous."""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), 4 * words.shape[1])


def fields_of(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` fields of each row, as uint8."""
    return (unpack_nibbles(bytes_of(words)) if bits == 4 else bytes_of(words))[:, :count]


def awq_fields_of(words: torch.Tensor) -> torch.Tensor:
    """The fields of a word are the columns 0, 2, 4, 6, 1, 3, 5 and 7 of its eight."""
    return unpack_nibbles(bytes_of(words)).view(*words.shape, 2, 4).mT.flatten(1)


def signed(codes: torch.Tensor) -> torch.Tensor:
    """Unsigned bytes, less 128."""
    return torch.bitwise_xor(codes, 128).view(torch.int8)


class Grouping(NamedTuple):
    """Columns in an order in which each run of `size` lies in one group."""

    order: torch.Tensor  # the column at each place
    size: int
    groups: torch.Tensor | None = None  # that of each run, if it is not the run's own number
    padding: torch.Tensor | None = None  # the places that hold no column


def grouping(index: torch.Tensor, groups: int, size: int) -> Grouping | None:
    """For the group of each column, or None if the columns are in order already.

    Groups have `size` columns, unless the layer is one rank's part of K. Each is then padded to whole short runs.
    """
    order = index.argsort(stable=True)
    if index.is_meta:
        return Grouping(order.int(), size)
    places, ranked = torch.arange(len(index), device=index.device), index[order].long()
    if (size % 4 == 0 or groups == 1) and (groups - 1) * size < len(index) and torch.equal(ranked, places // size):
        return None if torch.equal(order, places) else Grouping(order.int(), size)
    counts = ranked.bincount(minlength=groups)
    runs = (counts + _PIECE - 1) // _PIECE
    gaps = runs * _PIECE - counts
    places += (gaps.cumsum(0) - gaps)[ranked]
    padded = order.new_full((len(index) + int(gaps.sum()),), -1).index_copy_(0, places, order)
    return Grouping(padded.clamp_min(0).int(), _PIECE, torch.repeat_interleave(runs), padded < 0)
