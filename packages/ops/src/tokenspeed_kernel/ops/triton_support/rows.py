"""Tiles for kernels that stream through the rows of a matrix."""

from __future__ import annotations

from typing import NamedTuple

from tokenspeed_kernel.ops.tensors import next_power_of_2

_LONGEST_IN_REGISTERS = 16384


class RowTile(NamedTuple):
    rows: int
    columns: int
    warps: int  # of 32 threads


def whole_rows(size: int, group_size: int | None = None) -> RowTile:
    """For a program that sees all of each row: at once if it fits in registers, else in a loop.

    Nothing here depends on the number of rows, so neither does the order of a sum.
    """
    columns = next_power_of_2(max(size, group_size or 1))
    if columns > _LONGEST_IN_REGISTERS:
        return RowTile(1, _LONGEST_IN_REGISTERS // 2, 16)
    return RowTile(max(1024 // columns, 1), columns, min(max(columns // 256, 4), 16))


def pieces(size: int, group_size: int | None = None) -> RowTile:
    """For programs that each take a piece of a row, 16 bytes of a 16-bit type for each thread."""
    columns = max(min(next_power_of_2(size), 1024), group_size or 1)
    return RowTile(1024 // columns, columns, 4)
