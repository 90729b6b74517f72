"""Declaring a Gluon kernel for Hopper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tokenspeed_kernel.ops.evidence import evidence
from tokenspeed_kernel.ops.nvidia_libraries import ON_REQUEST, requiring
from tokenspeed_kernel.platform import installed_libraries
from tokenspeed_kernel.registry import Shown, register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# wgmma exists on 9.0 alone.
GLUON_ON_HOPPER = requiring((9, 0), (9, 0), "triton", "gluon")
_RAN_WITH = "3.6."


def declare(op: str, name: str, priority: int = ON_REQUEST, **spec: Any) -> Callable[[Kernel], Kernel]:
    """A kernel of `op` ("family.mode").

    Not all of its op's cases have run on a GPU, so it is selected only on request or by tuning, and is checked first.
    Gluon is experimental, so under another release of Triton it could hang, and tuning leaves it out.
    """
    if not installed_libraries().get("triton", _RAN_WITH).startswith(_RAN_WITH):
        spec["tags"] = {*spec.get("tags", ()), "untried"}
    family, mode = op.split(".")
    return register_kernel(
        family,
        mode,
        name=name,
        solution="gluon",
        capability=GLUON_ON_HOPPER,
        evidence=evidence(GLUON_ON_HOPPER, Shown.INTERPRETED, Shown.COMPILED),
        priority=priority,
        **spec,
    )
