"""What the scoreboard needs to know about one workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.signature import FormatSignature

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
    own_solution: str = "triton"
    agreement: float | None = None  # the largest relative distance between an output vector of ours and a peer's
    in_mean: bool = True  # false where the peer runs another format
    needs: tuple[str, ...] = ()  # the libraries that the peers load
    written: tuple[str, ...] = ()  # the operands that hold the result, if the calls work in place
