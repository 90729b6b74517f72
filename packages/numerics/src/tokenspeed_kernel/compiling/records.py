"""What compiling a kernel for one target gave."""

from __future__ import annotations

from typing import Any, Literal

import attrs

Effort = Literal["quick", "normal", "exhaustive"]


@attrs.frozen
class Launch:
    """One compiled function, and the first call that launched it. `registers` and `spilled` bytes are per thread."""

    call: str
    function: str
    binary: str
    """Triton's hash of it. Kernels that share a launch share this."""
    warps: int
    shared_memory: int
    registers: int
    spilled: int
    matrix: tuple[str, ...] = attrs.field(converter=tuple[str, ...])
    faults: tuple[str, ...] = attrs.field(converter=tuple[str, ...])


@attrs.frozen
class Build:
    kernel: str
    target: str
    launches: tuple[Launch, ...] = ()
    errors: tuple[str, ...] = ()
    """The calls that raised, or that killed the compiler."""

    @property
    def failures(self) -> list[str]:
        faults = [f"{each.call}: {each.function} {fault}" for each in self.launches for fault in each.faults]
        return [*self.errors, *faults]

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)
