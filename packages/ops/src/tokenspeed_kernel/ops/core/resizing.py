"""Plans for new lengths, without planning again.

A fresh plan is made once more, with symbols for the sizes and strides that have differed between the calls of its
problem or, at the first, for those that probably will. That gives a resizer: straight-line code that tests every answer
on which the plan depended, and then builds the parts that hold a length. Any call that fails a test, and so every bad
one, is left to a fresh plan.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch

from tokenspeed_kernel.ops.core.aliasing import Overlaps
from tokenspeed_kernel.ops.core.arguments import Call, Sizes
from tokenspeed_kernel.ops.core.cache import PlanCache
from tokenspeed_kernel.ops.core.declaration import Declaration, Values
from tokenspeed_kernel.ops.core.plan import Plan
from tokenspeed_kernel.ops.core.symbols import Guards, Length, Outline, Shape, Symbol

Tensors = Sequence[torch.Tensor]
Layouts = tuple[Any, ...]
"""Each tensor's shape, strides, dtype, device and `requires_grad`."""
Resizer = Callable[[Layouts, Tensors, Values], Plan | None]

_MOST_TRACES = 16  # of one problem
_MOST_RESIZERS = 32  # that a call tries

_RESIZER = """\
def resize(layouts, tensors, values):
    try:
{lengths}
        if not ({guards}):
            return None
    except Exception:
        return None
{parts}
    size_class = ({size_class})
    known = classes.get(size_class)
    if known is None:
        classes[size_class] = {plan}.choose()
    else:
        {plan}.selector = known.selector
        {plan}.shape_class = known.shape_class
        {plan}.select = known.select
        {plan}.ready = {ready}
    return {plan}
"""


class Resizers(PlanCache[tuple[Resizer, ...]]):
    """An op's, by what its calls can look up before they have a plan. The newest come first."""

    def __init__(self) -> None:
        self._seen: PlanCache[tuple[Layouts, ...]] = PlanCache()
        self._misguessed: PlanCache[None] = PlanCache()  # If a length is a trait, each call is its problem's first.

    def learn(
        self, kind: Hashable, plan: Plan, layouts: Layouts, tensors: Tensors, values: Values, context: Any
    ) -> None:
        """Take note of a fresh plan that has a problem."""
        problem = kind, plan.fixed_request(), *[(len(shape), *rest) for shape, _, *rest in layouts]
        seen, resizers = (*self._seen.get(problem, ()), layouts), self.get(kind, ())
        if len(seen) > _MOST_TRACES or len(resizers) >= _MOST_RESIZERS:
            return
        self._seen.keep(problem, seen)
        if is_guess := len(seen) == 1:
            if kind in self._misguessed:
                return
            seen = _with_other_rows(plan, layouts), layouts
        if resizer := _traced(plan, seen, tensors, values, context):
            self.keep(kind, (resizer, *resizers))
        elif is_guess:
            self._misguessed.keep(kind, None)

    def forget(self) -> None:
        for cache in self, self._seen, self._misguessed:
            cache.clear()


def _with_other_rows(plan: Plan, layouts: Layouts) -> Layouts:
    """A guess at what varies: the first tensor's rows, in each that starts alike. They only have to differ."""
    assert plan.problem is not None
    leading = layouts[0][0][:-1]
    if leading.numel() not in [plan.problem.shape.get(name) for name in plan.op.varying]:
        leading = leading[:1]

    def negated(numbers: Sequence[int], count: int) -> list[int]:
        return [-number if axis < count else number for axis, number in enumerate(numbers)]

    counts = [len(leading) if shape[: len(leading)] == leading else 0 for shape, *_ in layouts]
    return tuple((negated(x[0], n), negated(x[1], n - 1)) for x, n in zip(layouts, counts, strict=True))


