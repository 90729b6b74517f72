"""Timers: CUDA-graph replay with a cold L2 on a GPU, the wall clock elsewhere.

In serving, a layer's weights were last read a whole model ago, so they come from memory. A loop over one set of
operands reads them from L2 instead, and can report more than the card's bandwidth. Two things prevent that here:
every sample starts with a flushed L2, and the calls within a sample rotate through copies of their operands.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch

from tokenspeed_kernel.ops.internals import stop_allocating_to

if TYPE_CHECKING:
    from tokenspeed_kernel.platform import PlatformInfo

__all__ = ["Call", "GraphTimer", "Timer", "WallTimer", "cold_calls", "cold_copies"]

Call = Callable[[], object]
Copy = TypeVar("Copy")

# Up to one L2 of output is still unwritten when a sample ends, so a rotation of 8 L2s hides at most an eighth of the
# writes. It also leaves nothing of a copy in the cache by the time that copy comes round again.
_L2_MULTIPLE = 8
_UNKNOWN_L2_BYTES = 64 << 20
# What AMD reports as L2 is one die's. The Infinity Cache behind it has to be emptied too.
_AMD_CACHE_BYTES = 256 << 20
_MAX_COPIES = 64
# A replay has a fixed cost of a few microseconds, which this many calls share.
_MIN_CALLS = 16
_MEMORY_SHARE = 1 / 8
_RELEASED_BYTES_PER_SECOND = 100e9

_flush_buffers: weakref.WeakValueDictionary[torch.device, torch.Tensor] = weakref.WeakValueDictionary()
# PyTorch's allocators go on referring to a graph whose capture broke, so it must outlive them.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class Timer(Protocol):
    """Takes samples of the time of one call."""

    method: str

    def sample(self) -> float:
        """Microseconds per call."""


def cold_copies(bytes_moved: float, platform: PlatformInfo, *, bytes_held: float = 0) -> int:
    """How many copies of its operands a call that moves `bytes_moved` should rotate through.

    Enough to fill L2 eight times and at least two, within 64 copies and an eighth of the card's memory. One on a CPU.
    `bytes_held` is the size of a copy, where a call reads only a part of it.
    """
    if platform.is_cpu:
        return 1
    bytes_moved = max(bytes_moved, 1)
    wanted = max(2, math.ceil(_rotation_bytes(platform) / bytes_moved))
    return min(wanted, _MAX_COPIES, _affordable(max(bytes_moved, bytes_held), platform))


def cold_calls(
    build: Callable[[], Copy], bytes_moved: float, platform: PlatformInfo, *, bytes_held: float = 0
) -> list[Copy]:
    """The calls of one sample. Each `build()` must give a new copy of the operands, or a call bound to one.

    Copies repeat, to spread the fixed cost of a replay, only if the rotation is long enough to evict them.
    """
    calls = [build() for _ in range(cold_copies(bytes_moved, platform, bytes_held=bytes_held))]
    rotation = len(calls) * bytes_moved
    if platform.is_cpu or rotation < _rotation_bytes(platform):
        return calls
    return calls * min(math.ceil(_MIN_CALLS / len(calls)), _affordable(rotation, platform))


def _rotation_bytes(platform: PlatformInfo) -> int:
    return _L2_MULTIPLE * (_AMD_CACHE_BYTES if platform.is_amd else platform.l2_cache_size or _UNKNOWN_L2_BYTES)


def _affordable(nbytes: float, platform: PlatformInfo) -> int:
    return max(1, int(platform.total_memory * _MEMORY_SHARE / nbytes))


class GraphTimer:
    """Times `calls` as one CUDA graph on `device` (default: the current one), so no launch cost is included.

    If they cannot be captured, it warns and launches them one by one between two events, which includes the gaps
    between launches. `method` is then "cuda_events" instead of "cuda_graph", and `fallback_reason` says why.
    An error that a call raises outside capture is the caller's.
    """

    def __init__(self, calls: Sequence[Call], device: torch.device | str | None = None) -> None:
        self._calls = _at_least_one(calls)
        self._device = _cuda_device(device)
        self._flush_buffer = _flush_buffer(self._device)
        self._graph: torch.cuda.CUDAGraph | None = None
        # Were the outputs dropped, the allocator would hand every call the same block, and it would stay in L2.
        self._outputs: list[object] = []
        self.method = "cuda_graph"
        self.fallback_reason: str | None = None

        with torch.cuda.device(self._device), torch.cuda.stream(_capture_stream(self._device)):
            torch.cuda.synchronize()
            # Libraries keep workspaces per stream, so compiling and allocating has to happen on this one.
            for call in self._calls:
                call()
            torch.cuda.synchronize()
            try:
                self._graph, self._outputs = _capture(self._calls)
            except Exception as error:
                self.method = "cuda_events"
                self.fallback_reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if self.fallback_reason is not None:
            message = f"Timing with CUDA events, launch gaps included, as graph capture failed: {self.fallback_reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.sample()  # The first replay uploads the graph.

    def sample(self) -> float:
        """Microseconds per call, starting from a cold L2."""
        with torch.cuda.device(self._device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Reading leaves no dirty lines for the timed kernels to write back. It also keeps the GPU busy while the
            # host launches the replay, so that the start event does not fire early.
            self._flush_buffer.sum()
            start.record()
            if self._graph is not None:
                self._graph.replay()
            else:
                self._outputs = [call() for call in self._calls]
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / len(self._calls)


class WallTimer:
    """Times `calls` by the host's clock, launch cost included. On a GPU each sample starts from a cold L2."""

    def __init__(self, calls: Sequence[Call], device: torch.device | str = "cpu") -> None:
        self._calls = _at_least_one(calls)
        self._flush_buffer = _flush_buffer(_cuda_device(device)) if torch.device(device).type == "cuda" else None
        self.method = "wall_clock"

    def sample(self) -> float:
        """Microseconds per call."""
        if self._flush_buffer is not None:
            self._flush_buffer.sum()
        self._synchronize()
        start = time.perf_counter_ns()
        outputs = [call() for call in self._calls]
        self._synchronize()
        return (time.perf_counter_ns() - start) / 1e3 / len(outputs)

    def _synchronize(self) -> None:
        if self._flush_buffer is not None:
            torch.cuda.synchronize(self._flush_buffer.device)


