"""What the scoreboard needs to know about one workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from tokenspeed_kernel.signature import FormatSignature

Operands = Mapping[str, Any]


@attrs.frozen
class Row:
    """Ours and the peers all run on the same operands. A target is the least ratio of the best peer's time to ours."""

    name: str
    op: str  # "family.mode"
    signature: FormatSignature
    shape: Mapping[str, int]
    operands: Callable[[], Operands]  # a new copy on each call
    ours: Callable[..., object]  # the public op: takes the operands and `override` as keywords
    peers: Mapping[str, Callable[[Operands], object]]
    selected_target: float
    own_target: float | None = None
    own_solution: str = "triton"
