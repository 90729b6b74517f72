"""One warp finding its program's share of a batch's keys.

The requests lie end to end on a line, each with one place for its start and one for each step of 64 keys. The second
axis of the grid numbers the workers, which get equal stretches of the line.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.triton_support import tl
from tokenspeed_kernel.ops.triton_support.gluon import gl, jit


@jit()
def length_of(lengths: gl.tensor, request: gl.tensor, batch: gl.tensor, capacity: gl.tensor) -> gl.tensor:
    length = gl.load(lengths + request, mask=request < batch, other=0)
    return gl.maximum(gl.minimum(length, capacity), 0).to(gl.int32)


@jit()
def cost_of(length: gl.tensor) -> gl.tensor:
    return gl.cdiv(length, 64) + 1


@jit()
def _costs(lengths: gl.tensor, first: gl.tensor, batch: gl.tensor, capacity: gl.tensor) -> gl.tensor:
    """Of the 256 requests from `first` on."""
    request = first + gl.arange(0, 256, gl.BlockedLayout([8], [32], [1], [0]))
    return gl.where(request < batch, cost_of(length_of(lengths, request, batch, capacity)), 0)


@jit()
def find_stretch(lengths: gl.tensor, batch: gl.tensor, capacity: gl.tensor) -> gl.tuple:
    """Where this worker's stretch begins and ends, the request in which it begins, and where that request starts.

    A worker that the line is too short for gets a stretch that ends at 0.
    """
    costs = _costs(lengths, 0, batch, capacity)
    total = gl.sum(costs, 0)
    for first in range(256, batch, 256):
        total += gl.sum(_costs(lengths, first, batch, capacity), 0)
    worker, workers = gl.program_id(1), gl.minimum(gl.num_programs(1), total)
    share, spare = total // workers, total % workers
    begin = gl.where(worker < workers, worker * share + worker * spare // workers, 0)
    end = gl.where(worker < workers, (worker + 1) * share + (worker + 1) * spare // workers, 0)

    request, at, searched = 0, 0, 0
    while request == searched:
        if searched > 0:
            costs = _costs(lengths, searched, batch, capacity)
        passed = at + tl.cumsum(costs, 0) <= begin
        request += gl.sum(passed.to(gl.int32), 0)
        at += gl.sum(gl.where(passed, costs, 0), 0)
        searched += 256
    return begin, end, request, at