def _traced(plan: Plan, seen: Sequence[Layouts], tensors: Tensors, values: Values, context: Any) -> Resizer | None:
    """None if the op does something with a length that cannot be recorded. The last of `seen` is the plan's own."""
    trace = _Trace(plan.op)
    guards = weakref.ref(trace.guards)
    try:
        source = trace.source(seen, tensors, values, context)
    except Exception:
        return None
    names: Values = {**trace.names, "classes": {plan.size_class(): plan}}
    del trace
    if guards() is not None:  # A symbol lives on, in an object that could not be rebuilt or in the op's own state.
        return None
    exec(compile(source, f"<tskernel resizer of {plan.op.id}>", "exec"), names)
    resizer: Resizer = names["resize"]
    return resizer


class _Trace:
    """One planning with symbols. `names` are the globals of its source."""

    def __init__(self, op: Declaration) -> None:
        self.op, self.guards, self.names = op, Guards(), dict[str, Any]()
        self._lengths: dict[tuple[int, ...], Length] = {}  # by their values in the calls seen
        self._readings: list[str] = []
        self._statements: list[str] = []
        self._variables: dict[int, str] = {}  # by the id of what they hold

    def source(self, seen: Sequence[Layouts], tensors: Tensors, values: Values, context: Any) -> str:
        op = self.op
        checked = op.checked(self._outlined(seen, tensors, values), check=self._check)
        plan = Plan(op, checked, op.problem_of(checked, context))
        assert plan.problem is not None
        hash(plan.fixed_request())  # It raises if there is a length in it.
        variable = self._source(plan)
        sizes = [self._source(size) for name, size in plan.problem.shape.items() if name in op.varying]
        keeps_launch = self._rebuilt(plan.bound_parts()) is None
        return _RESIZER.format(
            lengths="\n".join(f"        {line}" for line in self._readings),
            guards=" and ".join(self.guards),
            parts="\n".join(f"    {line}" for line in self._statements),
            size_class="".join(f"{size} and ({size} - 1).bit_length(), " for size in sizes),
            plan=variable,
            ready="known.ready" if keeps_launch else "None, None",
        )

    def _outlined(self, seen: Sequence[Layouts], tensors: Tensors, values: Values) -> Values:
        """The values, with an outline for each tensor whose layout has varied."""
        layouts, stand_ins = [], dict[int, Any]()
        twins, places = [], dict[int, int]()
        for place, tensor in enumerate(tensors):
            sizes, strides = (tuple(self._numbers(seen, place, part)) for part in (0, 1))
            layouts.append((sizes, strides, *seen[-1][place][2:]))
            if (first := places.setdefault(id(tensor), place)) != place:
                twins.append(f"tensors[{place}] is tensors[{first}]")
            elif Length in map(type, sizes + strides):
                stand_ins[id(tensor)] = Outline(self.guards, f"tensors[{place}]", tensor, sizes, strides)
        self.guards |= dict.fromkeys([f"layouts == {self._source(tuple(layouts))}", *twins])
        return {name: stand_ins.get(id(value), value) for name, value in values.items()}

    def _numbers(self, seen: Sequence[Layouts], place: int, part: int) -> Iterator[Any]:
        """A tensor's sizes or strides. Those that have always been equal to each other get one symbol."""
        for axis, history in enumerate(zip(*[layouts[place][part] for layouts in seen], strict=True)):
            if len(set(history)) > 1 and history not in self._lengths:
                name = f"n{len(self._lengths)}"
                self._lengths[history] = Length(self.guards, name, history[-1])
                self._readings.append(f"{name} = layouts[{place}][{part}][{axis}]")
            yield self._lengths.get(history, history[-1])

    def _check(self, call: Call, sizes: Sizes) -> None:
        """The op's hook. No symbol can stand for a value with a `key`, so given one the hook runs on each resize."""
        op, given = self.op, dict(vars(call))
        hook: Callable[[Call, Sizes], None] = op.hooks.get("check", lambda call, sizes: None)
        symbols = {name: Symbol(self.guards, f"{name}_") for name in op.keyed_values if given[name] is not None}
        for name in op.keyed_values:
            check = self._source(op.statics[name].check or (lambda op, name, value: value))
            self.guards.hold(
                f"({name}_ := {check}({op.name!r}, {name!r}, values[{name!r}])) is None", name not in symbols
            )
        if not symbols:
            hook(call, sizes)
            return
        measured, earlier = dict(vars(sizes)), dict(self.guards)
        hook(call, sizes)
        self.guards.clear()
        self.guards |= earlier
        statics = {name: given[name] for name in (*op.statics, "traced")} | symbols
        changes = {name: x for name, x in vars(call).items() if name not in given or x is not given[name]}
        arguments = ", ".join(map(self._source, (hook, statics, changes, measured, vars(sizes))))
        self.guards[f"{self._source(_leaves)}(values, {arguments})"] = None
        vars(call).update(symbols | changes)

    def _source(self, value: Any) -> str:
        """An expression for a value in the call that is resized for."""
        return self._rebuilt(value) or self._constant(value)

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool, str):
            return repr(value)
        self.names[name := f"c{id(value)}"] = value
        return name

    def _rebuilt(self, value: Any) -> str | None:
        """An expression that builds a value anew, or None if all plans can share it."""
        kind = type(value)
        if kind in (Length, Symbol):
            return str(value.source)
        if kind in (Plan, Overlaps) or (kind in (set, PlanCache) and not value):
            return self._variable(value)
        if not (taken_apart := _taken_apart(value)):
            return None
        build, parts = taken_apart
        rebuilt = [self._rebuilt(part) for part in parts]
        if not any(rebuilt):
            return None
        sources = [source or self._constant(part) for source, part in zip(rebuilt, parts, strict=True)]
        if build is dict:
            return f"{{{', '.join(map('{}: {}'.format, sources[::2], sources[1::2]))}}}"
        listed = "".join(f"{source}, " for source in sources)
        return f"[{listed}]" if build is list else f"{'' if build is tuple else self._constant(build)}({listed})"

    def _variable(self, state: Any) -> str:
        """For what calls change, which no two plans may share: the plan itself, its overlaps and its empty caches."""
        if id(state) not in self._variables:
            self._variables[id(state)] = name = f"v{len(self._variables)}"
            kind = self._constant(type(state))
            if isinstance(state, Plan | Overlaps):
                self._statements.append(f"{name} = {self._constant(object.__new__)}({kind})")
                for attribute, value in vars(state).items():
                    self._statements.append(f"{name}.{attribute} = {self._source(value)}")
            else:
                self._statements.append(f"{name} = {kind}()")
        return self._variables[id(state)]


