"""An op's eager path as straight-line Python: a loop over its arguments would cost the host more than a launch.

`Op.source` holds the text. This module is its globals, because Dynamo can guard only those of a real module.
"""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.arguments import Dynamic, Input, Output, Scalar, Static
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.platform import Platform
from tokenspeed_kernel.profiling import instrumentation, kernel_scope
from tokenspeed_kernel.selection import NoKernelFoundError

if TYPE_CHECKING:
    from tokenspeed_kernel.ops.core.declaration import Declaration

__all__ = [
    "NoKernelFoundError",
    "Platform",
    "generate",
    "instrumentation",
    "is_compiling",
    "kernel_scope",
    "mark_written",
]

data_ptr = Tensor.data_ptr

# Names that end in an underscore are the template's own.
_BODY = """\
{gather}
try:
    key_ = ({key})
    for fits_, plan_ in recent_.get(key_, ()):
        if fits_(*tensors_):
            break
    else:
        plan_ = None
except (AttributeError, RuntimeError, TypeError):
    key_ = plan_ = None
if plan_ is None or not ({usable}):
    plan_, result_ = prepare_(plan_, key_, tensors_, {values})
    if plan_ is None:
        return result_
{operands}
try:
    while True:
        kernel_, launch_ = plan_.ready
        chosen_ = plan_.select()
        if chosen_ is not kernel_ or instrumentation.active or plan_.package.kernel_scope is not kernel_scope:
            launch_ = plan_.launcher(chosen_)
        try: result_ = {launch}; break
        except Exception as error_:
            if not plan_.falls_back(chosen_, error_):
                raise
{finish}
except NoKernelFoundError:
    if not plan_.can_do_without_kernel():
        raise
    return fill_(plan_, {values}, "when_no_kernel")
"""

_FUNCTIONS = """\
def make({constants}):
    def call({parameters}):
        if is_compiling():
            return trace_({values})
{body}
    def run({parameters}):
{body}
    return call, run
"""


def generate(op: Declaration, **constants: Any) -> tuple[Callable[..., Any], Callable[..., Any], str]:
    """The function `call`, the same without its test for `torch.compile`, and their source."""
    for name, argument in op.arguments.items():
        constants[f"check_{name}_"] = getattr(argument, "check", None)
        constants[f"key_{name}_"] = getattr(argument, "key", None)
    constants["context_"] = op.context
    values = "{" + ", ".join(f"{name!r}: {name}" for name in op.parameters) + "}"
    operands = [*_operands(op)]
    if op.checks_values is not None:
        constants["checks_values_"] = op.checks_values
        operands.insert(0, f"if checks_values_(): check_values_({values})")
    body = _BODY.format(
        gather="\n".join(_gather(op)),
        key=", ".join(_key(op)),
        usable=_usable(op),
        values=values,
        operands="\n".join(operands),
        launch=_launch(op),
        finish=textwrap.indent("\n".join(_finish(op)), " " * 4),
    )
    source = _FUNCTIONS.format(
        constants=", ".join(constants),
        parameters=", ".join(op.parameters),
        values=values,
        body=textwrap.indent(body, " " * 8),
    )
    file, made = f"<tskernel {op.id}>", dict[str, Any]()
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    exec(compile(source, file, "exec"), globals(), made)
    call, run = made["make"](**constants)
    return call, run, source


def _gather(op: Declaration) -> Iterator[str]:
    """Check the dynamic values, and list the tensors in the order of `Declaration.tensor_names`."""
    yield f"tensors_ = ({', '.join(op.required)},)"
    for name, argument in op.arguments.items():
        if isinstance(argument, Scalar):
            yield f"if {name} is not None:"
            yield f"    if isinstance({name}, Tensor): tensors_ += ({name},)"
            yield f"    else: {name} = check_{name}_({op.name!r}, {name!r}, {name})"
        elif isinstance(argument, Dynamic) and argument.check is not None:
            yield f"{name} = check_{name}_({op.name!r}, {name!r}, {name})"
        elif isinstance(argument, Input) and argument.optional:
            yield f"if {name} is not None: tensors_ += ({name},)"
        elif isinstance(argument, Output):
            if argument.default:
                when = argument.when
                is_due = f" and {when} is not False and check_{when}_({op.name!r}, {when!r}, {when})" if when else ""
                yield f"if {name} is None{is_due}: {name} = {argument.default}"
            is_new = " and ".join(f"{name} is not {other}" for other in ("None", *argument.may_be))
            yield f"if {is_new}: tensors_ += ({name},)"


