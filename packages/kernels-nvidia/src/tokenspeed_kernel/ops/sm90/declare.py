"""Declaring a Gluon kernel for Hopper."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tokenspeed_kernel.ops.evidence import portable_evidence
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.registry import MAY_HANG, Priority, register_kernel

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# wgmma exists on 9.0 alone.
GLUON_ON_HOPPER = requiring((9, 0), (9, 0), "triton", "gluon")


def declare(
    op: str, name: str, priority: int = Priority.SPECIALIZED + 2, *, tags: Iterable[str], **spec: Any
) -> Callable[[Kernel], Kernel]:
    """A kernel of `op` ("family.mode"). Its warps wait on one another, so a compiler's change could make it hang."""
    family, mode = op.split(".")
    return register_kernel(
        family,
        mode,
        name=name,
        solution="gluon",
        capability=GLUON_ON_HOPPER,
        evidence=portable_evidence(GLUON_ON_HOPPER),
        priority=priority,
        tags={*tags, MAY_HANG},
        **spec,
    )