def _at_least_one(calls: Sequence[Call]) -> list[Call]:
    if not calls:
        raise ValueError("A timer needs at least one call")
    return list(calls)


def _cuda_device(device: torch.device | str | None) -> torch.device:
    resolved = torch.device("cuda" if device is None else device)
    if resolved.type != "cuda" or not torch.cuda.is_available():
        raise RuntimeError(f"Timing on {resolved} with CUDA graphs requires CUDA or ROCm; use WallTimer on a CPU")
    return resolved if resolved.index is not None else torch.device("cuda", torch.cuda.current_device())


def _flush_buffer(device: torch.device) -> torch.Tensor:
    """A buffer several times the size of L2, shared by the live timers of `device`."""
    buffer = _flush_buffers.get(device)
    if buffer is None:
        properties = torch.cuda.get_device_properties(device)
        l2_bytes = max(
            getattr(properties, "L2_cache_size", 0), _AMD_CACHE_BYTES if torch.version.hip else _UNKNOWN_L2_BYTES
        )
        nbytes = min(_L2_MULTIPLE * l2_bytes, properties.total_memory // 16)
        buffer = _flush_buffers[device] = torch.ones(nbytes // 4, dtype=torch.float32, device=device)
    return buffer


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _release_memory() -> None:
    """Kernels run up to a fifth slower for a while after gigabytes go back to the driver, so this waits that out."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep(max(reserved - torch.cuda.memory_reserved(), 0) / _RELEASED_BYTES_PER_SECOND)


def _capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    """Captures on the current stream. After a failure the process can still allocate, draw numbers and capture."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    _release_memory()  # Earlier graphs' pools cannot be released during capture.
    with warnings.catch_warnings(record=True) as caught, _synchronizing_raises():
        warnings.simplefilter("always")
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            outputs = [call() for call in calls]
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The call's own error says more.
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)
    if any("Graph is empty" in str(warning.message) for warning in caught):
        raise RuntimeError("nothing was launched on the current stream")
    return graph, outputs


@contextlib.contextmanager
def _synchronizing_raises() -> Iterator[None]:
    """Makes `.item()` and its like raise before they reach the driver, where they would break the capture."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # A broken capture leaves PyTorch's allocator and random generator believing that it is still going on.
        _broken_graphs.append(graph)
        stop_allocating_to(pool)
        # Only the end of a successful capture resets the generator.
        trivial = torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        trivial.capture_end()
        raise
