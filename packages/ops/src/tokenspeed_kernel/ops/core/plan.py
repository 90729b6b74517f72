"""A plan: all that is worked out once for the calls with the same layouts and static values."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter, methodcaller
from typing import Any

import torch

from tokenspeed_kernel.ops.core.aliasing import Overlaps
from tokenspeed_kernel.ops.core.arguments import Call, Input, Layout, Output, Problem, Result
from tokenspeed_kernel.ops.core.build_errors import describe_build_error, is_build_error
from tokenspeed_kernel.ops.core.cache import PlanCache
from tokenspeed_kernel.ops.core.declaration import Checked, Declaration, Values
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.core.shapes import flattened
from tokenspeed_kernel.platform import LibraryUnavailableError, platform_for_device
from tokenspeed_kernel.profiling import ShapeCapture, instrumentation, kernel_scope
from tokenspeed_kernel.profiling.capture import CallShape
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import SelectedKernel, Selector, ShapeClass, explain

Launch = Callable[..., Any]

_selectors: PlanCache[tuple[Selector, ShapeClass]] = PlanCache()


class Plan:
    """It keeps no tensor. Without a `problem` the call needs no kernel, and only `call` and `layouts` are set.

    `__init__` also runs on the symbols of `resizing`, which leaves only `choose` to do.
    """

    ready: tuple[SelectedKernel | None, Launch | None]
    """The last kernel, and its launch. They are one value, so that no thread sees half of a change."""
    views: Sequence[Callable[[Any], Any] | None]
    written: Sequence[int]
    """Places in the call's tensors."""
    unsuited: Sequence[str] = ()
    """The outputs that no kernel can write as they lie."""

    def __init__(self, op: Declaration, checked: Checked, problem: Problem | None) -> None:
        values = vars(checked.call)
        self.op, self.problem, self.layouts = op, problem, checked.layouts
        self.call = Call(**{name: x for name, x in values.items() if not isinstance(x, torch.Tensor)})
        for name in op.operands:
            vars(self.call).pop(name, None)
        self.views = self.written = ()  # Each call reads these, which is slower for a default on the class.
        if problem is None:
            return
        first = values[op.required[0]]
        # Tracing tools replace `kernel_scope` on the family's package, so it is looked up there on every call.
        self.package = sys.modules[f"tokenspeed_kernel.ops.{op.family}"]
        self.dtype, self.device = problem.dtype or first.dtype, first.device

        views = _views(op, checked, problem)
        if problem.views:  # They hold lengths, which each resized plan would have to fill in.
            self.problem = problem._replace(views={})
            self.call = Call(**{name: x for name, x in vars(self.call).items() if x is not problem.views})
        if written := op.written(values):
            names = op.tensor_names(values)
            self.overlaps = Overlaps(op.name, names, written, op.outputs, values)
            self.written, self.apart = self.overlaps.written, self.overlaps.apart
            self.pick_written = itemgetter(*self.written)
            self.unsuited = [name for name in written if name in op.outputs and not _suits(op, name, values, views)]
        # What a kernel allocates has nothing to view, and `deliver` reshapes it.
        given = {name: view for name, view in views.items() if not op.kernel_allocates or values.get(name) is not None}
        if given:
            self.views = [_viewer(given.get(name), values.get(name), name in written) for name in op.operands]
        if op.kernel_allocates:
            self.has_out = "out" in written
            self.delivers = self.has_out or any(name in views for name in self.layouts)
        elif op.results:
            self.allocators = [_allocator(self.layouts.get(name), first) for name in op.results]
            self.pick_results = itemgetter(*[index for index, name in enumerate(op.results) if name in self.layouts])

    def choose(self) -> Plan:
        """Give a plan with a problem its selector. Each shape class has one, which has mostly chosen already."""
        assert self.problem is not None
        op, call, own = self.op, self.call, self.problem.kernel
        key = op, self.device, repr(call.override), repr(call.solution), self.fixed_request(), self.size_class()
        self.selector, self.shape_class = _selectors.get(key) or _selectors.keep(key, self._new_selector())
        self.select: Callable[[], Any] = self.selector.get
        if own is not None and KernelRegistry.get().get_impl(own.name) is not own.impl:
            self.select = lambda: own  # It is the caller's own, and not a registered one.
        self.ready = None, None
        return self

    def fixed_request(self) -> Hashable:
        """What the problem asks of selection, apart from its `size_class`."""
        assert self.problem is not None
        op, problem = self.op, self.problem
        sizes = [(name, name in op.varying or name in op.bounds or size) for name, size in problem.shape.items()]
        names = problem.signature.text, problem.kernel and problem.kernel.name, repr(problem.expected_kernel_name)
        return *names, problem.features, *sizes, *problem.options.items(), *problem.limits.items()

    def size_class(self) -> tuple[int, ...]:
        """The powers of two to which the varying sizes round up."""
        assert self.problem is not None
        return tuple([n and (n - 1).bit_length() for name, n in self.problem.shape.items() if name in self.op.varying])

    def _new_selector(self) -> tuple[Selector, ShapeClass]:
        assert self.problem is not None
        op, problem = self.op, self.problem
        fixed = None if problem.kernel is None else problem.kernel.name
        shape_class = op.shape_class(problem.shape, problem.options)
        selector = Selector(
            op.family,
            op.mode,
            problem.signature,
            device=self.device,
            features=problem.features,
            traits=None if fixed else problem.traits,
            solution=self.call.solution,
            override=self.call.override,
            expected_kernel_name=problem.expected_kernel_name,
            prepare=load_builtin_kernels,
            shape=shape_class,
            kernel=fixed,
        )
        return selector, shape_class

    def bound_parts(self) -> tuple[Any, ...]:
        """All that may differ between the launches of one kernel for calls with one key."""
        assert self.problem is not None
        return self.call, self.problem.keywords, self.problem.around

    def launcher(self, kernel: SelectedKernel) -> Launch:
        """What to call with the operands: the kernel with its constants, in a profiling scope if one is wanted."""
        known, launch = self.ready
        around = self.problem and self.problem.around
        if known is not kernel or launch is None:
            launch = functools.partial(around, self._bind(kernel)) if around else self._bind(kernel)
            self.ready = kernel, launch
        if not instrumentation.active and self.package.kernel_scope is kernel_scope:
            return launch
        if around:
            return functools.partial(around, functools.partial(self._observed, kernel, self._bind(kernel)))
        return functools.partial(self._observed, kernel, launch)

    def _bind(self, kernel: SelectedKernel) -> Launch:
        assert self.problem is not None
        op, features, constants = self.op, kernel.spec.features, dict[str, Any]()
        for name, static in op.statics.items():
            if static.keyword is not None:
                value = getattr(self.call, name)
                if static.feature is None or (value and static.feature in features):
                    constants[static.keyword or name] = value
        constants |= self.problem.keywords
        launch: Launch
        if "adapt" in op.hooks:
            launch = op.hooks["adapt"](kernel, self.call, constants)
        else:
            launch = functools.partial(kernel.impl, **constants) if constants else kernel.impl
        if op.kernel_allocates and self.has_out and "out" not in features:
            return lambda *args, out, **keywords: launch(*args, **keywords)
        return launch

    def _observed(self, kernel: SelectedKernel, launch: Launch, /, *args: Any, **keywords: Any) -> Any:
        assert self.problem is not None
        sizes = {**self.problem.shape, **self.problem.bounds(keywords)} if self.problem.bounds else self.problem.shape
        op, shape = self.op, CallShape(sizes, self.problem.signature, self.shape_class)
        with self.package.kernel_scope(op.family, op.mode, self.dtype, kernel_name=kernel.name, **shape):
            result = launch(*args, **keywords)
        ShapeCapture.get().record(op.family, op.mode, kernel.name, self.dtype, shape)
        return result

    def falls_back(self, kernel: SelectedKernel, error: Exception) -> bool:
        """Whether another kernel takes over from one that could not be loaded or built."""
        if self.problem is None or self.problem.kernel is not None:
            return False
        if isinstance(error, LibraryUnavailableError):  # That has taken the library's kernels out of the running.
            return bool(self.select().name != kernel.name)
        return is_build_error(error) and self.selector.fall_back(kernel.name, describe_build_error(error))

    def can_do_without_kernel(self) -> bool:
        """Whether the op has a hook for that, and no call, scope, variable or configuration file asks for a kernel."""
        assert self.problem is not None
        op = self.op
        if "when_no_kernel" not in op.hooks or self.call.override or self.call.solution:
            return False
        return (
            explain(op.family, op.mode, self.problem.signature, platform=platform_for_device(self.device)).override
            is None
        )

    def deliver(self, result: Any, out: torch.Tensor | None, target: torch.Tensor | None) -> Any:
        """What a kernel returned, in the op's shapes and in `out`, which the kernel was offered as `target`."""
        if out is None and isinstance(result, torch.Tensor):
            (only,) = self.layouts.values()
            return result.reshape(*only.shape or [()])  # Sizes are parsed faster than a tuple.
        results = [result] if isinstance(result, torch.Tensor) else list(result)
        for index, (name, layout) in enumerate(self.layouts.items()):
            if name == "out" and out is not None:
                if results[index] is target:
                    mark_written(out)
                else:
                    out.detach().copy_(results[index].reshape(layout.shape))
                results[index] = out
            elif results[index].shape != layout.shape:
                results[index] = results[index].reshape(layout.shape)
        return returned(results)


