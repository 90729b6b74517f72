"""The record that a kernel's preprocessor has run, which stays on `w` through copies, pickles and moves."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import attrs

from tokenspeed_kernel.ops.core.plain import are_plain
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.moe.attributes import SETTINGS, TENSORS, Attributes, attributes_of, settings_of
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.marks import Changes, Mark, changes, marks_of
from tokenspeed_kernel.ops.moe.plan import Plan
from tokenspeed_kernel.ops.moe.watch import IN_TRACE, Watch, count_all_writes
from tokenspeed_kernel.ops.moe.weights import tensors_in
from tokenspeed_kernel.ops.tensors import is_capturing

RELOAD = "load all of its tensors again in the checkpoint's layout, and call moe_process_weights"

_TARGET_KEYS = ("apply_kernel_name", "weight_dtype", "input_dtype", "internal_activation_dtype", "a2a_backend")

# A compiled graph can hold a string but not an object.
by_token: weakref.WeakValueDictionary[str, Preparation] = weakref.WeakValueDictionary()


@attrs.define(eq=False, slots=False, kw_only=True)
class Preparation:
    target: tuple[Any, ...]  # see `target_of`
    layer: Layer
    settings: tuple[Any, ...]
    marks: dict[str, Mark]  # of the checkpoint's attributes, as the preprocessor left them
    converted: Changes  # what it did to them
    supplied: tuple[str, ...]  # the optional ones that it filled in
    allocated: tuple[str, ...]  # the tensors that it put into new memory
    outlines: dict[str, str]  # the dtype and shape of every tensor
    added_tensors: tuple[str, ...]
    added_objects: dict[str, Any]
    failure: str | None  # the error that stopped it half way
    token: str = attrs.field(init=False)
    watch: Watch | None = attrs.field(init=False)  # of the tensors that last matched `marks`

    def __attrs_post_init__(self) -> None:
        self.token, self.watch = uuid.uuid4().hex, None
        by_token[self.token] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"allocated": ()} | state)
        self.__attrs_post_init__()  # a copy has its own `added_objects`

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return TENSORS[self.layer.weight_dtype]

    def check(self, op: str, plan: Plan, found: Attributes) -> None:
        """Raise unless the plan's kernel can use these weights. No tensor's values are read."""
        kernel = self.target[0]
        if self.failure is not None:
            raise ValueError(f"{op}: preparing w for {kernel} failed half way ({self.failure}); {RELOAD}")
        for key, was, wanted in zip(_TARGET_KEYS, self.target, target_of(plan), strict=True):
            if was != wanted:
                raise ValueError(
                    f"{op}: w was prepared for a plan whose {key} is {was!r}, but this call needs {wanted!r}. "
                    f"Use that plan, on a device that runs it, or {RELOAD}"
                )
        for name, was, now in zip(SETTINGS, self.settings, settings_of(found), strict=True):
            if was != now:
                raise ValueError(
                    f"{op}: w was prepared for {kernel} with {name}={was!r}, which is now {now!r}; {RELOAD}"
                )
        for name in *self.tensor_names, *self.added_tensors:
            was, now = self.outlines.get(name, "None"), describe(found.get(name))
            if was != now:
                raise ValueError(f"{op}: w.{name} was {was} when prepared for {kernel}, and is now {now}; {RELOAD}")

    def start_watching(self, w: Any) -> None:
        tensors = tensors_in(attributes_of(w), self.marks)
        if not are_plain(*tensors.values()):  # `moe_apply` refuses such tensors, but does not look at watched ones.
            self.watch = None
            return
        count_all_writes(w, tensors)
        self.watch = Watch(attributes_of(w), self.marks)

    def check_contents(self, op: str, w: Any, found: Attributes) -> None:
        """For tensors that were touched: raise if they were loaded again, and not just moved or copied."""
        tensors = tensors_in(found, self.tensor_names)
        if any(map(is_capturing, tensors.values())):
            if IN_TRACE in found:  # torch's own graphs copy their inputs, after a run that was checked.
                return
            raise RuntimeError(
                f"{op}: w's tensors were written, moved or copied since they were prepared, and cannot be checked "
                "during graph capture; call moe_process_weights(plan, w) first"
            )
        if changed := changes(self.marks, marks_of(tensors)):
            raise ValueError(
                f"{op}: w.{next(iter(changed))} has changed since w was prepared for {self.target[0]}, which reads a "
                "layout of its own; call moe_process_weights(plan, w) after loading weights"
            )
        if IN_TRACE in found:
            self.watch = Watch(found, self.marks)
        else:
            self.start_watching(w)


def target_of(plan: Plan) -> tuple[Any, ...]:
    """What a preprocessor's result may depend on."""
    return tuple(None if plan[key] == "none" else plan[key] for key in _TARGET_KEYS)
