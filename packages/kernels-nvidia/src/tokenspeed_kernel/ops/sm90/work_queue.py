"""Telling a program's other partitions what to work on next, as a few integers in shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_commit,
)
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class WorkQueue(NamedTuple):
    """Two slots of eight numbers."""

    pipeline: Pipeline
    numbers: Any


@jit()
def new_work_queue(READERS: gl.constexpr) -> WorkQueue:
    numbers = gl.allocate_shared_memory(gl.int32, [2, 8], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return WorkQueue(new_pipeline(2, READERS), numbers)


@jit()
def _places() -> gl.tensor:
    """Every thread holds all eight, so that picking one takes no shuffle."""
    return gl.arange(0, 8, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))


@jit()
def post(queue: WorkQueue, step: gl.tensor, numbers: gl.tuple) -> None:
    places = _places()
    values = places * 0
    for place in gl.static_range(len(numbers)):
        values = gl.where(places == place, numbers[place], values)
    queue.numbers.index(producer_acquire(queue.pipeline, step)).store(values)
    producer_commit(queue.pipeline, step)


@jit()
def read(queue: WorkQueue, step: gl.tensor) -> gl.tensor:
    """What was posted at this step. `number` picks from it."""
    values = queue.numbers.index(consumer_wait(queue.pipeline, step)).load(_places().type.layout)
    consumer_release(queue.pipeline, step)
    return values


@jit()
def number(posted: gl.tensor, PLACE: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(_places() == PLACE, posted, 0), 0)
