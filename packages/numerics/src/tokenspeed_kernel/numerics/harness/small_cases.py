"""Small calls that resemble a request, for a check in the middle of someone else's work."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from tokenspeed_kernel.numerics.definition import Case, Params
from tokenspeed_kernel.numerics.harness.calling import definition_of
from tokenspeed_kernel.numerics.harness.check import case_misfits
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection import Explanation

# The reference works in float64, and an engine may have little memory to spare.
_MOST_BYTES = 16 << 20


def kind_of(decision: Explanation) -> tuple[dict[str, int], dict[str, Any]]:
    """A request's fixed sizes and its options. Its traits also hold sizes that change from batch to batch."""
    shape = decision.shape
    return (dict(shape.sizes), dict(shape.options)) if shape else ({}, dict(decision.traits))


def cases_for(spec: KernelSpec, decision: Explanation) -> Iterator[Case]:
    """First two of the op's standard shapes, with the request's options and as many of its sizes as keep them small.

    The op's other small cases follow, for a kernel that takes none of those or whose preprocessor refuses them.
    """
    op, platform = definition_of(spec), decision.platform
    shapes = op.shapes_for(spec, op.standard_shapes(platform))
    alike = _by_size(spec, decision, filter(None, (_like_the_request(spec, decision, shape) for shape in shapes)))
    # The smallest is often a single token, on which few faults show. So the next is taken whatever it costs.
    others = alike[:1] + alike[2:]
    chosen = alike[1:2] + ([pair for pair in others if pair[0] <= _MOST_BYTES][-1:] or others[:1])
    yield from (case for _, case in chosen)
    if len(chosen) < 2 or spec.weight_preprocessor:
        rest = _by_size(spec, decision, op.cases(spec, decision.format_signature, platform))
        yield from (case for _, case in [pair for pair in reversed(rest) if pair[0] <= _MOST_BYTES] or rest[:1])


def _size(spec: KernelSpec, decision: Explanation, case: Case) -> int | None:
    """The bytes of a plain call that the kernel accepts. None for any other, or one that the definition cannot make."""
    with contextlib.suppress(ValueError):
        if not (case.run or case.layouts or case_misfits(spec, decision.format_signature, case, decision.platform)):
            cost = definition_of(spec).cost(decision.format_signature, case.params)
            return cost.bytes if cost else 0
    return None


def _by_size(spec: KernelSpec, decision: Explanation, cases: Iterable[Case]) -> list[tuple[int, Case]]:
    distinct = {repr(case.params): case for case in cases if not (case.run or case.layouts)}.values()
    sized = [(size, case) for case in distinct if (size := _size(spec, decision, case)) is not None]
    return sorted(sized, key=lambda pair: pair[0])


def _like_the_request(spec: KernelSpec, decision: Explanation, standard: Params) -> Case | None:
    op, (sizes, options) = definition_of(spec), kind_of(decision)
    sizes = {name: min(size, op.small_sizes.get(name, size)) for name, size in sizes.items()}

    def case_of(shape: Params) -> tuple[int | None, Case]:
        try:
            case = Case({**shape, **op.keys_for({**options, **shape}, decision.platform)})
        except (ValueError, KeyError):
            return None, Case(shape)
        return _size(spec, decision, case), case

    shape = {key: options.get(key, size) for key, size in standard.items()}
    first_size, case = case_of(shape)
    found, room = None if first_size is None else case, 2 * max(first_size or 0, _MOST_BYTES)
    for more in [sizes, *({name: size} for name, size in sizes.items())]:
        size, case = case_of(shape | more)
        if size is not None and size <= room:
            shape, found = shape | more, case
    return found
