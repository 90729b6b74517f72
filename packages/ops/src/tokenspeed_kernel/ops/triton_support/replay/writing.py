"""From a recording to its replay: the checks, the allocations, the launches and the result."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support.replay.arguments import write_checks
from tokenspeed_kernel.ops.triton_support.replay.launches import write_launch
from tokenspeed_kernel.ops.triton_support.replay.recording import Recording, UnrepeatableError
from tokenspeed_kernel.ops.triton_support.replay.source import Replay, Source, as_tuple

_ALIGNMENT = 512  # of the blocks of PyTorch's allocator


def write_replay(recording: Recording, values: tuple[Any, ...], keywords: dict[str, Any], result: object) -> Replay:
    """`result` is what the recorded call returned: None, a tensor, or a tuple of those."""
    recording.check()
    source, host = Source(), recording.host
    write_checks(source, values, keywords)
    source.require([f"{source.constant(host.is_unchanged)}()"])

    returned = result if type(result) is tuple else (result,)
    owners = [None if x is None else recording.locate(x)[0] for x in returned]
    outputs = [_output(source, recording, x, name, owners) for x, name in zip(returned, owners, strict=True)]
    _write_scratch(source, recording, [name for name in recording.allocations if name not in owners])
    source.add(f"stream = {source.constant(host.current_stream)}({source.constant(host.device)})")
    for launch in recording.launches:
        write_launch(source, recording, launch)
    source.add(f"return {as_tuple(outputs) if type(result) is tuple else outputs[0]}")
    return source.build()


def _output(source: Source, recording: Recording, tensor: Any, name: str | None, owners: list[str | None]) -> str:
    """Allocate one of the results if it is new, and give the expression for it."""
    if name is None:
        return "None"
    root = recording.roots[name]
    if name not in recording.allocations:
        if tensor is not root:
            raise UnrepeatableError("it returned a view of an argument")
        return name
    if owners.count(name) > 1:
        raise UnrepeatableError("two results share an allocation")
    is_whole = tensor is root or (tensor.is_contiguous() and tensor.nbytes == root.untyped_storage().nbytes())
    if not is_whole and tensor.dtype != root.dtype:
        raise UnrepeatableError("it returned part of an allocation as another dtype")
    like = tensor if is_whole else root
    source.add(f"{name} = {_empty(source, recording, tuple(like.shape), like.stride(), like.dtype)}")
    source.add(f"at_{name} = {name}.data_ptr()")
    window = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return name if is_whole else f"{name}.as_strided{as_tuple(map(source.constant, window))}"


def _write_scratch(source: Source, recording: Recording, names: list[str]) -> None:
    """One allocation holds them all. It is freed after the last launch, in the order of the stream."""
    if not names:
        return
    sizes = [ceil_div(recording.roots[name].untyped_storage().nbytes(), _ALIGNMENT) * _ALIGNMENT for name in names]
    source.add(f"scratch = {_empty(source, recording, (sum(sizes),), (1,), torch.uint8)}")
    source.add(f"at_{names[0]} = scratch.data_ptr()")
    for before, name, size in zip(names, names[1:], sizes, strict=False):
        source.add(f"at_{name} = at_{before} + {source.constant(size)}")


def _empty(source: Source, recording: Recording, *layout: object) -> str:
    return source.constant(recording.host.gpu.shortcuts.empty) + as_tuple(map(source.constant, layout))
