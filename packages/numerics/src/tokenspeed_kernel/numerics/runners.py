"""Ways to call a kernel other than plainly. Each is a `Case.run`: it takes the kernel and its inputs."""

import copy
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Case, Inputs, Params, Runner
from tokenspeed_kernel.numerics.harness.memory import bits, poison
from tokenspeed_kernel.ops.internals import keep_stream_busy

__all__ = [
    "KernelFault",
    "SkipCase",
    "batch_invariant",
    "in_cuda_graph",
    "on_side_stream",
    "require_memory",
    "same_bits_again",
]

# About 20 ms: long enough for a launch on the wrong stream to overtake the inputs.
_DELAY_CYCLES = 30_000_000
# From the allocator's smallest block to more than any scratch of a small call.
_CANARY_BYTES = [2**power for power in range(26, 8, -1) for _ in range(2)]


class KernelFault(Exception):
    """The kernel broke a rule that comparing its result would not show."""


class SkipCase(Exception):
    """This machine cannot run the case."""


def require_memory(nbytes: int, device: torch.device) -> None:
    """Skip the case unless it leaves half of the GPU's free memory to other processes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        if 2 * nbytes > free:
            raise SkipCase(f"needs {2 * nbytes / 2**30:.0f} GiB of free GPU memory, and {free / 2**30:.0f} GiB is free")


def map_tensors(inputs: Inputs, change: Callable[[str, torch.Tensor], torch.Tensor], prefix: str = "") -> Inputs:
    """Inputs that hold `change(name, tensor)` for each tensor. The modules, namespaces and dicts in them are copies."""

    def mapped(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(name, value)
        if type(value) is dict:
            return map_tensors(value, change, f"{name}.")
        if isinstance(value, torch.nn.Module | SimpleNamespace):
            value = copy.copy(value)
            vars(value).update(map_tensors(vars(value), change, f"{name}."))
        return value

    return {name: mapped(f"{prefix}{name}", value) for name, value in inputs.items()}


def tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    """Every tensor by its name, which for one within an argument is a path such as `w.w2_weight`."""
    found: dict[str, torch.Tensor] = {}
    map_tensors(inputs, found.setdefault)
    return found


def outputs_of(result: Any) -> list[torch.Tensor]:
    """A kernel's result as a list of tensors. None, alone or in a tuple, stands for no output."""
    outputs = [entry for entry in (result if isinstance(result, tuple | list) else [result]) if entry is not None]
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise TypeError(f"verification expects tensor outputs, and got {type(result).__name__}")
    return outputs


def restorer(inputs: Inputs) -> Callable[[], None]:
    """A function that gives the tensors back the values that they have now."""
    saved = [(bits(tensor), bits(tensor).clone()) for tensor in tensors(inputs).values()]

    def restore() -> None:
        for tensor, values in saved:
            tensor.copy_(values)

    return restore


def on_side_stream(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """The float inputs arrive late on a side stream, so a launch on any other stream reads zeros."""
    restore, stream = restorer(inputs), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(**inputs)  # Compiling would outlast the delay.
        torch.cuda.synchronize()
        for tensor in tensors(inputs).values():
            if tensor.is_floating_point():
                bits(tensor).zero_()
        torch.cuda.synchronize()
        keep_stream_busy(_DELAY_CYCLES)
        restore()
        result = kernel(**inputs)
    torch.cuda.synchronize()
    return result


def _replay_twice(graph: torch.cuda.CUDAGraph, result: Any, restore: Callable[[], None]) -> None:
    for _ in range(2):
        for output in outputs_of(result):
            poison(output)
        restore()
        graph.replay()


def in_cuda_graph(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Capture, then replay twice into poisoned outputs: the second replay meets the scratch that the first left."""
    restore, stream, graph = restorer(inputs), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(**inputs)
        with torch.cuda.graph(graph, stream=stream):
            result = kernel(**inputs)
        _replay_twice(graph, result, restore)
    torch.cuda.synchronize()
    return result


def stream_cases(base: Params, options: Params, suffix: str = "") -> Iterator[Case]:
    """Not a runner itself: the cases that use the two above."""
    yield Case(base, options, name=f"side stream{suffix}", run=on_side_stream)
    yield Case(base, options, name=f"CUDA graph{suffix}", run=in_cuda_graph)


def replayed_after_other_calls(
    kernel: Callable[..., Any], inputs: Inputs, *, disguise: Callable[[Inputs], Inputs], larger: Inputs
) -> Any:
    """Capture on the values that `disguise` writes over the inputs, and replay on their own.

    In between, the call `larger` runs eagerly and canaries take the memory that has come free. A graph that still
    points at outgrown scratch writes into them.
    """
    restore, stream, graph = restorer(inputs), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    captured = disguise(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(**captured)
        with torch.cuda.graph(graph, stream=stream):
            result = kernel(**captured)
        graph.replay()
        kernel(**larger)
        canaries = [torch.full((size,), 0x5A, dtype=torch.uint8, device=stream.device) for size in _CANARY_BYTES]
        _replay_twice(graph, result, restore)
    torch.cuda.synchronize()
    if any(bool((canary != 0x5A).any()) for canary in canaries):
        raise KernelFault("wrote, in a graph replay, into memory that it had freed since the capture")
    return result


def same_bits_again(kernel: Callable[..., Any], inputs: Inputs) -> Any:
    """Further runs must repeat the first to the bit, which sums made with atomics do not."""
    result = kernel(**inputs)
    for _ in range(3):
        for first, again in zip(outputs_of(result), outputs_of(kernel(**inputs)), strict=True):
            if not torch.equal(bits(first), bits(again)):
                raise KernelFault("gives other bits when it is run again on the same inputs")
    return result


def batch_invariant(
    row_axes: dict[str, int], counts: Collection[int], *, move: bool = True, output_axis: int = -2
) -> Runner:
    """Some rows, run in batches of each size in `counts`, must give the bits that they give in the whole batch.

    `row_axes` names the arguments that have an entry per row if they are tensors, and that axis. Outputs have it at
    `output_axis`. With `move` they are the last rows, so their position changes too; without, the first.
    """

    def rows(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
        return tensor.narrow(axis, -count if move else 0, count).clone(memory_format=torch.contiguous_format)

    def run(kernel: Callable[..., Any], inputs: Inputs) -> Any:
        result = kernel(**inputs)
        axes = {name: axis for name, axis in row_axes.items() if isinstance(inputs.get(name), torch.Tensor)}
        for count in counts:
            alone = kernel(**inputs | {name: rows(inputs[name], axis, count) for name, axis in axes.items()})
            for whole, part in zip(outputs_of(result), outputs_of(alone), strict=True):
                if not torch.equal(bits(rows(whole, output_axis, count)), bits(part)):
                    sizes = f"{count} and {whole.shape[output_axis]}"
                    raise KernelFault(f"is tagged determinism, but a row's bits differ between batches of {sizes}")
        return result

    return run
