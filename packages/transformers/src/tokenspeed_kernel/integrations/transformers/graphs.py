"""The parts of decoding that are CUDA's alone: graphs, and copies to the host that do not drain the GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Graph:
    graph: torch.cuda.CUDAGraph
    result: Tensor

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.result


def capture(run: Callable[[], Tensor], stream: torch.cuda.Stream | None) -> Graph | None:
    """None if `run` waits for the GPU. It is called three times, and the first compiles the kernels."""
    assert stream is not None
    caller = torch.cuda.current_stream(stream.device)
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            run()
            # A capture that fails leaves torch's generator unusable, so none is begun that would.
            if _waits(run):
                return None
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = run()
            return Graph(graph, result)
    finally:
        caller.wait_stream(stream)


def _waits(run: Callable[[], Tensor]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)


class Download:
    """A tensor on its way to the host. Waiting for it does not wait for the work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._arrived is None:
            return self._tensor
        self._arrived.synchronize()
        return self._tensor.clone()  # out of pinned memory, which a streamer might hold on to
