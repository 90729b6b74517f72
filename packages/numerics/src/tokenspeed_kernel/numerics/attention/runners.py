"""Ways to call an attention kernel that a case's inputs alone cannot express."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.numerics.attention.batch import (
    OFFSETS,
    by_request,
    key_index,
    key_rows,
    keys_and_values,
    query_rows,
    select,
    with_lengths,
)
from tokenspeed_kernel.numerics.definition import Inputs, Runner
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.runners import (
    KernelFault,
    outputs_of,
    replayed_after_other_calls,
    require_memory,
    tensors,
)

Kernel = Callable[..., Any]

_LARGER_BATCH = 256
_PADDING_ROWS = 5


def _by_row(inputs: Inputs, result: Any) -> list[torch.Tensor]:
    """Views of the outputs whose first axis is that of `query_rows`."""
    return [output.flatten(0, inputs["q"].ndim - 3) for output in outputs_of(result)]


def _fill_nan(tensor: torch.Tensor, index: Any) -> None:
    bits(tensor)[index] = int(bits(torch.tensor(math.nan).to(tensor.dtype)))


def beside_nan(*, whole_request: bool) -> Runner:
    """The second request's first query is NaN, or all its queries, keys and values. No other row may notice.

    What those rows themselves become is not defined, so they are taken from a call without NaN.
    """

    def run(kernel: Kernel, inputs: Inputs) -> Any:
        spoilt = inputs | {name: tensor.clone() for name, tensor in tensors(inputs).items()}
        span = query_rows(inputs)[1]
        rows = slice(span.start, span.stop if whole_request else span.start + 1)
        _fill_nan(spoilt["q"].flatten(0, -3), rows)
        if whole_request:
            for stored in keys_and_values(spoilt):
                _fill_nan(stored, key_index(inputs, [1], range(len(key_rows(inputs)[1])))[0])
        result = kernel(**spoilt)
        for output, clean in zip(_by_row(inputs, result), _by_row(inputs, kernel(**inputs)), strict=True):
            output[rows] = clean[rows]
        return result

    return run


def each_alone(*requests: int) -> Runner:
    """Each of these requests must give the same bits in a batch of its own, with its own hints and table width."""

    def run(kernel: Kernel, inputs: Inputs) -> Any:
        result, rows = kernel(**inputs), query_rows(inputs)
        for request in requests:
            alone = kernel(**select(inputs, [request]))
            for whole, part in zip(_by_row(inputs, result), _by_row(inputs, alone), strict=True):
                if not torch.equal(bits(whole[rows[request].start : rows[request].stop]), bits(part)):
                    raise KernelFault(f"is tagged determinism, but request {request} gives other bits when it is alone")
        return result

    return run


def after_far_rows(kernel: Kernel, inputs: Inputs) -> Any:
    """A first request of so many queries that the others' outputs lie past 2^31 elements.

    It has no keys, except in `mha_prefill`, where the case's window keeps its work small.
    """
    q, v = inputs["q"], keys_and_values(inputs)[1]
    count = 2**31 // (q.shape[1] * v.shape[-1]) + 1
    grown = ("q", "k", "v") if "cu_seqlens" in inputs else ("q",)
    require_memory(2 * 2**31 + sum(count * inputs[name][0].nbytes for name in grown), q.device)
    q_lens, kv_lens = ([len(span) for span in spans] for spans in (query_rows(inputs), key_rows(inputs)))
    call = with_lengths(inputs, [count, *q_lens], [count if "cu_seqlens" in inputs else 0, *kv_lens])
    for name in grown:
        call[name] = inputs[name].new_zeros(count + len(inputs[name]), *inputs[name].shape[1:])
        call[name][count:] = inputs[name]
    if "page_table" in inputs:
        call["page_table"] = torch.cat([inputs["page_table"][:1], inputs["page_table"]])
    return tuple(output[count:].clone() for output in outputs_of(kernel(**call)))


def with_stale_host_offsets(kernel: Kernel, inputs: Inputs) -> Any:
    """`cu_seqlens_cpu` is that of a batch of shorter requests. The device's offsets count."""
    return kernel(**inputs | {"cu_seqlens_cpu": [offset // 2 for offset in inputs["cu_seqlens_cpu"]]})


def _far_outside(indices: torch.Tensor) -> tuple[int, int]:
    """A value far below zero and one far past any end. Cut to 32 bits, those for int64 would be 3 and 1."""
    return (3 - 2**32, 2**32 + 1) if indices.dtype == torch.int64 else (-(2**31), 2**31 - 1)


def with_offsets_outside(kernel: Kernel, inputs: Inputs) -> Any:
    """The first offsets lie far before their tensor and the last far after it, which counts as its ends."""
    call = dict(inputs)
    for name in inputs.keys() & OFFSETS:
        call[name] = inputs[name].clone()
        call[name][0], call[name][-1] = _far_outside(call[name])
    return kernel(**call)


def with_lengths_outside(kernel: Kernel, inputs: Inputs) -> Any:
    """Empty requests have a length far below zero. The others, one query on a full table row, have one far past it."""
    lengths = inputs["cache_seqlens"]
    low, high = _far_outside(lengths)
    return kernel(**inputs | {"cache_seqlens": torch.full_like(lengths, high).masked_fill_(lengths == 0, low)})


def with_leftpad_outside(kernel: Kernel, inputs: Inputs) -> Any:
    """No padding is given as far less than none, and all of a request as far more."""
    leftpad = inputs["cache_leftpad"]
    low, high = _far_outside(leftpad)
    outside = leftpad.masked_fill(leftpad == 0, low).masked_fill_(leftpad == inputs["cache_seqlens"], high)
    return kernel(**inputs | {"cache_leftpad": outside})


def with_falling_offsets(kernel: Kernel, inputs: Inputs) -> Any:
    """Three more requests, whose entries in the buffers of offsets hold 0 or an earlier batch's. They are empty."""
    call = dict(inputs)
    for name in inputs.keys() & OFFSETS:
        call[name] = torch.cat([inputs[name], inputs[name].new_tensor([0, 1, 3])])
    for name in by_request(inputs):
        call[name] = torch.cat([inputs[name], *[inputs[name][:1]] * 3])
    if "cu_seqlens_cpu" in inputs:
        call["cu_seqlens_cpu"] = inputs["cu_seqlens_cpu"] + inputs["cu_seqlens_cpu"][-1:] * 3
    return kernel(**call)


def after_padding(kernel: Kernel, inputs: Inputs) -> Any:
    """Rows of NaN come before the first offset. They see no key, and no query sees them."""
    call = inputs | {name: inputs[name] + _PADDING_ROWS for name in inputs.keys() & OFFSETS}
    for name in inputs.keys() & {"q", "k", "v"}:
        call[name] = inputs[name].new_empty(_PADDING_ROWS + len(inputs[name]), *inputs[name].shape[1:])
        _fill_nan(call[name], slice(_PADDING_ROWS))
        call[name][_PADDING_ROWS:] = inputs[name]
    outputs = outputs_of(kernel(**call))
    if not all((output[:_PADDING_ROWS] == empty).all() for output, empty in zip(outputs, (0, -math.inf), strict=False)):
        raise KernelFault("does not give zeros and an LSE of -inf for the rows before the first offset")
    return tuple(output[_PADDING_ROWS:].clone() for output in outputs)


def reverse_requests(inputs: Inputs) -> Inputs:
    """Overwrites the lengths and the page table: the requests come in reverse, with at most one cached key each."""
    for name in inputs.keys() & OFFSETS:
        inputs[name].copy_(inputs[name][-1] - inputs[name].flip(0))
    if inputs.get("page_table") is not None:
        inputs["page_table"].copy_(inputs["page_table"].flip(0))
    if "cache_seqlens" in inputs:
        inputs["cache_seqlens"].copy_(inputs["cache_seqlens"].flip(0).clamp_max(1))
    return inputs | ({"cu_seqlens_cpu": inputs["cu_seqlens"].tolist()} if "cu_seqlens" in inputs else {})


def replayed_on_other_requests(kernel: Kernel, inputs: Inputs) -> Any:
    """Capture with other lengths and pages than those of the replays, and run a larger batch in between."""
    batch = len(query_rows(inputs))
    larger = select(inputs, [request % batch for request in range(_LARGER_BATCH)])
    return replayed_after_other_calls(kernel, inputs, disguise=reverse_requests, larger=larger)
