"""The words in which an op is declared: its kinds of argument, and the problem that a call poses to a kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.selection import SelectedKernel
from tokenspeed_kernel.signature import FormatSignature

Call = SimpleNamespace
"""A call's arguments by name. An op's `check` may add what it works out, but no tensor. `traced` ones are fake."""
Sizes = SimpleNamespace
"""The length of each named axis."""
Check = Callable[[str, str, Any], Any]
"""Takes the op's name, the argument's name and its value. Returns the value as kernels take it, or raises."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Layout(NamedTuple):
    """Of a result. `new` allocates it on a tensor's device, if it is not simply contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    new: Callable[[torch.Tensor], torch.Tensor] | None = None

    def allocate(self, beside: torch.Tensor) -> torch.Tensor:
        return beside.new_empty(self.shape, dtype=self.dtype) if self.new is None else self.new(beside)


@attrs.frozen(kw_only=True)
class Argument:
    keyword: str | None = ""
    """The kernel's name for it, if that differs. None keeps it from the kernel."""


@attrs.frozen
class Input(Argument):
    """A tensor. Axes with one name must agree, as in "tokens heads 64" and "batch+1".

    "*M K" stands for any leading axes, which the kernel gets flattened. Without `axes` the op checks the shape itself.
    """

    axes: str | None = None
    dtypes: Collection[torch.dtype] | str | None = None
    """Those allowed, or the name of the input whose dtype it must have."""
    like: str | None = attrs.field(default=None, kw_only=True)
    """An input whose shape and dtype it must have."""
    optional: bool = attrs.field(default=False, kw_only=True)
    written: bool = attrs.field(default=False, kw_only=True)
    """The kernel updates it in place, as a cache."""
    omitted: bool = attrs.field(default=False, kw_only=True)
    """Kernels get no such keyword while it is None. A `Problem` that has it asks for a feature."""


@attrs.frozen
class Result(Argument):
    """A tensor that the op returns. It is described by `axes` and `dtype`, or else by `like` or `layout`."""

    axes: str | None = None
    dtype: torch.dtype | str | Callable[[Call], torch.dtype] | None = None
    like: str | None = attrs.field(default=None, kw_only=True)
    layout: Callable[[Call, Sizes], Layout] | None = attrs.field(default=None, kw_only=True)
    given: str | None = attrs.field(default=None, kw_only=True)
    """It exists only if this argument is neither None nor False."""
    unless: str | None = attrs.field(default=None, kw_only=True)
    """It exists only if this argument is None."""
    strided: bool = attrs.field(default=False, kw_only=True)
    """A kernel allocates it, and the op's `adapt` sees to it that its strides are those of `layout`."""

    def exists(self, values: Mapping[str, Any]) -> bool:
        if self.given is not None:
            return values[self.given] is not None and values[self.given] is not False
        return self.unless is None or values[self.unless] is None


@attrs.frozen(kw_only=True)
class Output(Result):
    """A result that the caller may pass a tensor for. Any tensor will do: what a kernel cannot write is copied into."""

    may_be: tuple[str, ...] = ()
    """The inputs that a kernel can replace in place. Any other that it overlaps is copied first."""
    default: str | None = None
    """One of `may_be`, which is written if the caller passes nothing."""
    when: str | None = None
    """A `FLAG`, declared before it, without which `default` does not apply."""
    suits: Callable[[torch.Tensor], bool] | None = None
    """Whether kernels can write a tensor with these strides, once flattened. They take a contiguous one."""


@attrs.frozen
class Static(Argument):
    """An option or a number that a model rarely changes. Each value gets a plan, and is checked once.

    `type` is its type in a compiled graph: bool, int, float, str, torch.dtype, or list for a sequence of integers.
    """

    type: type
    check: Check | None = None
    feature: str | None = attrs.field(default=None, kw_only=True)
    """Kernels get it only if it is set and they declare this feature."""
    key: Callable[[Any], Hashable] | None = attrs.field(default=None, kw_only=True)
    """Makes a value other than None hashable, on each call. It may change with the lengths, as offsets do."""
    or_tensor: bool = attrs.field(default=False, kw_only=True)
    """It may be a tensor that the host reads, which `key` and `check` then get."""


@attrs.frozen
class Dynamic(Argument):
    """A value that may differ on each call, and is checked on each. It has no part in the choice of a kernel."""

    type: type
    check: Check | None = None


@attrs.frozen
class Scalar(Dynamic):
    """A number, a tensor or None. `check` gets only numbers: the op checks a tensor's shape and dtype itself."""


FLAG = Static(bool, flag)
PDL = Static(bool, lambda op, name, value: value is not None and flag(op, name, value), feature="pdl")


class Problem(NamedTuple):
    """What a kind of call asks of a kernel. `options` and `limits` are both traits that filter kernels."""

    signature: FormatSignature
    shape: Mapping[str, int]
    """The sizes that profiles and captures record, and that tuning goes by."""
    options: Mapping[str, object] = _NOTHING
    """These are part of the tuning key."""
    limits: Mapping[str, object] = _NOTHING
    """These follow from the sizes, or are not worth tuning for."""
    views: Mapping[str, tuple[int, ...] | Callable[[Any], Any]] = _NOTHING
    """The shape in which the kernel gets a tensor, or a function that converts an input on each call."""
    keywords: Mapping[str, object] = _NOTHING
    """Further constants for the kernel."""
    dtype: torch.dtype | None = None
    """The one to record, if not the first input's."""
    expected_kernel_name: str | None = None
    kernel: SelectedKernel | None = None
    """One that was chosen beforehand. It runs whatever overrides are in force."""
    bounds: Callable[[Mapping[str, Any]], Mapping[str, int]] | None = None
    """From a call's operands by keyword, the recorded sizes that depend on a `Dynamic` value. Tuning ignores them."""
    around: Callable[..., Any] | None = None
    """Gets the kernel's launch and then the operands, and gives the result. Its own work is not profiled."""
    features: frozenset[str] = frozenset()
    """What a kernel must declare. Unlike a trait, a feature shuts out the kernels that have never heard of it."""

    @property
    def traits(self) -> dict[str, object]:
        return {**self.options, **self.limits}
