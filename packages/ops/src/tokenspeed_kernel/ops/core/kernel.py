"""Declaring a built-in kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import attrs

from tokenspeed_kernel.platform import TARGETS, CapabilityRequirement, builtin_platform
from tokenspeed_kernel.registry import Priority, Shown, register_kernel
from tokenspeed_kernel.signature import FormatSignature

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

COMPILED = (Shown.INTERPRETED, Shown.COMPILED)
"""What the tests show of a Triton or Gluon kernel. That it ran on a GPU is for the record to say."""
WRAPPED = (Shown.CALL_CHECKED,)
"""The same for a call into a library, which the tests bind to its signature and run against a stand-in."""


def kernel(
    op: str,
    *,
    solution: str,
    formats: FormatSignature | Iterable[FormatSignature],
    name: str | None = None,
    on: CapabilityRequirement | None = None,
    priority: int = Priority.PORTABLE,
    shown: Iterable[Shown] = (),
    **spec: Any,
) -> Callable[[Launcher], Launcher]:
    """Register a launcher for the op "family.mode", by default as `<solution>_<mode>`. `spec` goes to `KernelSpec`.

    A backend presets this with `functools.partial`. It takes the op's id and not its declaration, so that an edit to a
    front end voids no kernel's record.
    """
    family, mode = op.split(".")
    chips = on or CapabilityRequirement()
    chips = attrs.evolve(chips, required_features={x for x in chips.required_features if not x.startswith("lib:")})
    shown = tuple(shown)
    return register_kernel(
        family,
        mode,
        name=name or f"{solution}_{mode}",
        solution=solution,
        capability=on,
        signatures=formats,
        priority=priority,
        evidence={target: shown for target in TARGETS if shown and chips.satisfied_by(builtin_platform(target))},
        **spec,
    )


reference_kernel = partial(kernel, solution="reference", priority=Priority.REFERENCE, tags={"portability"})
