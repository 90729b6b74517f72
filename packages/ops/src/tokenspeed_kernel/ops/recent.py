"""Finding a call's plan by one comparison in C++, which is quicker than reading its tensors for a key."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch

from tokenspeed_kernel.ops.internals import layout_check, torch_shortcuts

Plan = TypeVar("Plan")

_MOST_HINTS, _MOST_LAYOUTS = 4096, 8


class RecentPlans(dict[Hashable, tuple[tuple[Callable[..., bool], Plan], ...]]):
    """In front of a `PlanCache`: (check, plan) pairs by a hint, which has a shape and all arguments but the tensors.

    A check passes tensors of the same types, dispatch keys, devices, dtypes, shapes and strides as those of its call.
    So it passes no subclass, sparse tensor or negated view in place of a plain tensor.
    """

    def find(self, hint: Hashable, tensors: Sequence[object]) -> Plan | None:
        for fits, plan in self.get(hint, ()):
            if fits(*tensors):
                return plan
        return None

    def remember(self, hint: Hashable, tensors: Sequence[torch.Tensor], plan: Plan) -> None:
        known = self.get(hint, ())
        is_distinct = len(set(map(id, tensors))) == len(tensors)  # No check passes one tensor in two places.
        if len(known) < _MOST_LAYOUTS and is_distinct and torch_shortcuts("cpu") is not None:
            if len(self) >= _MOST_HINTS:
                self.clear()
            self[hint] = (*known, (layout_check(tensors), plan))
