"""Sending tokens to their experts' ranks and back, through DeepEP's low-latency kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.padding import round_up
from tokenspeed_kernel.ops.moe.topk_ids import Routes
from tokenspeed_kernel.ops.tensors import ceil_div, is_capturing, on_device_of
from tokenspeed_kernel.platform import load_library

HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)  # The ones that DeepEP is compiled for.
MAX_TOP_K = 11
DEFAULT_CAPACITY = 128

Experts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@attrs.frozen
class Exchange:
    """What every rank must agree on. Layers that have equal ones share a buffer."""

    group: Any
    capacity: int  # The tokens that a rank can send in one round.
    hidden: int
    experts: int


_buffers: dict[Exchange, Any] = {}
# The stream that last used each buffer, in a graph capture and outside one.
_last_streams: dict[tuple[Exchange, bool], Any] = {}


def exchange_for(plan: Mapping[str, Any], layer: Layer) -> Exchange:
    """Raises ValueError for a layer that the low-latency kernels cannot carry."""
    group = torch.distributed.group.WORLD if plan["deepep_group"] is None else plan["deepep_group"]
    if group is None:
        raise ValueError("moe_process_weights: DeepEP needs the plan's deepep_group, or a default process group")
    mode = getattr(plan["deepep_mode"], "value", plan["deepep_mode"])  # Engines pass an enum.
    # The receive buffers need a multiple of 4 rows.
    capacity = round_up(plan["deepep_low_latency_max_num_tokens_per_gpu"] or DEFAULT_CAPACITY, 4)
    ranks, rank = group.size(), group.rank()
    problem = None
    if mode not in (None, "auto", "low_latency"):
        problem = (
            f"only DeepEP's low-latency mode is wrapped, so deepep_mode must be 'low_latency' or 'auto', not {mode!r}"
        )
    elif layer.hidden > HIDDEN_SIZES[-1] or layer.routing.top_k > MAX_TOP_K:
        problem = (
            f"DeepEP takes a hidden size up to {HIDDEN_SIZES[-1]} and a top_k up to {MAX_TOP_K}, "
            f"got {layer.hidden} and {layer.routing.top_k}"
        )
    elif (layer.experts, layer.first_expert) != (ranks * layer.local_experts, rank * layer.local_experts):
        problem = (
            f"rank {rank} of {ranks} in deepep_group must hold that share of the {layer.experts} experts, "
            f"but holds {layer.local_experts} from {layer.first_expert}"
        )
    elif int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)) < 2 * (capacity + 1):
        problem = f"DeepEP needs NVSHMEM_QP_DEPTH of {2 * (capacity + 1)} or more to send {capacity} tokens at once"
    if problem:
        raise ValueError(f"moe_process_weights: {problem}")
    return Exchange(group, capacity, next(size for size in HIDDEN_SIZES if size >= layer.hidden), layer.experts)


def _buffer(exchange: Exchange, x: torch.Tensor) -> Any:
    """Making one is a collective, and cannot be captured in a graph."""
    if exchange not in _buffers:
        ranks = exchange.group.size()
        with calling("deep_ep", "a low-latency buffer", x) as deep_ep:
            size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
                num_max_dispatch_tokens_per_rank=exchange.capacity,
                hidden=exchange.hidden,
                num_ranks=ranks,
                num_experts=exchange.experts,
            )
            _buffers[exchange] = deep_ep.Buffer(
                group=exchange.group,
                num_rdma_bytes=size,
                low_latency_mode=True,
                num_qps_per_rank=exchange.experts // ranks,
            )
    return _buffers[exchange]


def _wait_for_buffer(exchange: Exchange, x: torch.Tensor) -> None:
    """Put the current stream behind the buffer's last user. No wait may cross the bounds of a capture."""
    runtime, capturing = torch.get_device_module(x.device), is_capturing(x)
    stream = runtime.current_stream()
    last = _last_streams.get((exchange, capturing), stream)
    _last_streams[exchange, capturing] = stream
    if last != stream:
        with runtime.stream(last):
            can_wait = is_capturing(x) == capturing
        if can_wait:
            stream.wait_stream(last)


def through_experts(
    exchange: Exchange,
    x: torch.Tensor,
    routes: Routes,
    experts: Experts,
    most_tokens: int | None,
    overlap_fn: Callable[[], object] | None,
) -> torch.Tensor:
    """`experts(rows [E, ranks * capacity, H], counts [E])` returns rows like its own, of which the first counts matter.

    `most_tokens` is the largest batch of any rank. It sets the number of rounds, in which every rank takes part.
    """
    rounds = max(ceil_div(most_tokens or 0, exchange.capacity), 1)
    if len(x) > rounds * exchange.capacity:
        raise ValueError(
            f"moe_apply: {len(x)} tokens take more than {rounds} of DeepEP's rounds of {exchange.capacity}; "
            "pass the largest batch of any rank as max_num_tokens_per_gpu, on every rank"
        )
    buffer = _buffer(exchange, x)
    ids = routes.ids.to(getattr(load_library("deep_ep"), "topk_idx_t", torch.int64))
    result = x.new_empty(x.shape)
    with on_device_of(x):
        _wait_for_buffer(exchange, x)
        for start in range(0, rounds * exchange.capacity, exchange.capacity):
            span = slice(start, start + exchange.capacity)
            rows, counts, handle, _, receive = buffer.low_latency_dispatch(
                x=x[span],
                topk_idx=ids[span],
                num_max_dispatch_tokens_per_rank=exchange.capacity,
                num_experts=exchange.experts,
                use_fp8=False,
                return_recv_hook=overlap_fn is not None,
            )
            if overlap_fn is not None:
                overlap_fn()
                receive()
                overlap_fn = None
            buffer.low_latency_combine(
                x=experts(rows, counts),
                topk_idx=ids[span],
                topk_weights=routes.weights[span],
                handle=handle,
                out=result[span],
            )
    return result
