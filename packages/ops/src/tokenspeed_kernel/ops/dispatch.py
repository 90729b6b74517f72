"""The path that every op shares, from checked arguments to a running kernel.

An op checks its arguments once for each combination of shapes, dtypes and options, and keeps the outcome in a
`PlanCache`. A repeat call costs one lookup there and one `Dispatcher` call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

from tokenspeed_kernel.platform import LibraryUnavailableError
from tokenspeed_kernel.profiling import ShapeCapture, instrumentation, kernel_scope
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection import SelectedKernel, Selector
from tokenspeed_kernel.signature import FormatSignature

Args = TypeVar("Args")
Plan = TypeVar("Plan")
Result = TypeVar("Result")

_MAX_PLANS = 8192


class PlanCache(dict[Hashable, Plan]):
    """Plans by call. It starts again when full, because prefill lengths never stop varying."""

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= _MAX_PLANS:
            self.clear()
        self[key] = plan
        return plan


class _Chosen:
    """Stands in for a `Selector` when the choice was made beforehand."""

    __slots__ = ("_kernel",)

    def __init__(self, kernel: SelectedKernel) -> None:
        self._kernel = kernel

    def get(self) -> SelectedKernel:
        return self._kernel


class Dispatcher:
    """Selects the kernel for one kind of call, records the call, and runs it in a profiling scope.

    If its calls differ in size, `shape` is a function of `run`'s `args`. It is called only when something records it.
    Given a `kernel`, it runs that one whatever overrides are in force.
    """

    __slots__ = ("_dtype", "_family", "_mode", "_package", "_selector", "_shape")

    def __init__(
        self,
        family: str,
        mode: str,
        signature: FormatSignature,
        *,
        device: torch.device,
        dtype: torch.dtype,
        shape: Mapping[str, int] | Callable[[Any], Mapping[str, int]],
        traits: Mapping[str, object],
        solution: str | None = None,
        override: str | None = None,
        expected_kernel_name: str | None = None,
        kernel: SelectedKernel | None = None,
    ) -> None:
        self._family, self._mode, self._dtype = family, mode, dtype
        self._shape = shape if callable(shape) else dict(shape)
        # Tracing tools replace `kernel_scope` on the family's package, so it is looked up there on every call.
        self._package = sys.modules[f"tokenspeed_kernel.ops.{family}"]
        self._selector: Selector | _Chosen
        if kernel is not None:
            self._selector = _Chosen(kernel)
            return
        self._selector = Selector(
            family,
            mode,
            signature,
            device=device,
            traits=traits,
            solution=solution,
            override=override,
            expected_kernel_name=expected_kernel_name,
            prepare=load_builtin_kernels,
        )

    def run(self, invoke: Callable[[SelectedKernel, Args], Result], args: Args) -> Result:
        """Return `invoke(kernel, args)` for the selected kernel."""
        kernel = self._selector.get()
        scope = self._package.kernel_scope
        try:
            if scope is kernel_scope and not instrumentation.active:
                return invoke(kernel, args)
            shape = dict(self._shape(args)) if callable(self._shape) else self._shape
            with scope(self._family, self._mode, self._dtype, kernel_name=kernel.name, **shape):
                result = invoke(kernel, args)
            ShapeCapture.get().record(self._family, self._mode, kernel.name, self._dtype, shape)
            return result
        except LibraryUnavailableError:
            # The failure has taken that library's kernels out of the running.
            if self._selector.get().name == kernel.name:
                raise
            return self.run(invoke, args)
