"""What the scoreboard needs to know about one workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import torch

from scoreboard.contest import Contest
from scoreboard.results import Score
from tokenspeed_kernel.signature import FormatSignature

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # only the tests make operands on a CPU

Operands = Mapping[str, Any]
Call = Callable[[], Any]
Peer = Callable[[Operands], Call]
"""Does a peer's planning and repacking for one copy of the operands, untimed, and returns the call that is timed."""


def unplanned(run: Callable[[Operands], torch.Tensor]) -> Peer:
    return lambda operands: partial(run, operands)


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest relative distance between two vectors along the last axis. NaN if either holds one."""
    ours, theirs = ours.float(), theirs.reshape(ours.shape).float()
    apart = (ours - theirs).norm(dim=-1)
    return float((apart / theirs.norm(dim=-1)).where(apart != 0, 0).max())


@attrs.frozen
class Row:
    """One call of an op. Ours and the peers all run on the same operands."""

    name: str
    op: str  # "family.mode"
    signature: FormatSignature
    shape: Mapping[str, Any]
    operands: Callable[[], Operands]  # a new copy on each call
    ours: Callable[..., Any]  # the public op
    peers: Mapping[str, Peer]
    tolerance: float  # the largest `error` of a contender that agrees with us
    # Of a contender's output, given the operands and our output.
    error: Callable[[Operands, torch.Tensor, torch.Tensor], float] = lambda _, ours, theirs: distance(ours, theirs)
    # The keywords of `ours`, for one copy of the operands and an override. Making them is not timed.
    arguments: Callable[[Operands, str | None], Operands] = lambda operands, override: {
        **operands,
        "override": override,
    }
    written: tuple[str, ...] = ()  # the operands that hold the result, if the calls work in place


@attrs.frozen
class CustomRow:
    """A workload that is no single op, and so checks and times itself. It is in no mean."""

    name: str
    measure: Callable[[Contest], None]  # fills the contest's score
    target: float | None = None  # the least ratio of the best peer's time to ours


def blank_score(row: Row | CustomRow) -> Score:
    """What is known of a row before it runs."""
    if isinstance(row, CustomRow):
        return Score(row.name, "step", {} if row.target is None else {"selected": row.target}, in_mean=False)
    return Score(row.name, row.op.partition(".")[0])
