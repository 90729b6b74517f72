"""Under `torch.compile`, an op is one opaque call that writes nothing. Its results are then copied into any outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenspeed_kernel.ops.core.aliasing import check_apart
from tokenspeed_kernel.ops.core.arguments import Argument, Dynamic, Input, Output, Result, Scalar, Static
from tokenspeed_kernel.ops.core.declaration import Declaration, Values
from tokenspeed_kernel.ops.core.mutation import copy_each
from tokenspeed_kernel.ops.core.plain import check_traced
from tokenspeed_kernel.ops.core.plan import returned
from tokenspeed_kernel.ops.tensors import check_writable

_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType", list: "SymInt[]"}


def has_two_slots(argument: Argument) -> bool:
    """An operator's argument has one type, so one that may be a tensor gets a place for that and one for the rest."""
    return isinstance(argument, Scalar) or (isinstance(argument, Static) and argument.or_tensor)


def slots(name: str, argument: Argument) -> Iterator[str]:
    """An argument's part of the schema. Of an output, the operator needs only the shape and the dtype."""
    if isinstance(argument, Input) or has_two_slots(argument):
        yield f"Tensor? {name}"
    if isinstance(argument, Static | Dynamic):
        yield f"{_TYPES[argument.type]}? {'value_of_' * has_two_slots(argument)}{name}"
    if isinstance(argument, Output):
        yield from (f"SymInt[]? shape_of_{name}", f"ScalarType? dtype_of_{name}")  # An op may have an `out_dtype`.


def packed(argument: Argument, value: Any) -> list[Any]:
    """A checked value in its `slots`."""
    if isinstance(argument, Output):
        return [None, None] if value is None else [list(value.shape), value.dtype]
    if isinstance(value, torch.Tensor):
        return [value.detach(), None] if has_two_slots(argument) else [value.detach()]
    return [None, value] if has_two_slots(argument) else [value]


def unpacked(argument: Argument, rest: Iterator[Any]) -> Any:
    """The next value that `packed` gave. For an output that is its shape and dtype, or None."""
    first = next(rest)
    if isinstance(argument, Output):
        dtype = next(rest)
        return None if first is None else (first, dtype)
    second = next(rest) if has_two_slots(argument) else None
    return second if first is None else first


def check_in_trace(op: Declaration, values: Values) -> tuple[Values, dict[str, str]]:
    """The checks that an operator cannot make. Returns the checked values, and `op.written` for them."""
    values = dict(values)
    check_traced(*values.values())
    op.check_types(values)
    for name, each in op.arguments.items():
        if isinstance(each, Static | Dynamic) and each.check is not None:
            is_number = not isinstance(values[name], torch.Tensor) and values[name] is not None
            if is_number or not has_two_slots(each):
                values[name] = each.check(op.name, name, values[name])
        elif isinstance(each, Output) and each.default and values[name] is None:
            values[name] = values[each.default] if each.when is None or values[each.when] else None
    written = op.written(values)
    for name, shown in written.items():
        check_writable(op.name, shown, values[name])
    if len(written) > 1:
        check_apart(op.name, {shown: values[name] for name, shown in written.items()})
    return values, written


def functional(op: Any) -> Callable[[Values], Any]:
    """The default `trace` of an `Op`."""
    arguments = {name: each for name, each in op.arguments.items() if type(each) is not Result}

    def values_of(args: tuple[Any, ...]) -> Values:
        rest = iter(args)
        values = {name: unpacked(each, rest) for name, each in arguments.items()}
        for name in op.outputs:
            if values[name] is not None:
                values[name] = values[op.required[0]].new_empty(values[name][0], dtype=values[name][1])
        values["override"], values["solution"] = rest
        return values

    def run(*args: Any) -> list[torch.Tensor]:
        results = op.run(**(values := values_of(args)))
        results = list(results) if isinstance(results, tuple) else [results]
        if not op.kernel_allocates:
            return results
        # The trace has promised strides, whatever the kernel chose.
        declared = [each for each in op.results.values() if each.exists(values)]
        return [x if each.strided else x.contiguous() for x, each in zip(results, declared, strict=True)]

    def fake(*args: Any) -> list[torch.Tensor]:
        values = values_of(args)
        return [layout.allocate(values[op.required[0]]) for layout in op.checked(values, traced=True).layouts.values()]

    parameters = [slot for name, each in arguments.items() for slot in slots(name, each)]
    schema = f"({', '.join(parameters)}, str? override, str? solution) -> Tensor[]"
    opaque = torch.library.custom_op(f"tskernel::{op.name}", run, mutates_args=(), schema=schema)
    opaque.register_fake(fake)

    def trace(given: Values) -> Any:
        values, written = check_in_trace(op, given)
        args = [slot for name, each in arguments.items() for slot in packed(each, values[name])]
        results = opaque(*args, values["override"], values["solution"])
        names = [name for name, each in op.results.items() if each.exists(values)]
        return returned(copy_each(op.name, {written.get(name, name): values.get(name) for name in names}, results))

    return trace
