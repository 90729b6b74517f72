"""Declaring a Gluon kernel for Hopper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tokenspeed_kernel.ops.evidence import HOPPER, evidence
from tokenspeed_kernel.ops.nvidia_libraries import ON_REQUEST, requiring
from tokenspeed_kernel.platform import installed_libraries
from tokenspeed_kernel.registry import Priority, Shown, register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# wgmma exists on 9.0 alone.
GLUON_ON_HOPPER = requiring((9, 0), (9, 0), "triton", "gluon")
_RAN_WITH = "3.6."


def declare(op: str, name: str, priority: int = Priority.SPECIALIZED + 2, **spec: Any) -> Callable[[Kernel], Kernel]:
    """A kernel of `op` ("family.mode").

    Gluon is experimental, so a run counts for one release of Triton. Under any other the kernel could hang, which no
    check survives, so it is selected only on request and tuning leaves it out.
    """
    family, mode = op.split(".")
    has_run = installed_libraries().get("triton", _RAN_WITH).startswith(_RAN_WITH)
    if not has_run:
        priority = ON_REQUEST if priority >= Priority.SPECIALIZED else ON_REQUEST - 1  # The stream stays ahead.
        spec["tags"] = {"untried"}  # An objective's tag would outrank any priority.
    return register_kernel(
        family,
        mode,
        name=name,
        solution="gluon",
        capability=GLUON_ON_HOPPER,
        evidence=evidence(GLUON_ON_HOPPER, Shown.INTERPRETED, Shown.COMPILED, ran_on=HOPPER if has_run else ()),
        priority=priority,
        **spec,
    )
