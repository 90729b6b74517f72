"""Dispatch for ops whose plans serve every batch size and length."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.checks import Call
from tokenspeed_kernel.ops.dispatch import Dispatcher
from tokenspeed_kernel.profiling import instrumentation, kernel_scope
from tokenspeed_kernel.selection import SelectedKernel


class Route(Dispatcher):
    """A dispatcher without a shape of its own. A call's shape is worked out only if something records it."""

    __slots__ = ()

    def run_sized(
        self, invoke: Callable[[SelectedKernel, Call], Any], call: Call, shape_of: Callable[[Call], Mapping[str, int]]
    ) -> Any:
        if self._package.kernel_scope is kernel_scope and not instrumentation.active:
            return self.run(invoke, call)
        sized = copy.copy(self)  # other threads share this one
        sized._shape = dict(shape_of(call))
        return sized.run(invoke, call)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
