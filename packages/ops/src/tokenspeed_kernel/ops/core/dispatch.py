"""The path that every op shares, from checked arguments to a running kernel.

An op checks its arguments once for each combination of shapes, dtypes and options, and keeps the outcome in a
`PlanCache`. A repeat call costs one lookup there and one `Dispatcher` call.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import LibraryUnavailableError
from tokenspeed_kernel.profiling import ShapeCapture, instrumentation, kernel_scope
from tokenspeed_kernel.profiling.capture import CallShape
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import SelectedKernel, Selector, ShapeClass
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


class _Chosen(NamedTuple):
    """Stands in for a `Selector` when the kernel is the caller's own, and not a registered one."""

    kernel: SelectedKernel

    def get(self) -> SelectedKernel:
        return self.kernel


class _Choice(NamedTuple):
    """What the calls of one shape class share."""

    selector: Selector | _Chosen
    shape_class: ShapeClass


class Dispatcher:
    """Selects the kernel for one kind of call, records the call, and runs it in a profiling scope.

    If its calls differ in size, `shape` is a function of `run`'s `args`. `size` may then be a cheaper function, whose
    value determines the shape class. Given a `kernel`, it runs that one whatever overrides are in force, and `traits`
    only describe the call.
    """

    __slots__ = (
        "_by_size",
        "_choice",
        "_choose",
        "_dtype",
        "_kernel",
        "_op",
        "_package",
        "_shape",
        "_signature",
        "_size",
        "_traits",
    )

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
        size: Callable[[Any], Hashable] | None = None,
    ) -> None:
        self._op, self._signature, self._dtype, self._traits = (family, mode), signature, dtype, dict(traits)
        self._kernel = kernel
        # Tracing tools replace `kernel_scope` on the family's package, so it is looked up there on every call.
        self._package = sys.modules[f"tokenspeed_kernel.ops.{family}"]

        def choose(shape_class: ShapeClass) -> _Choice:
            if kernel is not None and KernelRegistry.get().get_impl(kernel.name) is not kernel.impl:
                return _Choice(_Chosen(kernel), shape_class)
            selector = Selector(
                family,
                mode,
                signature,
                device=device,
                traits=None if kernel else self._traits,
                solution=solution,
                override=override,
                expected_kernel_name=expected_kernel_name,
                prepare=load_builtin_kernels,
                shape=shape_class,
                kernel=kernel.name if kernel else None,
            )
            return _Choice(selector, shape_class)

        self._choice: _Choice | None = None
        if callable(shape):
            self._shape, self._size = shape, size or (lambda args: tuple(shape(args).values()))
            self._by_size: dict[Hashable, _Choice] = {}
            self._choose = functools.cache(choose)
        else:
            fixed = dict(shape)
            self._shape, self._choice = lambda args: fixed, choose(shape_class(mode, fixed, traits))

    def run(self, invoke: Callable[[SelectedKernel, Args], Result], args: Args) -> Result:
        """Return `invoke(kernel, args)` for the selected kernel."""
        choice = self._choice or self._by_size.get(self._size(args)) or self._first_of_size(args)
        kernel = choice.selector.get()
        scope = self._package.kernel_scope
        try:
            if scope is kernel_scope and not instrumentation.active:
                return invoke(kernel, args)
            shape = CallShape(self._shape(args), self._signature, choice.shape_class)
            with scope(*self._op, self._dtype, kernel_name=kernel.name, **shape):
                result = invoke(kernel, args)
            ShapeCapture.get().record(*self._op, kernel.name, self._dtype, shape)
            return result
        except LibraryUnavailableError:
            # The failure has taken that library's kernels out of the running.
            if self._kernel is not None or choice.selector.get().name == kernel.name:
                raise
        except Exception as error:
            if self._kernel is not None or not isinstance(choice.selector, Selector) or not is_build_error(error):
                raise
            if not choice.selector.fall_back(kernel.name, describe_build_error(error)):
                raise
        return self.run(invoke, args)

    def _first_of_size(self, args: Any) -> _Choice:
        if len(self._by_size) >= _MAX_PLANS:
            self._by_size.clear()
        choice = self._by_size[self._size(args)] = self._choose(
            shape_class(self._op[1], self._shape(args), self._traits)
        )
        return choice


_LONGEST = 400
# Triton's own errors, by name: importing them would import Triton.
_BUILD_ERRORS = {"CompilationError", "OutOfResources", "PTXASError"}
_COMPILER = "triton.compiler.compiler"


def is_build_error(error: BaseException) -> bool:
    """Whether Triton raised it while compiling or loading a kernel. A full disk or memory does not count."""
    if isinstance(error, OSError | MemoryError):
        return False
    if any(kind.__name__ in _BUILD_ERRORS and kind.__module__.startswith("triton.") for kind in type(error).__mro__):
        return True
    # A failed pass is a plain RuntimeError, and hashing a kernel that names a missing function an AttributeError.
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        in ((_COMPILER, "compile"), ("triton.runtime.jit", "cache_key"))
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def describe_build_error(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes through. The innermost says what is wrong."""
    while type(error).__name__ == "CompilationError" and error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(getattr(error, "error_message", None) or error).split())
    return f"{type(error).__name__}: {text}"[:_LONGEST]
