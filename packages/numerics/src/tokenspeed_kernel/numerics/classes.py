"""From a definition's call to its shape class, and from a class back to a call that inputs can be made for."""

from collections.abc import Mapping
from typing import Any

from tokenspeed_kernel.numerics.definition import OpDefinition, Params
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.selection import ShapeClass
from tokenspeed_kernel.signature import FormatSignature

__all__ = ["call_of", "class_of"]


def class_of(op: OpDefinition, signature: FormatSignature, params: Params) -> ShapeClass:
    """The class in which the public op puts such a call."""
    return shape_class(op.mode, _sizes(op, params), op.traits(signature, params))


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
