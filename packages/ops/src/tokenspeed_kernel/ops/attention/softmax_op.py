"""What the five softmax attention ops share, from the caller's arguments to a running kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from operator import itemgetter
from typing import Any, ClassVar

import attrs
import torch

from tokenspeed_kernel.ops.attention import checks, debug, formats, options, traits
from tokenspeed_kernel.ops.attention.checks import Call, Layouts, Sizes
from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.recent import RecentPlans
from tokenspeed_kernel.ops.tensors import check_tensors, fresh_copy, is_capturing, may_overlap
from tokenspeed_kernel.selection import SelectedKernel

Result = Any
"""`out`, or `(out, lse)` with `return_lse`."""


@attrs.frozen
class _Plan:
    dispatcher: Dispatcher | None  # None if no query can see a key
    value_dim: int
    out_dtype: torch.dtype


class SoftmaxOp(ABC):
    """One op. A subclass describes its arguments, and this class checks and dispatches them."""

    mode: ClassVar[str]
    operands: ClassVar[Layouts]
    """Queries, keys and values."""
    indices: ClassVar[Layouts]
    """The int32 tensors."""
    counts: ClassVar[tuple[str, ...]]
    """The integers."""
    withheld: ClassVar[tuple[str, ...]] = ()
    """Arguments that kernels do not get. A tensor among them may be None."""
    scales: ClassVar[tuple[str, ...]] = ("q_scale", "k_scale", "v_scale")
    has_default_softmax_scale: ClassVar[bool] = True

    def __init__(self) -> None:
        self.plans: PlanCache[_Plan] = PlanCache()
        self._recent: RecentPlans[_Plan] = RecentPlans()
        self._tensors = itemgetter(*self.operands, *[name for name in self.indices if name not in self.withheld])
        self._layouts = {**self.operands, **self.indices, "sinks": ("num_q_heads",)}
        self._keys = formats.ROLES[self.mode][1]
        self._vectors = [name for name, axes in self.indices.items() if len(axes) == 1 and name not in self.withheld]

    @abstractmethod
    def form(self, call: Call) -> Hashable:
        """All that the checks and traits read of the op's own arguments, spelt out because it runs on every call.

        A batch size, length or table width enters only as a comparison: with its twin, and with zero.
        """

    def hint(self, call: Call) -> Hashable:
        """For `RecentPlans`: the shapes that vary, and what `form` reads apart from the tensors that kernels get."""
        return None

    @abstractmethod
    def traits(self, call: Call, sizes: Sizes) -> dict[str, object]: ...

    @abstractmethod
    def shape(self, call: Call, sizes: Sizes) -> dict[str, int]:
        """The shape to record, in the terms of the op's definition."""

    @abstractmethod
    def check_contents(self, call: Call) -> None:
        """The checks of the debug switch."""

    def check_sizes(self, call: Call, sizes: Sizes) -> None:
        """Whatever the layouts cannot express."""
        checks.check_heads(self.mode, sizes["num_q_heads"], sizes["num_kv_heads"])

    def value_dim(self, call: Call) -> int:
        size: int = call[formats.ROLES[self.mode][-1]].shape[-1]
        return size

    def check_tensors(self, call: Call) -> Sizes:
        op = self.mode
        optional = {name: call[name] for name in self._layouts if name == "sinks" or name in self.withheld}
        check_tensors(op, {name: call[name] for name in self._layouts if name not in optional}, optional)
        sizes = checks.measure(op, call, self._layouts)
        checks.check_dtypes(op, call)
        checks.check_sinks(op, call["sinks"])
        for name in self.indices:
            checks.check_index(op, name, call[name])
        return sizes

    def run(self, call: Call, override: str | None, solution: str | None, out: torch.Tensor | None = None) -> Result:
        """Run the op. `call` becomes the kernel's keywords."""
        op = self.mode
        for name in self.counts:
            if type(value := call[name]) is not int or value < 0:
                call[name] = options.count(op, name, value)
        window = call["window_left"] = options.window(op, call["window_left"])
        cap = call["logit_cap"] = options.cap(op, call["logit_cap"])
        return_lse = call["return_lse"] = bool(call["return_lse"])
        q, sinks = call["q"], call["sinks"]
        has_scales = not (call["q_scale"] is call["k_scale"] is call.get("v_scale") is None)
        try:
            sinks_form = sinks is None or (sinks.shape, sinks.dtype, sinks.device)
            rest = (window >= 0, cap > 0, return_lse, has_scales, sinks_form, override, solution)
            hint = self.hint(call)
            plan = None if hint is None else self._recent.find((hint, rest), self._tensors(call))
            if is_new := plan is None:
                plan = self.plans.get(key := (self.form(call), rest))
        except (AttributeError, IndexError, TypeError):
            self.check_tensors(call)  # names the argument at fault
            raise
        if plan is None:
            plan = self.plans.keep(key, self._plan(call, has_scales, override, solution))
        if is_new and hint is not None:
            self._recent.remember((hint, rest), self._tensors(call), plan)

        if call["softmax_scale"] is None and self.has_default_softmax_scale:
            call["softmax_scale"] = 1 / math.sqrt(plan.value_dim)
        else:
            call["softmax_scale"] = options.finite(op, "softmax_scale", call["softmax_scale"])
        if has_scales:
            for name in self.scales:
                if call[name] is not None:
                    call[name] = options.scale(op, name, call[name], q)
        if out is not None:
            checks.check_out(op, out, q, (*q.shape[:-1], plan.value_dim), plan.out_dtype)
        if debug.switch.get() and not is_capturing(q):
            self.check_contents(call)

        if plan.dispatcher is None:
            result = _without_keys(call, plan)
        else:
            self._lay_out(call)
            if out is not None and _can_write(out, call):
                call["out"] = out
            result = plan.dispatcher.run(_invoke, call)
        if out is None:
            return result
        if (values := result[0] if return_lse else result) is out:
            mark_written(out)
        else:
            out.detach().copy_(values)
        return (out, result[1]) if return_lse else out

    def _plan(self, call: Call, has_scales: bool, override: str | None, solution: str | None) -> _Plan:
        sizes = self.check_tensors(call)
        self.check_sizes(call, sizes)
        q, keys = call["q"], call[self._keys]
        dispatcher = None
        if all(sizes.values()):
            wanted = traits.option_traits(
                window_left=call["window_left"],
                logit_cap=call["logit_cap"],
                has_sinks=call["sinks"] is not None,
                has_scales=has_scales,
                return_lse=call["return_lse"],
            )
            dispatcher = Dispatcher(
                "attention",
                self.mode,
                formats.signature(self.mode, q.dtype, keys.dtype),
                device=q.device,
                dtype=keys.dtype,
                shape=self._recorded_shape,
                size=self._size,
                traits=self.traits(call, sizes) | wanted,
                solution=solution,
                override=override,
            )
        return _Plan(dispatcher, self.value_dim(call), formats.output_dtype(q.dtype))

    def _lay_out(self, call: Call) -> None:
        for name in self.withheld:
            del call[name]
        for name in self._vectors:
            call[name] = call[name].contiguous()
        if call["sinks"] is not None:
            call["sinks"] = call["sinks"].contiguous()
        if (table := call.get("page_table")) is not None and table.stride(1) != 1:
            call["page_table"] = fresh_copy(table)

    def _recorded_shape(self, call: Call) -> dict[str, int]:
        shape = self.shape(call, checks.measure(self.mode, dict.fromkeys(self.withheld) | call, self._layouts))
        return shape | {"window_left": call["window_left"]} if call["window_left"] >= 0 else shape

    def _size(self, call: Call) -> Hashable:
        """With the plan's key, the numbers of queries, keys and requests give the shape class."""
        return call["q"].shape[0], call[self._keys].shape[0], call[self._vectors[0]].shape[0], call["window_left"]


def _invoke(kernel: SelectedKernel, call: Call) -> Result:
    if "out" in call and "out" not in kernel.spec.features:
        call = {name: value for name, value in call.items() if name != "out"}
    return kernel.impl(**call)


def _can_write(out: torch.Tensor, call: Call) -> bool:
    return out.is_contiguous() and not any(isinstance(x, torch.Tensor) and may_overlap(out, x) for x in call.values())


def _without_keys(call: Call, plan: _Plan) -> Result:
    q, sinks = call["q"], call["sinks"]
    out = q.new_zeros((*q.shape[:-1], plan.value_dim), dtype=plan.out_dtype)
    if not call["return_lse"]:
        return out
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    return out, lse if sinks is None else lse.copy_(sinks.detach())
