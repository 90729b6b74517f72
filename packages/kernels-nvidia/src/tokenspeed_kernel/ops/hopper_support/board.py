"""Telling a program's other partitions what to work on next, as a few integers in shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.hopper_support.ring import Ring, claim, new_ring, publish, release, take
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Board(NamedTuple):
    """Two slots of eight numbers."""

    ring: Ring
    numbers: Any


@jit()
def new_board(READERS: gl.constexpr) -> Board:
    numbers = gl.allocate_shared_memory(gl.int32, [2, 8], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Board(new_ring(2, READERS), numbers)


@jit()
def _places() -> gl.tensor:
    """Every thread holds all eight, so that picking one takes no shuffle."""
    return gl.arange(0, 8, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))


@jit()
def post(board: Board, step: gl.tensor, numbers: gl.tuple) -> None:
    places = _places()
    values = places * 0
    for place in gl.static_range(len(numbers)):
        values = gl.where(places == place, numbers[place], values)
    board.numbers.index(claim(board.ring, step)).store(values)
    publish(board.ring, step)


@jit()
def read(board: Board, step: gl.tensor) -> gl.tensor:
    """What was posted at this step. `number` picks from it."""
    values = board.numbers.index(take(board.ring, step)).load(_places().type.layout)
    release(board.ring, step)
    return values


@jit()
def number(posted: gl.tensor, PLACE: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(_places() == PLACE, posted, 0), 0)
