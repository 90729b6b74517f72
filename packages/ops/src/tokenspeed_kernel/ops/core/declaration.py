"""What an op takes and returns, and the checks that follow from that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tokenspeed_kernel.ops.core.arguments import (
    Argument,
    Call,
    Dynamic,
    Input,
    Layout,
    Output,
    Problem,
    Result,
    Scalar,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.shapes import check_shape, layout_of, measure
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable
from tokenspeed_kernel.selection import SelectedKernel, ShapeClass

Hook = TypeVar("Hook", bound=Callable[..., Any])
Values = dict[str, Any]
"""A call's arguments by name."""


class Checked(NamedTuple):
    call: Call
    sizes: Sizes
    layouts: dict[str, Layout]
    """Of the results that this call has."""


class Declaration:
    """The op "family.mode". Its keyword arguments, in order, are those of a call, before `override` and `solution`.

    - `name` is the public function's, if it is not the mode.
    - `varying` are the recorded sizes that change from step to step, which tuning rounds up to a power of two.
      `bounds` are those that tuning ignores.
    - `keyed` are the inputs whose shapes tell most calls apart, by default the first.
    - `context` gives whatever else a plan depends on, on each call. It gets the arguments that its parameters name.
    - `positional` are the arguments that kernels get by position.
    - With `kernel_allocates`, kernels return the results. They get only `out`, if it is given and they declare it.
    - While `checks_values()` is true, each call goes through the `check_values` hook.
    """

    def __init__(
        self,
        id: str,
        /,
        *,
        name: str | None = None,
        varying: Sequence[str] = ("M",),
        bounds: Sequence[str] = (),
        keyed: Sequence[str] = (),
        context: Callable[..., Hashable] | None = None,
        positional: Sequence[str] = (),
        kernel_allocates: bool = False,
        checks_values: Callable[[], bool] | None = None,
        **arguments: Argument,
    ) -> None:
        self.id, self.arguments = id, arguments
        self.family, self.mode = id.split(".")
        self.name, self.varying, self.bounds = name or self.mode, varying, bounds
        self.positional, self.kernel_allocates, self.checks_values = positional, kernel_allocates, checks_values
        self.context, self.context_parameters = context, list(inspect.signature(context).parameters) if context else []
        self.inputs = {name: each for name, each in arguments.items() if isinstance(each, Input)}
        self.results = {name: each for name, each in arguments.items() if isinstance(each, Result)}
        self.outputs = {name: each for name, each in arguments.items() if isinstance(each, Output)}
        self.statics = {name: each for name, each in arguments.items() if isinstance(each, Static)}
        self.scalars = [name for name, each in arguments.items() if isinstance(each, Scalar)]
        self.required = [name for name, each in self.inputs.items() if not each.optional]
        self.keyed = keyed or self.required[:1]
        self.keyed_values = [name for name, each in self.statics.items() if each.key]
        self.parameters = [name for name, each in arguments.items() if type(each) is not Result]
        self.parameters += "override", "solution"
        self.operands = [
            name
            for name, each in arguments.items()
            if each.keyword is not None
            and (isinstance(each, Input | Dynamic | Output) or (isinstance(each, Result) and not kernel_allocates))
        ]
        """What a kernel gets anew on each call."""
        self._may_be_none = [name for name in (*self.inputs, *self.outputs) if name not in self.required]
        self.hooks: dict[str, Callable[..., Any]] = {}

    def check(self, hook: Hook) -> Hook:
        """`hook(call, sizes)` raises for what the declaration cannot express. It may add to both, and set defaults.

        It also runs on the fake tensors of `torch.compile`, so it must not branch on a size that varies.
        """
        return self.hooks.setdefault("check", hook)  # type: ignore[return-value]

    def describe(self, hook: Callable[[Call, Sizes], Problem | None]) -> Callable[[Call, Sizes], Problem | None]:
        """It runs at most once for each combination of layouts and static values, and not if a named axis is empty.

        It reads no tensor's contents. None stands for a call that needs no kernel. Like `check`, it also runs on the
        symbols of `resizing`, so it has no side effects.
        """
        return self.hooks.setdefault("describe", hook)

    def when_empty(self, hook: Hook) -> Hook:
        """`hook(call, *results)` fills the new results of a call that needs no kernel."""
        return self.hooks.setdefault("when_empty", hook)  # type: ignore[return-value]

    def when_no_kernel(self, hook: Hook) -> Hook:
        """`hook(call, *results)` fills the new results if no kernel fits, in place of a `NoKernelFoundError`.

        The error stays if the call names a kernel or a solution, or if an override is in force.
        """
        return self.hooks.setdefault("when_no_kernel", hook)  # type: ignore[return-value]

    def adapt(
        self, hook: Callable[[SelectedKernel, Call, dict[str, Any]], Callable[..., Any]]
    ) -> Callable[..., Callable[..., Any]]:
        """`hook(kernel, call, constants)` gives what is called with the operands. `call` has no tensors or views.

        By default that is `functools.partial(kernel.impl, **constants)`.
        """
        return self.hooks.setdefault("adapt", hook)

    def check_values(self, hook: Hook) -> Hook:
        """`hook(call)` may read the tensors' contents."""
        return self.hooks.setdefault("check_values", hook)  # type: ignore[return-value]

    def check_types(self, values: Mapping[str, Any]) -> None:
        optional = {name: values[name] for name in self._may_be_none}
        optional |= {name: values[name] for name in self.scalars if isinstance(values[name], torch.Tensor)}
        check_tensors(self.name, {name: values[name] for name in self.required}, optional)

    def checked(
        self, values: Mapping[str, Any], *, traced: bool = False, check: Callable[[Call, Sizes], None] | None = None
    ) -> Checked:
        """Raise for a bad call. In a `traced` one the static values have been checked, and may be symbolic.

        `check` runs in place of the op's hook.
        """
        op, values = self.name, dict(values)
        self.check_types(values)
        sizes = measure(op, self.inputs, values)
        for name, static in () if traced else self.statics.items():
            if static.check is not None:
                values[name] = static.check(op, name, values[name])
        call, layouts = Call(**values, traced=traced), {}
        if check := check or self.hooks.get("check"):
            check(call, sizes)
        for name, result in self.results.items():
            given = values.get(name)
            if result.exists(values):
                layouts[name] = layout = layout_of(result, call, sizes)
                if given is not None:
                    if given.dtype != layout.dtype:
                        raise ValueError(f"{op}: {name} must be {layout.dtype}, got {given.dtype}")
                    check_shape(op, name, given, layout.shape)
            elif given is not None:
                raise ValueError(f"{op}: {name} receives nothing here, since it needs a {result.given}")
        for name, shown in self.written(values).items():
            check_writable(op, shown, values[name])
        return Checked(call, sizes, layouts)

    def problem_of(self, checked: Checked, context: Hashable) -> Problem | None:
        checked.call.context = context
        return None if 0 in vars(checked.sizes).values() else self.hooks["describe"](checked.call, checked.sizes)

    def written(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The arguments that a call writes, each with the name under which the caller passed it."""
        found = {
            name: each.default if each.default and values[name] is values[each.default] else name
            for name, each in self.outputs.items()
            if values[name] is not None
        }
        return found | {name: name for name, each in self.inputs.items() if each.written and values[name] is not None}

    def tensor_names(self, values: Mapping[str, Any]) -> list[str]:
        """Of a call's tensors, less the outputs that are one of their `may_be`."""
        names = list(self.required)
        for name, each in self.arguments.items():
            if name not in names and isinstance(each, Input | Scalar | Output):
                value, twins = values[name], getattr(each, "may_be", ())
                if isinstance(value, torch.Tensor) and not any(value is values[twin] for twin in twins):
                    names.append(name)
        return names

    def shape_class(self, shape: Mapping[str, int], options: Mapping[str, object]) -> ShapeClass:
        """The calls that share a tuned choice with this one."""
        batch = {name: size for name, size in shape.items() if name in self.varying}
        fixed = {name: size for name, size in shape.items() if name not in batch and name not in self.bounds}
        return ShapeClass(batch, fixed, options)
