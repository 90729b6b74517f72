"""An op: one declaration, from which its checks, caches, outputs, tuning key and `torch.compile` support follow.

A call finds its plan at the first of three levels that has one:

1. `recent` compares the tensors' layouts in C++, which is quicker than reading them for a key.
2. `plans` has every plan by its exact layouts.
3. One of the `resizers` builds it, if the call differs from earlier ones only in its lengths.

Otherwise a new plan is checked and described. It shares the `Selector` of its shape class.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch

from tokenspeed_kernel.ops.core import codegen
from tokenspeed_kernel.ops.core.arguments import Call, Problem
from tokenspeed_kernel.ops.core.cache import PlanCache
from tokenspeed_kernel.ops.core.compile import functional
from tokenspeed_kernel.ops.core.declaration import Declaration, Values
from tokenspeed_kernel.ops.core.plain import are_plain, made_plain
from tokenspeed_kernel.ops.core.plan import Plan, returned
from tokenspeed_kernel.ops.core.resizing import Resizers, Tensors
from tokenspeed_kernel.ops.internals import layout_check, torch_shortcuts

Returned = TypeVar("Returned")
Trace = Callable[[Values], Any]

_MOST_LAYOUTS = 8

_declared: dict[str, Op[Any]] = {}


class Op(Declaration, Generic[Returned]):
    """`call` takes the declared arguments in order, and returns the results that exist. `run` is its eager half.

    `trace` is given the op, registers it with torch, and returns what stands in for `run` under `torch.compile`.
    """

    call: Callable[..., Returned]
    run: Callable[..., Returned]

    def __init__(self, id: str, /, *, trace: Callable[[Op[Any]], Trace] = functional, **declaration: Any) -> None:
        super().__init__(id, **declaration)
        self.recent: PlanCache[tuple[tuple[Callable[..., bool], Plan], ...]] = PlanCache()
        self.plans: PlanCache[Plan] = PlanCache()
        self.resizers = Resizers()
        self._varying_parts = len(self.keyed) + len(self.keyed_values)  # of a key, which starts with them
        self.call, self.run, self.source = codegen.generate(
            self,
            recent_=self.recent,
            prepare_=self._prepare,
            fill_=self._fill,
            trace_=trace(self),
            check_values_=self._check_values,
        )
        _declared[self.name] = self

    def problem(self, *, context: Hashable = None, **arguments: Any) -> Problem:
        """What a call asks of selection. Meta tensors do, and arguments default as in the public function."""
        public = getattr(importlib.import_module(f"tokenspeed_kernel.ops.{self.family}"), self.name, self.call)
        defaults = {name: each.default for name, each in inspect.signature(public).parameters.items()}
        values = {name: defaults.get(name) for name in self.parameters} | arguments
        values = {name: None if value is inspect.Parameter.empty else value for name, value in values.items()}
        for name, each in self.outputs.items():
            if each.default and values[name] is None and (each.when is None or values[each.when]):
                values[name] = values[each.default]
        if (problem := self.problem_of(self.checked(values), context)) is None:
            raise ValueError(f"{self.name}: a call with an empty axis runs no kernel")
        return problem

    def forget_plans(self) -> None:
        self.recent.clear()
        self.plans.clear()
        self.resizers.forget()

    def _prepare(self, plan: Plan | None, key: Hashable, tensors: Tensors, values: Values) -> tuple[Plan | None, Any]:
        """For a call that the generated code cannot launch at once: its plan, or else None and its result."""
        if plan is None or not all(map(codegen.data_ptr, tensors)):
            if not are_plain(*tensors):
                return None, self.run(**self._made_plain(values))
            plan = self._find(key, tensors, values)
        if plan.problem is None:
            if self.checks_values is not None and self.checks_values():
                self._check_values(values)
            return None, self._fill(plan, values, "when_empty")
        overlapped = plan.overlaps.among(tensors) if plan.written else ()
        if not (overlapped or plan.unsuited):
            return plan, None
        # Every input is read before anything is written, so the kernel works on copies.
        copies = {name: values[name].detach().clone() for name in overlapped}
        spares = {name: values[name].new_empty(values[name].shape) for name in plan.unsuited}
        results: Any = self.run(**values | copies | spares)
        for name, spare in spares.items():
            values[name].detach().copy_(spare)
        pairs = zip(plan.layouts, results if isinstance(results, tuple) else [results], strict=False)
        return None, returned([values[name] if name in spares else result for name, result in pairs])

    def _made_plain(self, values: Values) -> Values:
        written = self.written(values)
        values = values | {name: None for name, shown in written.items() if shown != name}
        tensors = {name: values[name] for name in (*self.inputs, *self.scalars, *self.outputs)}
        return values | made_plain(self.name, tensors, written.values())

    def _find(self, key: Any, tensors: Tensors, values: Values) -> Plan:
        try:
            layouts = tuple([(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors])
            plan = self.plans.get(exact := (key, layouts))
        except (AttributeError, TypeError):  # The checks name the argument at fault.
            key = None
        if key is None:
            return self._new_plan(values)[0]
        if plan is None:
            kind = key[self._varying_parts :], layouts[0][0][-1:]  # The last axis keeps the resizers to try few.
            for resize in self.resizers.get(kind, ()):
                if plan := resize(layouts, tensors, values):
                    return self.plans.keep(exact, plan)
            plan, context = self._new_plan(values)
            if plan.problem is not None:
                self.resizers.learn(kind, plan, layouts, tensors, values, context)
            return self.plans.keep(exact, plan)
        if plan.problem is not None and not plan.unsuited and torch_shortcuts("cpu") is not None:
            known = self.recent.get(key, ())
            if len(known) < _MOST_LAYOUTS and all(map(codegen.data_ptr, tensors)):
                self.recent.keep(key, (*known, (_fits(tensors), plan)))
        return plan

    def _new_plan(self, values: Values) -> tuple[Plan, Hashable]:
        """With the call's context."""
        checked = self.checked(values)
        context = self.context and self.context(*[values[name] for name in self.context_parameters])
        plan = Plan(self, checked, self.problem_of(checked, context))
        return plan.choose() if plan.problem else plan, context

    def _fill(self, plan: Plan, values: Values, hook: str) -> Any:
        """The results of a call that runs no kernel, from the hook of this name if the op has it."""
        first, fill = values[self.required[0]], self.hooks.get(hook)
        given = [values.get(name) for name in plan.layouts]
        pairs = zip(given, plan.layouts.values(), strict=True)
        results = [layout.allocate(first) if out is None or fill else out for out, layout in pairs]
        if fill:
            fill(Call(**values | vars(plan.call)), *results)
            for index, out in enumerate(given):
                if out is not None:
                    out.detach().copy_(results[index])
                    results[index] = out
        return returned(results)

    def _check_values(self, values: Values) -> None:
        self.hooks["check_values"](self.checked(values).call)


def _fits(tensors: Tensors) -> Callable[..., bool]:
    """Passes tensors of the same types, dispatch keys and layouts, and so no wrapper in place of a plain tensor."""
    first: dict[int, int] = {}
    places = [first.setdefault(id(x), index) for index, x in enumerate(tensors)]
    if len(first) == len(tensors):
        return layout_check(tensors)
    # torch's check takes no tensor twice.
    check, distinct = layout_check([tensors[index] for index in first.values()]), itemgetter(*first.values(), 0)
    twins = [(index, place) for index, place in enumerate(places) if index != place]

    def fits(*given: torch.Tensor) -> bool:
        for index, place in twins:
            if given[index] is not given[place]:
                return False
        return check(*distinct(given)[:-1])

    return fits


def declared_ops() -> dict[str, Op[Any]]:
    """Every built-in op, by its Python name."""
    root = importlib.import_module("tokenspeed_kernel")
    for name in root.__all__:
        getattr(root, name)
    return _declared
