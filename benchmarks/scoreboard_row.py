"""What the scoreboard needs to know about one workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import torch

from scoreboard_score import Score
from tokenspeed_kernel.signature import FormatSignature

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # only the tests make operands on a CPU
SELECTED_TARGET = 0.97  # the least on a core row whose peers do the same work as we do

Operands = Mapping[str, Any]
Call = Callable[[], Any]
Peer = Callable[[Operands], Call]
"""Does a peer's planning for one copy of the operands, which is not timed, and returns the call that is."""


def unplanned(run: Callable[[Operands], torch.Tensor]) -> Peer:
    return lambda operands: partial(run, operands)


@attrs.frozen
class Row:
    """Ours and the peers all run on the same operands. A target is the least ratio of the best peer's time to ours."""

    name: str
    op: str  # "family.mode"
    signature: FormatSignature
    shape: Mapping[str, Any]
    operands: Callable[[], Operands]  # a new copy on each call
    ours: Callable[..., Any]  # the public op
    peers: Mapping[str, Peer]
    selected_target: float | None
    own_target: float | None = None
    # The keywords of `ours`, for one copy of the operands and an override. Making them is not timed.
    arguments: Callable[[Operands, str | None], Operands] = lambda operands, override: {
        **operands,
        "override": override,
    }
    agreement: float | None = None  # the largest relative distance between an output vector of ours and a peer's
    in_mean: bool = True  # whether it is a core row
    counts_as: float | None = None  # in the mean of our own kernels, where the peer may stay in their place
    needs: tuple[str, ...] = ()  # the libraries that the peers load
    written: tuple[str, ...] = ()  # the operands that hold the result, if the calls work in place


@attrs.frozen
class CustomRow:
    """A workload that is no single op, and so verifies and times itself. It is in no mean."""

    name: str
    measure: Callable[[Score, int, bool], None]  # fills the score, given the number of samples and whether to verify
    needs: tuple[str, ...] = ()  # the libraries that the peers load
    selected_target: float | None = None


def blank_score(row: Row | CustomRow) -> Score:
    """What is known of a row before it runs."""
    if isinstance(row, CustomRow):
        return Score(row.name, "step", _targets(selected=row.selected_target), in_mean=False)
    targets = _targets(selected=row.selected_target, own=row.own_target)
    return Score(row.name, row.op.partition(".")[0], targets, in_mean=row.in_mean, counts_as=row.counts_as)


def _targets(**sides: float | None) -> dict[str, float]:
    return {side: target for side, target in sides.items() if target is not None}