def _taken_apart(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """A function, and the arguments from which it builds a value. `tuple`, `list` and `dict` mean displays."""
    kind = type(value)
    if kind in (tuple, list):
        return kind, value
    if kind is dict:
        return dict, [part for item in value.items() for part in item]
    if kind is Shape:
        return torch.Size, [tuple(value)]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__, [kind, tuple(value)]
    if kind is SimpleNamespace:
        return _namespace, [vars(value)]
    if kind is methodcaller:
        return value.__reduce__()  # type: ignore[no-any-return]
    if kind is partial:
        return _partial, [value.func, value.args, value.keywords]
    if kind is FunctionType and value.__closure__ and not value.__kwdefaults__:
        cells = [cell.cell_contents for cell in value.__closure__]
        return partial(_function, value.__code__, value.__globals__), [value.__defaults__, *cells]
    return None


def _namespace(attributes: Values) -> SimpleNamespace:
    return SimpleNamespace(**attributes)


def _partial(function: Callable[..., Any], args: Sequence[Any], keywords: Values) -> Callable[..., Any]:
    return partial(function, *args, **keywords)


def _function(code: Any, names: Values, defaults: tuple[Any, ...] | None, *cells: Any) -> Callable[..., Any]:
    return FunctionType(code, names, None, defaults, tuple(map(CellType, cells)))


def _leaves(
    values: Values,
    hook: Callable[[Call, Sizes], None],
    statics: Values,
    changes: Values,
    measured: Values,
    sizes: Values,
) -> bool:
    """Whether a check hook makes these changes to the call, and leaves these sizes."""
    values = values | statics
    call, found = Call(**values), Sizes(**measured)
    hook(call, found)
    return vars(call) == values | changes and vars(found) == sizes
