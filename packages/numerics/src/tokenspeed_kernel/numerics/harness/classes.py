"""From a definition's call to its shape class, and from a class back to a call that inputs can be made for."""

from collections.abc import Mapping
from typing import Any

import attrs

from tokenspeed_kernel.numerics.definition import OpDefinition, Params
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.selection import Explanation, ShapeClass, explain
from tokenspeed_kernel.signature import FormatSignature


def class_of(op: OpDefinition, signature: FormatSignature, params: Params) -> ShapeClass:
    """The class in which the public op puts such a call."""
    if op.problem is not None:
        problem = op.problem(signature, params)
        return shape_class(op.mode, problem.shape, problem.options)
    return shape_class(op.mode, _sizes(op, params), op.traits(signature, params))


def features_of(op: OpDefinition, signature: FormatSignature, params: Params) -> frozenset[str]:
    """Those that the public op asks of selection for such a call."""
    return op.problem(signature, params).features if op.problem else frozenset()


def explain_call(op: OpDefinition, signature: FormatSignature, params: Params, **request: Any) -> Explanation:
    """What the public op would run for such a call. `request` has further keywords of `explain`."""
    about, shape = (op.family, op.mode, signature), class_of(op, signature, params)
    request = {"features": features_of(op, signature, params), **request}
    decision = explain(*about, traits=op.traits(signature, params), shape=None if op.planned else shape, **request)
    if not op.planned or decision.selected is None:
        return decision
    launch = explain(*about, shape=shape, kernel=decision.selected, **request)
    if launch.evidence is None:
        return attrs.evolve(decision, shape=shape)
    # The rivals' times, if they have any, are means over every shape.
    winner, *rivals = decision.candidates
    tuned = attrs.evolve(launch.candidates[0], rank=winner.rank)
    candidates = (tuned, *(attrs.evolve(rival, time_us=None) for rival in rivals))
    how = "its mean time over the tuned shapes" if decision.decided_by == "measurement" else decision.decided_by
    notes = (f"The plan takes {winner.name} for every batch size, by {how}.", *decision.notes)
    return attrs.evolve(
        decision,
        shape=shape,
        evidence=launch.evidence,
        candidates=candidates,
        decided_by=launch.decided_by,
        notes=notes,
    )


def _sizes(op: OpDefinition, params: Params) -> dict[str, int]:
    if op.recorded_sizes is not None:
        return op.recorded_sizes(params)
    # An integer that some standard shape goes without is an option.
    examples = op.standard_shapes(None)
    return {key: size for key, size in params.items() if type(size) is int and all(key in each for each in examples)}


def call_of(
    op: OpDefinition, signature: FormatSignature, sizes: Mapping[str, int], options: Params, platform: PlatformInfo
) -> dict[str, Any]:
    """The shape keys and options of a call with these recorded sizes and class options.

    Raises ValueError if the definition cannot make one.
    """
    params = {**sizes, **op.keys_for({**options, **sizes}, platform)}
    made = class_of(op, signature, params).options
    if differing := sorted(name for name in made.keys() & options.keys() if made[name] != options[name]):
        wanted = ", ".join(f"{name}={options[name]}" for name in differing)
        raise ValueError(f"the definition of {op.name} makes no inputs with {wanted}")
    return params
