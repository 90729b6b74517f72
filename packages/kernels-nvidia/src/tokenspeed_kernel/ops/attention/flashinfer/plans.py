"""FA3's schedules, which are made on the host and read by the kernel from device memory.

A FlashInfer wrapper keeps one schedule and overwrites it when it plans again, under any graph or stream that still
reads it. So each plan here has a wrapper of its own and is never changed, and all streams and graphs can share it.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.tensors import ceil_div

_RECENT_PLANS = 32
_CAPTURED_PLANS = 1024


def on_host(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


@functools.cache
def _upload_stream(device: torch.device) -> Any:
    # PyTorch deals streams out of one small pool for each priority, and programs rarely draw on this one.
    return torch.get_device_module(device).Stream(priority=-1)


class Plan:
    """A planned wrapper. Make it with q's device as the current one, and outside graph capture.

    The schedule goes up on a side stream and the host waits for that copy alone. Work queued on the caller's stream is
    not waited for, and no stream that uses the plan later needs an event.
    """

    def __init__(self, wrapper_class: type, q: torch.Tensor, q_offsets: Sequence[int], **arguments: object) -> None:
        runtime, stream = torch.get_device_module(q.device), _upload_stream(q.device)
        heads, offsets = q.shape[1], on_host(q_offsets)
        # A schedule holds 28 bytes for each head and tile of 128 or more queries, and 4 for each SM.
        size = 4096 + 64 * heads * (ceil_div(q_offsets[-1], 128) + len(q_offsets))
        with runtime.stream(stream):
            self._schedule = torch.empty(size, dtype=torch.uint8, device=q.device)
            self.q_offsets = offsets.to(q.device, non_blocking=True)
            no_scratch = self._schedule[:16]  # FA3 does not split the keys.
            self._wrapper = wrapper_class(float_workspace_buffer=no_scratch, kv_layout="NHD", backend="fa3")
            # The wrapper's own buffer is 8 MiB, too much to keep for each plan and too little for the largest.
            self._wrapper.reset_workspace_buffer(float_workspace_buffer=no_scratch, int_workspace_buffer=self._schedule)
            self._wrapper.plan(qo_indptr=offsets, num_qo_heads=heads, q_data_type=q.dtype, **arguments)
            uploaded = runtime.Event()
            uploaded.record(stream)
        uploaded.synchronize()

    def run(self, q: torch.Tensor, **arguments: object) -> None:
        if q.is_cuda and not torch.cuda.is_current_stream_capturing():
            # Once the plan is dropped, its memory must not be reused before this stream has finished with it.
            stream = torch.cuda.current_stream()
            self._schedule.record_stream(stream)
            self.q_offsets.record_stream(stream)
        self._wrapper.run(q=q, return_lse=True, **arguments)


class PlanStore:
    """The latest plans, so that a model's layers share one, and every plan that a captured graph reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[Hashable, Plan] = OrderedDict()
        self._captured: dict[Hashable, Plan] = {}

    def get(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        with self._lock:
            plan = self._recent[key] = self._recent.get(key) or self._captured.get(key) or make()
            self._recent.move_to_end(key)
            if len(self._recent) > _RECENT_PLANS:
                self._recent.popitem(last=False)
            return plan

    def for_graph(self, key: Hashable) -> Plan | None:
        """An existing plan, which is then kept for good: nothing tells us when a graph is destroyed.

        Once so many are kept, there is none for other offsets.
        """
        with self._lock:
            if key in self._recent and len(self._captured) < _CAPTURED_PLANS:
                self._captured.setdefault(key, self._recent[key])
            return self._captured.get(key)