def _key(op: Declaration) -> Iterator[str]:
    """With the tensors' layouts, this determines a plan. A few shapes keep the candidates under one key few.

    It starts with the parts that change with a call's lengths.
    """
    required = ", ".join(f"{name}.shape" for name in op.required)  # These stand in for an input that is None.
    for name in op.keyed:
        yield f"{name}.shape" if name in op.required else f"({required},) if {name} is None else {name}.shape"
    yield from (f"{name} is None or key_{name}_({name})" for name in op.keyed_values)
    yield from ("Platform.generation", "override", "solution")
    if op.context is not None:
        yield f"context_({', '.join(op.context_parameters)})"
    for name, argument in op.arguments.items():
        if name in op.keyed_values:
            continue
        if isinstance(argument, Static) and argument.type is list:
            yield f"{name} is None or tuple({name})"
        elif isinstance(argument, Static):
            yield f"{name}, type({name})" if argument.type in (int, float) else name  # True equals 1, but is no count.
        elif isinstance(argument, Scalar):
            yield f"type({name})"
        elif isinstance(argument, Input) and argument.optional:
            yield f"{name} is None"
        elif isinstance(argument, Output):
            yield from (f"{name} is {other}" for other in ("None", *argument.may_be))


def _usable(op: Declaration) -> str:
    """A tensor whose storage was freed keeps its layout, and overlaps show only in addresses."""
    stored = [f"{name}.data_ptr()" for name in op.required]
    stored += [f"({name} is None or {name}.data_ptr())" for name, each in op.inputs.items() if each.optional]
    stored += [
        f"({name} is None or not isinstance({name}, Tensor) or {name}.data_ptr())"
        for name, argument in op.arguments.items()
        if isinstance(argument, Scalar)
    ]
    return f"tuple(map(data_ptr, tensors_)) in plan_.apart if plan_.written else {' and '.join(stored)}"


def _operands(op: Declaration) -> Iterator[str]:
    """Allocate the results, and give each operand `name` its form for the kernel, `as_name_`."""
    if not op.kernel_allocates:
        for index, (name, result) in enumerate(op.results.items()):
            new = f"{name} = plan_.allocators[{index}]({op.required[0]})"
            yield f"if {name} is None: {new}" if isinstance(result, Output) else new
    yield from (f"as_{name}_ = {name}" for name in op.operands)
    yield "if plan_.views:"
    yield f"    {', '.join(f'view_{name}_' for name in op.operands)}, = plan_.views"
    for name in sorted(op.operands, key=op.results.__contains__):
        same = "".join(f"as_{other}_ if {name} is {other} else " for other in getattr(op.arguments[name], "may_be", ()))
        yield f"    if view_{name}_ is not None: as_{name}_ = {same}view_{name}_({name})"


def _launch(op: Declaration) -> str:
    omitted = [name for name, each in op.inputs.items() if each.omitted]

    def written(names: list[str], *given: str) -> str:
        if rare := next((name for name in names if name in omitted and name not in given), None):
            without = written([name for name in names if name != rare], *given)
            return f"({without} if {rare} is None else {written(names, rare, *given)})"
        keywords = [f"{op.arguments[name].keyword or name}=as_{name}_" for name in names if name not in op.positional]
        return f"launch_({', '.join([*(f'as_{name}_' for name in op.positional), *keywords])})"

    if op.kernel_allocates and "out" in op.operands:
        return f"{written([name for name in op.operands if name != 'out'])} if out is None else {written(op.operands)}"
    return written(op.operands)


def _finish(op: Declaration) -> Iterator[str]:
    if op.kernel_allocates:
        outputs = "out, as_out_" if "out" in op.operands else "None, None"
        yield f"return plan_.deliver(result_, {outputs}) if plan_.delivers else result_"
        return
    yield "if plan_.written: mark_written(plan_.pick_written(tensors_))"
    names = ", ".join(op.results)
    is_fixed = all(result.given is result.unless is None for result in op.results.values())
    yield f"return {names}" if is_fixed else f"return plan_.pick_results(({names},))"
