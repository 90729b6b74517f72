"""A pipeline: a ring of slots in shared memory, which one partition of a program fills and others read.

Each side counts its own steps. Step s uses slot s % SLOTS on lap s // SLOTS, and a barrier tells laps apart by their
parity alone, so every reader must wait for and release every step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.sm90.language import mbarrier
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


class Pipeline(NamedTuple):
    """Two barriers for each slot."""

    full: Any
    empty: Any


class Stream(NamedTuple):
    """A pipeline with one tile in each slot."""

    pipeline: Pipeline
    tiles: Any


@jit()
def new_pipeline(SLOTS: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Pipeline:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return Pipeline(full, empty)


@jit()
def _place(pipeline: Pipeline, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A step's slot, and the parity of its lap."""
    count = gl.cast(step, gl.uint32)
    return (count % pipeline.full.shape[0]).to(gl.int32), (count // pipeline.full.shape[0] & 1).to(gl.int32)


@jit()
def producer_acquire(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    """Wait until this step's slot may be overwritten. A new barrier counts the lap before the first as done."""
    slot, lap = _place(pipeline, step)
    mbarrier.wait(pipeline.empty.index(slot), lap ^ 1)
    return slot


@jit()
def producer_acquire_tma(pipeline: Pipeline, step: gl.tensor, BYTES: gl.constexpr) -> tuple[gl.tensor, Any]:
    """The slot, and the barrier to give the copies. The step is ready once they have brought BYTES."""
    slot = producer_acquire(pipeline, step)
    mbarrier.expect(pipeline.full.index(slot), BYTES)
    return slot, pipeline.full.index(slot)


@jit()
def producer_commit(pipeline: Pipeline, step: gl.tensor) -> None:
    """Hand over a slot that this partition wrote itself."""
    mbarrier.arrive(pipeline.full.index(_place(pipeline, step)[0]))


@jit()
def consumer_wait(pipeline: Pipeline, step: gl.tensor) -> gl.tensor:
    """Wait until this step's slot is full."""
    slot, lap = _place(pipeline, step)
    mbarrier.wait(pipeline.full.index(slot), lap)
    return slot


@jit()
def hold(pipeline: Pipeline, step: gl.tensor) -> None:
    """Keep the next wgmma, or the next wait for one, after the `pinned` arithmetic before this point.

    It waits again for a step that is full and not yet released. That ends at once, but it is a loop, and ptxas moves
    neither across one.
    """
    consumer_wait(pipeline, step)


@jit()
def consumer_release(pipeline: Pipeline, step: gl.tensor) -> None:
    """Call it only after waiting for every wgmma that reads the slot."""
    mbarrier.arrive(pipeline.empty.index(_place(pipeline, step)[0]))
