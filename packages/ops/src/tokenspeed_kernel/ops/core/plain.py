"""Kernels read a tensor's memory, so its values must lie there as they are.

That is not so for a subclass with its own `__torch_dispatch__`, such as a DTensor, for a sparse or nested tensor, for
one inside `vmap`, or for a view with the negative bit. The conjugate bit needs a complex dtype, which no op takes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from tokenspeed_kernel.ops.core.mutation import composite, is_pending, mark_written, refuse
from tokenspeed_kernel.ops.core.scalars import describe

Result = TypeVar("Result")

OUTPUTS = ("out", "residual_out")

_NEGATED = "is a view with the negative bit, so its memory holds the opposite values; pass its resolve_neg()"

_plain_types: set[type] = {torch.Tensor, torch.nn.Parameter}


def are_plain(*values: Any) -> bool:
    """Whether an op can go on with these arguments. What is no tensor passes.

    No plan's key shows this, so it runs on every call. In a trace it is true, or raises.
    """
    if is_dynamo_compiling():
        check_traced(*values)
        return True
    for x in values:
        if x is None:
            continue
        try:
            if type(x) in _plain_types and x.data_ptr() and not (x.is_neg() or x.is_nested):
                continue
        except RuntimeError:  # It has no storage.
            pass
        if type(x) is not float and type(x) is not int and _fault(x):
            return is_compiling()
    return True


def made_plain(op: str, arguments: Mapping[str, Any], written: Collection[str] = OUTPUTS) -> dict[str, Any]:
    """Wait for the results of collectives, and resolve negative bits that are only read. Refuse all else by name."""
    plain = dict(arguments)
    for name, x in arguments.items():
        if is_pending(x):
            if name in written:
                mark_written(x)  # The wrapper has a version counter of its own.
            x = plain[name] = x.trigger_wait()
        if name not in written and _fault(x) is _NEGATED:
            plain[name] = x.resolve_neg()
    check_plain(op, plain)
    return plain


def call_plain(op: Callable[..., Result], arguments: Mapping[str, Any], written: Collection[str] = OUTPUTS) -> Result:
    """Call a public op again with its `locals()`, when they are not `are_plain`."""
    return op(**made_plain(op.__name__, arguments, written))


def check_plain(op: str, arguments: Mapping[str, Any]) -> None:
    for name, x in arguments.items():
        if fault := _fault(x):
            raise TypeError(f"{op}: {name} {fault}")


def check_traced(*values: Any) -> None:
    """Refuse what no graph could take. Inductor ignores a negative bit, and torch waits for a collective by itself."""
    tensors = [x for x in values if isinstance(x, torch.Tensor) and not is_pending(x)]
    for x in tensors:
        if hasattr(type(x), "__tensor_flatten__"):
            refuse(f"An op's argument {_wrapper_fault(type(x))}")
    if tensors:
        _traced(tensors)


def _fault(x: Any) -> str | None:
    if not isinstance(x, torch.Tensor):
        return None
    kind = type(x)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _wrapper_fault(kind)
    _plain_types.add(kind)
    if x.is_nested:
        return "is a nested tensor; pass its rows in one tensor, such as torch.cat of its unbind()"
    if x.layout is not torch.strided:
        return f"has the layout {x.layout}; pass its to_dense()"
    try:
        has_memory = x.data_ptr() or x.is_meta or not x.numel()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        return "has no storage, as inside torch.func or once it is freed; pass a tensor that holds its values"
    return _NEGATED if x.is_neg() else None


def _wrapper_fault(kind: type) -> str:
    ways = [f"its {way}()" for way in ("to_local", "full_tensor", "trigger_wait") if hasattr(kind, way)]
    return f"is of type {kind.__name__}, which has no plain storage; pass {' or '.join(ways) or 'a torch.Tensor'}"


def _check_signs(tensors: list[torch.Tensor]) -> None:
    for x in tensors:
        if x.is_neg():
            raise TypeError(f"An op's argument, {describe(x)}, {_NEGATED} to the compiled function")


# It expands to nothing, so a compiled graph pays nothing for it.
_traced = composite("check_signs", _check_signs, "(Tensor[] tensors) -> ()")
