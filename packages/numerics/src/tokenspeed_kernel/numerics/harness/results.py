"""The record of one check."""

import enum
import re
from typing import Any, Literal, NamedTuple

import attrs

from tokenspeed_kernel.numerics.comparison import ComparisonResult
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.selection.files import plain, without_home
from tokenspeed_kernel.signature import FormatSignature

# Libraries that allocate for themselves do not raise torch's own error.
_NO_MEMORY = re.compile(r"out ?of ?memory|ALLOC_FAILED|MemoryError|of free GPU memory", re.IGNORECASE)


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    """The kernel ran and is wrong."""
    SKIPPED = "skipped"
    """Nothing was checked."""
    ERROR = "error"
    """The kernel, or the check itself, raised."""


class Fault(NamedTuple):
    """What is held against a kernel. If it "raised", the machine may be to blame, as with a missing compiler."""

    kind: Literal["wrong", "hung", "unbuildable", "raised"]
    reason: str


@attrs.frozen(kw_only=True)
class CheckResult:
    """One kernel, on one signature and one case."""

    kernel: str
    op: str
    signature: FormatSignature
    format: str
    case: Case
    status: Status
    reason: str = ""
    comparison: ComparisonResult | None = None
    judge: str | None = None
    """The reference kernel that gave the truth, or "float64" for the definition's own evaluation."""
    exception: Exception | None = attrs.field(default=None, eq=False, repr=False)
    ran: bool = attrs.field(default=True, eq=False, repr=False)
    """False if the exception came from making the inputs or from the reference, rather than from the kernel."""
    fault: Fault | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def finding(self) -> str:
        return f"at {self.case.label[:100]}, {self.fault.reason if self.fault else self.reason}"

    @property
    def lacked_memory(self) -> bool:
        return self.status in (Status.SKIPPED, Status.ERROR) and bool(_NO_MEMORY.search(self.reason))

    @property
    def error_share(self) -> float | None:
        """The largest error over its bound, or None if no values were compared."""
        return self.comparison.error_share if self.comparison and self.comparison.total_elements else None

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: such an error share is None."""
        comparison = self.comparison
        return {
            "kernel": self.kernel,
            "op": self.op,
            "signature": str(self.signature),
            "format": self.format,
            "case": self.case.label,
            "shape": plain(self.case.shape),
            "status": self.status.value,
            "reason": without_home(self.reason),
            "judge": self.judge,
            "error_share": plain(self.error_share),
            "max_abs_diff": comparison and comparison.max_abs_diff,
            "max_rel_diff": comparison and comparison.max_rel_diff,
            "num_mismatches": comparison and comparison.num_mismatches,
            "total_elements": comparison and comparison.total_elements,
        }
