"""Whether an op that writes into its arguments would overwrite what it still has to read."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from tokenspeed_kernel.ops.dispatch import PlanCache
from tokenspeed_kernel.ops.tensors import may_overlap

_verdicts: PlanCache[bool] = PlanCache()


def may_share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As `may_overlap`, but it also tells apart tensors that take turns, such as column slices of one projection."""
    if not may_overlap(a, b):
        return False
    distance = b.data_ptr() - a.data_ptr()
    periods = (stride * a.itemsize for stride in a.stride() if stride)
    return not any(_width(a, period) <= distance % period <= period - _width(b, period) for period in periods)


def _width(tensor: torch.Tensor, period: int) -> int:
    """The bytes that a tensor spans if steps of whole periods count for nothing."""
    steps = ((size - 1, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize + sum(count * step for count, step in steps if step % period)


def collide(tensors: Sequence[torch.Tensor], pairs: Sequence[tuple[int, int]], layout: Hashable) -> bool:
    """Whether the tensors at any of these pairs of indices may share elements.

    `layout` must determine the pairs and every shape, stride and dtype. The answer is kept for it and the addresses,
    which an allocator soon repeats.
    """
    key = (layout, *[tensor.data_ptr() for tensor in tensors])
    verdict = _verdicts.get(key)
    if verdict is None:
        verdict = _verdicts.keep(key, any(may_share_elements(tensors[i], tensors[j]) for i, j in pairs))
    return verdict
