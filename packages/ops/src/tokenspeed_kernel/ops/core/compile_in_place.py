"""Under `torch.compile`, an op that updates a cache writes its tensors where they lie: no cache is worth copying.

`mutation` lists the compiler's faults that this works around. A call enters the graph as a composite, which is
expanded once the graph's inputs are known into operators that take the roots and windows of what they write.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import Output, Static
from tokenspeed_kernel.ops.core.compile import check_in_trace, has_two_slots, packed, slots, unpacked
from tokenspeed_kernel.ops.core.declaration import Declaration, Values
from tokenspeed_kernel.ops.core.mutation import (
    as_target,
    check_unmerged,
    composite,
    root_of,
    rooted,
    through,
    without_grad,
)
from tokenspeed_kernel.ops.core.plan import returned

ONLY = Static(str, keyword=None)
"""The argument `only` of an op with several caches. If it names one, the op's `adapt` leaves the others alone."""

_operators: dict[tuple[str, str | None], Callable[..., None]] = {}  # by the op's id and `only`


def in_place(op: Any, split: Callable[[Values], None] | None = None) -> Callable[[Values], Any]:
    """The `trace` of an `Op` with `written` inputs. Its arguments are checked when the graph runs.

    Caches that may lie in one allocation need an operator each. So an op with several either declares `only=ONLY`, or
    has a `split` that does the same work with `write` and `apart_from`.
    """
    if not all(isinstance(x, Output) and (x.default or x.like) and not x.when for x in op.results.values()):
        raise TypeError(
            f"{op.id}: an operator that writes in place returns nothing, so each result needs a default or a `like`"
        )
    targets = _targets(op)
    for only in None, *(_caches(op) if "only" in op.arguments else ()):
        _operators[op.id, only] = _operator(op, only)

    def expand(*args: Any) -> None:
        values = _values(op, args[: len(targets)], iter(args[len(targets) :]))
        check_unmerged(op.name, {shown: values[name] for name, shown in op.written(values).items()})
        outputs = {name: values[name] for name in op.outputs if values[name] is not None}
        direct = all(map(_is_written_directly, outputs.values()))
        spares = {} if direct else {name: out.new_empty(out.shape) for name, out in outputs.items()}
        write(op, values | spares, split)
        for name, spare in spares.items():
            values[name].copy_(spare)

    # torch's cache on disk knows a composite by its name, so change the suffix with what `expand` calls.
    traced = composite(f"{op.name}_expanded", expand, _schema(op, targets))

    def trace(given: Values) -> Any:
        values, written = check_in_trace(op, given)
        for name, each in op.outputs.items():
            if values[name] is None and each.exists(values):
                values[name], written[name] = values[each.like].new_empty(values[each.like].shape), name
        tensors = [as_target(op.name, written[name], values[name]) if name in written else None for name in targets]
        traced(*tensors, *_packed_reads(op, values))
        return returned([values[name] for name in op.outputs if values[name] is not None])

    return trace


def write(op: Declaration, values: Values, split: Callable[[Values], None] | None = None) -> None:
    """Within the composite: call the op's operator, or several if its caches may be graph inputs in one allocation."""
    caches = [name for name in _caches(op) if values[name] is not None]
    offsets = [root_of(values[name]).storage_offset() for name in caches]
    if all(offset == offsets[0] for offset in offsets[1:]):
        _call(op, values, None)
    elif split is not None:
        split(values)
    else:
        # One operator could overwrite what a later one reads.
        reads = {name: values[name] for name in _reads(op)}
        values = values | apart_from([values[name] for name in caches[:-1]], reads)
        for name in caches:
            _call(op, values, name)


def apart_from(outputs: Iterable[torch.Tensor], values: Values) -> Values:
    """The values, with copies of the tensors that lie in an output's root."""
    roots = [root_of(out) for out in outputs]
    return {
        name: _kept_copy(x) if isinstance(x, torch.Tensor) and any(root_of(x) is root for root in roots) else x
        for name, x in values.items()
    }


@torch.library.custom_op("tskernel::kept_copy", mutates_args=())
def _kept_copy(x: torch.Tensor) -> torch.Tensor:
    """Inductor in torch 2.16 would drop a `clone`, and then read the original after it has been written."""
    return x.clone(memory_format=torch.contiguous_format)


_kept_copy.register_fake(lambda x: x.new_empty(x.shape))


def _is_written_directly(out: torch.Tensor) -> bool:
    """Not if the compiler could clone it wrongly, nor if its window could change with the number of tokens."""
    return isinstance(out.storage_offset(), int) and bool(root_of(out).storage_offset() == 0)


def _operator(op: Any, only: str | None) -> Callable[..., None]:
    """It takes the roots of the op's targets, their windows, and then what the op reads."""
    targets = _targets(op)
    count, mutated = len(targets), [only] if only else targets

    def run(*args: Any) -> None:
        views = [through(args[:count], window) if window else None for window in args[count : 2 * count]]
        op.run(**_values(op, views, iter(args[2 * count :])))

    name, schema = f"tskernel::{op.name}_into_{only or 'all'}", _schema(op, mutated, windows=True)
    return torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)


def _call(op: Declaration, values: Values, only: str | None) -> None:
    views = rooted(*[values[name] for name in _targets(op)])
    _operators[op.id, only](*views, *_packed_reads(op, values | {"only": only}))


def _caches(op: Declaration) -> list[str]:
    return [name for name, each in op.inputs.items() if each.written]


def _targets(op: Declaration) -> list[str]:
    return [*op.outputs, *_caches(op)]


def _reads(op: Declaration) -> list[str]:
    targets = _targets(op)
    return [name for name in op.arguments if name not in targets]


def _schema(op: Declaration, mutated: Collection[str], windows: bool = False) -> str:
    targets = _targets(op)
    parameters = [f"Tensor{f'(a{i}!)' if name in mutated else ''}? {name}" for i, name in enumerate(targets)]
    parameters += [f"SymInt[] {name}_window" for name in targets if windows]
    parameters += [slot for name in _reads(op) for slot in slots(name, op.arguments[name])]
    return f"({', '.join(parameters)}, str? override, str? solution) -> ()"


def _packed_reads(op: Declaration, values: Values) -> list[Any]:
    """An input that is replaced in place is left out, so that its tensor is named once."""
    replaced = [x.default for name, x in op.outputs.items() if x.default and values[name] is values[x.default]]
    args: list[Any] = []
    for name in _reads(op):
        each, value = op.arguments[name], None if name in replaced else values[name]
        if isinstance(value, torch.Tensor) and not has_two_slots(each):
            args.append(without_grad(value))  # `packed` would always detach it.
        else:
            args += packed(each, value)
    return [*args, values["override"], values["solution"]]


def _values(op: Declaration, targets: Sequence[torch.Tensor | None], reads: Iterator[Any]) -> Values:
    """The reverse of `_packed_reads`."""
    values = dict(zip(_targets(op), targets, strict=True))
    values |= {name: unpacked(op.arguments[name], reads) for name in _reads(op)}
    values["override"], values["solution"] = reads
    return values | {
        x.default: values[name] for name, x in op.outputs.items() if x.default and values[x.default] is None
    }