def returned(results: Sequence[torch.Tensor]) -> Any:
    """An op gives None, one tensor or a tuple."""
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def _views(op: Declaration, checked: Checked, problem: Problem) -> dict[str, Any]:
    """The shape or the conversion of each tensor that a kernel cannot get as it is."""
    values, views = vars(checked.call), dict[str, Any]()
    for name, each in op.arguments.items() if problem.views or len(getattr(checked.sizes, "leading", "1")) != 1 else ():
        present = checked.layouts.get(name) if isinstance(each, Result) else values[name]
        if present is None:
            continue
        view = problem.views.get(name)
        if view is None and isinstance(each, Input | Result):
            if each.like is not None and not callable(views.get(each.like)):
                view = views.get(each.like)
            elif each.axes is not None:
                view = flattened(each.axes, checked.sizes)
        must_detach = getattr(values.get(name), "requires_grad", False)  # which viewing does
        if view is not None and (callable(view) or view != present.shape or must_detach):
            views[name] = view
    return views


def _viewer(view: Any, tensor: Any, is_written: bool) -> Callable[[Any], Any] | None:
    if view is None or callable(view):
        return view  # type: ignore[no-any-return]
    # `view` is the quicker, and never gives a copy for a kernel to write into. Sizes are parsed faster than a tuple.
    is_view = is_written or tensor is None or tensor.is_contiguous() or _splits_last_axis(tensor.shape, view)
    reshape = methodcaller("view" if is_view else "reshape", *(view or [()]))
    return (lambda x: reshape(x.detach())) if tensor is not None and tensor.requires_grad else reshape


def _splits_last_axis(shape: tuple[int, ...], view: tuple[int, ...]) -> bool:
    """That is a view at any strides."""
    return len(view) > len(shape) > 0 and view[: len(shape) - 1] == shape[:-1]


def _suits(op: Declaration, name: str, values: Values, views: dict[str, Any]) -> bool:
    out, declared = values[name], op.outputs[name]
    assert isinstance(declared, Output)
    if any(out is values[twin] and views.get(twin) != views.get(name) for twin in declared.may_be):
        return False
    if out.is_contiguous() or (
        declared.suits is None and (name not in views or _splits_last_axis(out.shape, views[name]))
    ):
        return True
    try:
        out = out.view(views[name]) if name in views else out
    except RuntimeError:  # No one stride steps through its rows.
        return False
    return declared.suits is None or declared.suits(out)


def _allocator(layout: Layout | None, first: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor | None]:
    """A function of the call's first input. `empty_like` is the quickest way, where it gives the same."""
    if layout is None:
        return lambda first: None
    if layout.new is not None:
        return layout.new
    if layout.shape == first.shape and layout.dtype == first.dtype:
        return _contiguous_like
    return methodcaller("new_empty", *(layout.shape or [()]), dtype=layout.dtype)


_contiguous_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)
