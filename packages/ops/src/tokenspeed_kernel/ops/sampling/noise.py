"""Fresh noise from torch's generator, for a `sample` without a seed."""

from __future__ import annotations

import functools

import torch

from tokenspeed_kernel.ops.core.plain import are_plain, made_plain
from tokenspeed_kernel.ops.tensors import check_tensors


def fresh_noise(logits: torch.Tensor, seed: object, offset: object) -> tuple[torch.Tensor, int]:
    """A seed for each row. It is drawn outside the operator, which a compiler may merge with an equal call."""
    if seed is not None or offset is not None:
        given, missing = ("offset", "seed") if seed is None else ("seed", "offset")
        raise ValueError(
            f"sample: {given} was given without {missing}. Pass neither for fresh noise, or both for a repeatable "
            "draw: a seed for each request, and a new offset for each of its tokens"
        )
    if not (isinstance(logits, torch.Tensor) and are_plain(logits)):  # These name the fault, as torch would not.
        check_tensors("sample", made_plain("sample", {"logits": logits}), {})
    return torch.randint(2**62, logits.shape[:-1], device=logits.device), 0


@functools.cache
def make_captures_wait() -> None:
    """From now on, a CUDA graph's capture ends by waiting for its stream.

    torch 2.11 starts a capture by zeroing the generator's offset on that stream. On a busy GPU the write can land in a
    later replay, which then repeats the first noise after `manual_seed`. Inside a graph that looks the same as seeding
    again, so a counter of our own would stop `manual_seed` from repeating a run. torch has no hook for the wait.
    """
    capture_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(capture_end)
    def end_and_wait(self: torch.cuda.CUDAGraph) -> None:
        capture_end(self)
        torch.cuda.current_stream().synchronize()

    torch.cuda.CUDAGraph.capture_end = end_and_wait  # type: ignore[method-assign]
