"""Whether an op that writes into its arguments would overwrite what it still has to read, or another result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from operator import add
from typing import Any

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.cache import PlanCache
from tokenspeed_kernel.ops.core.mutation import composite
from tokenspeed_kernel.ops.internals import example
from tokenspeed_kernel.ops.tensors import ceil_div, may_overlap, span

_MOST_ADDRESSES = 1024

_known_apart: PlanCache[None] = PlanCache()


def may_share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As `may_overlap`, but it also tells apart tensors that take turns, such as column slices of one projection."""
    distance = b.data_ptr() - a.data_ptr()
    low = a if distance >= 0 else b
    if abs(distance) >= low.nbytes if low.is_contiguous() else not may_overlap(a, b):
        return False
    for stride in a.stride():
        period = stride * a.itemsize
        if period and _width(a, period) <= distance % period <= period - _width(b, period):
            return False
    return True


def _width(tensor: torch.Tensor, period: int) -> int:
    """The bytes that a tensor spans if steps of whole periods count for nothing."""
    width = itemsize = tensor.itemsize
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride * itemsize % period:
            width += (size - 1) * stride * itemsize
    return width


class Overlaps:
    """Which inputs of a plan's calls lie under what the call writes. The layouts are fixed, so addresses decide."""

    def __init__(
        self,
        op: str,
        names: list[str],
        written: Mapping[str, str],
        outputs: Mapping[str, Any],
        values: Mapping[str, Any],
    ) -> None:
        self._op, self._names, self._shown = op, names, dict[int, str]()
        self._replaceable = frozenset[tuple[int, int]]()
        for name, shown in written.items():
            twins = [twin for twin in getattr(outputs.get(name), "may_be", ()) if values[twin] is not None]
            place = names.index(name if name in names else next(x for x in twins if values[x] is values[name]))
            if place in self._shown:
                _check_apart(op, [self._shown[place], shown], [values[name]] * 2)
            self._shown[place] = shown
            self._replaceable |= {(place, names.index(twin)) for twin in twins}
        self.written = list(self._shown)
        self._spans = [span(values[name]) for name in names]
        self._rivals = [(i, [j for j in range(len(names)) if j not in self._shown or i < j]) for i in self.written]
        self._verdicts: PlanCache[bool] = PlanCache()
        self.apart: set[tuple[int, ...]] = set()
        """The addresses of earlier calls that had no overlap. An allocator soon repeats them."""

    def among(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        """The inputs that must be copied first. Raises if two outputs share a byte."""
        addresses, found = tuple(map(torch.Tensor.data_ptr, tensors)), []
        ends = list(map(add, addresses, self._spans))
        for i, rivals in self._rivals:
            start, end = addresses[i], ends[i]
            for j in rivals:
                if start < ends[j] and addresses[j] < end:
                    if (verdict := self._verdicts.get(key := (i, j, addresses[j] - start))) is None:
                        verdict = self._verdicts.keep(key, self._clash(i, j, tensors[i], tensors[j]))
                    if verdict:
                        found.append(self._names[j])
        if not found and all(addresses):
            if len(self.apart) >= _MOST_ADDRESSES:
                self.apart.clear()
            self.apart.add(addresses)
        return found

    def _clash(self, i: int, j: int, out: torch.Tensor, other: torch.Tensor) -> bool:
        if j in self._shown:
            if may_share_elements(out, other):  # The exact test is much the slower.
                _check_apart(self._op, [self._shown[i], self._shown[j]], [out, other])
            return False
        is_same = (out.data_ptr(), out.shape, out.stride()) == (other.data_ptr(), other.shape, other.stride())
        if out.is_meta or not other.numel() or (is_same and (i, j) in self._replaceable):
            return False
        return may_share_elements(out, other)


def check_apart(op: str, outputs: Mapping[str, torch.Tensor]) -> None:
    """Raise if two outputs share a byte, since one result would be lost. A graph is checked as it is traced."""
    if is_compiling():
        _traced(op, " ".join(outputs), list(outputs.values()))
        return
    key = tuple([(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in outputs.values()])
    if key not in _known_apart:
        _check_apart(op, list(outputs), list(outputs.values()))
        _known_apart.keep(key, None)


def _check_apart(op: str, names: Sequence[str], tensors: Sequence[torch.Tensor], traced: bool = False) -> None:
    for (first, a), (second, b) in combinations(zip(names, tensors, strict=True), 2):
        if share_memory(a, b, traced):
            raise ValueError(
                f"{op}: {first} and {second} share memory, so one result would overwrite the other; "
                "pass tensors that have no element in common"
            )


def share_memory(a: torch.Tensor, b: torch.Tensor, traced: bool = False) -> bool:
    """Whether two tensors have a byte in common, exactly. `traced` ones have no addresses, only storages."""
    if a.untyped_storage() is b.untyped_storage():
        a_start, b_start = (example(x.storage_offset() * x.itemsize) for x in (a, b))
    elif not (traced or a.is_meta) and may_overlap(a, b):  # One memory can be wrapped twice, as by DLPack.
        a_start, b_start = a.data_ptr(), b.data_ptr()
    else:
        return False
    a_axes, b_axes = _axes(a), _axes(b)
    if a_start is None or b_start is None or any(not size or step is None for size, step in a_axes + b_axes):
        return False  # One is empty, or its layout depends on a tensor's values.
    # Steps forward from a's first byte, and steps back from b's last, must together cover the distance between them.
    distance = b_start + sum((size - 1) * step for size, step in b_axes) - a_start
    steps: Counter[int] = Counter()
    for size, step in a_axes + b_axes:
        if step:
            steps[step] += size - 1
    return _add_up_to(distance, sorted(steps.items(), reverse=True))


def _axes(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
    """Each axis as (size, stride in bytes). An element's own bytes are one more."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(example(size), example(stride * tensor.itemsize)) for size, stride in axes] + [(tensor.itemsize, 1)]


def _add_up_to(distance: int, steps: list[tuple[int, int]]) -> bool:
    """`steps` are (length, how often at most), longest first. In views of one layout, each leaves few choices."""
    if not steps:
        return distance == 0
    (length, most), *shorter = steps
    rest = sum(step * count for step, count in shorter)
    counts = range(max(ceil_div(distance - rest, length), 0), min(distance // length, most) + 1)
    return any(_add_up_to(distance - count * length, shorter) for count in counts)


# It expands to nothing, so a compiled graph pays nothing for it.
_traced = composite(
    "check_apart",
    lambda op, names, tensors: _check_apart(op, names.split(), tensors, traced=True),
    "(str op, str names, Tensor[] tensors) -> ()",
)
