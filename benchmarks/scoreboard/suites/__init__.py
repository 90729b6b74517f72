"""The scoreboard's rows, with a module for each family."""

from __future__ import annotations

from collections.abc import Sequence

from scoreboard.row import CustomRow, Row
from scoreboard.suites import attention, gemm, moe, pointwise, sampling, step

FAMILIES: dict[str, Sequence[Row | CustomRow]] = {
    "gemm": gemm.rows(),
    "attention": attention.rows(),
    "moe": moe.rows(),
    "pointwise": pointwise.rows(),
    "sampling": sampling.rows(),
    "step": step.rows(),
}
ROWS = {row.name: row for rows in FAMILIES.values() for row in rows}
