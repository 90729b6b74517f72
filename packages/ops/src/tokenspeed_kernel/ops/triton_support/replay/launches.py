"""A recorded launch as a line of a replay, with addresses in the place of tensors."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from tokenspeed_kernel.ops.internals import DirectLaunch, direct_launcher
from tokenspeed_kernel.ops.tensors import bind_context
from tokenspeed_kernel.ops.triton_support.replay.recording import Launch, Recording, UnrepeatableError
from tokenspeed_kernel.ops.triton_support.replay.source import Source, as_tuple

logger = logging.getLogger(__name__)

_LEAST_ADDRESS = 2**32


@attrs.frozen
class _Expression:
    """An argument that the replay works out at each call."""

    text: str


@attrs.frozen(eq=False)
class _Base:
    """What Triton reads of a descriptor's tensor at a launch."""

    address: int

    def data_ptr(self) -> int:
        return self.address


@attrs.frozen(eq=False)
class _Descriptor:
    """A host-side TMA descriptor that holds no tensor, and the expression for its address."""

    blank: Any
    address: str

    def at(self, address: int) -> Any:
        descriptor = copy.copy(self.blank)
        descriptor.base = _Base(address)
        return descriptor


@attrs.frozen(eq=False)
class _TensorMap:
    """The argument of the C function that Triton makes of one descriptor."""

    prepare: Callable[..., DirectLaunch]
    arguments: tuple[Any, ...]  # the stream, and then the kernel's
    descriptor: _Descriptor
    place: int  # among the leaves of the C function's arguments

    def at(self, address: int) -> Any:
        bind_context()
        arguments = (self.descriptor.at(address) if x is self.descriptor.blank else x for x in self.arguments)
        return list(_leaves(self.prepare(*arguments).arguments))[self.place]


# A map only describes memory, and a launch copies it. It stays right for whatever lies at that address.
_tensor_map = functools.lru_cache(maxsize=16384)(_TensorMap.at)


def _placed(descriptor: _Descriptor, address: int) -> Any:
    bind_context()
    return descriptor.at(address)


def write_launch(source: Source, recording: Recording, launch: Launch) -> None:
    """The line needs `stream`, and `at_<root>` for each root that it reads."""
    kernel, compiled = launch.kernel, launch.compiled
    names = kernel.signature.parameters
    bound = kernel.signature.bind(*launch.args, **{name: x for name, x in launch.kwargs.items() if name in names})
    bound.apply_defaults()
    grid = launch.kwargs["grid"]
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    if any(type(size) is not int for size in grid):
        raise UnrepeatableError(f"the grid of {compiled.name} is not made of integers")
    arguments = [_argument(source, recording, compiled.src.signature[name], x) for name, x in bound.arguments.items()]
    try:
        source.add(_direct_call(source, direct_launcher(compiled, grid), arguments))
    except Exception as error:
        logger.debug("%s is replayed through Triton's own launcher: %s", compiled.name, repr(error))
        written = "".join(f"{_written(source, argument)}, " for argument in arguments)
        source.add(f"{source.constant(compiled[grid])}({written}stream=stream)")


def _direct_call(source: Source, prepare: Callable[..., DirectLaunch], arguments: list[Any]) -> str:
    """Two preparations differ only in their tensor maps, which are new objects each time."""
    descriptors = [x for x in arguments if isinstance(x, _Descriptor)]
    given = _Expression("stream"), *(x.blank if isinstance(x, _Descriptor) else x for x in arguments)
    launch, again = prepare(*given), prepare(*given)
    leaves = list(_leaves(launch.arguments))
    places = [place for place, (a, b) in enumerate(zip(leaves, _leaves(again.arguments), strict=True)) if a != b]
    for place, descriptor in zip(places, descriptors, strict=True):
        tensor_map = source.constant(_TensorMap(prepare, given, descriptor, place))
        leaves[place] = _Expression(f"{source.constant(_tensor_map)}({tensor_map}, {descriptor.address})")
    if any(x not in leaves for x in _leaves(given) if isinstance(x, _Expression)):
        raise ValueError("it does not hand on each address as it is")
    return source.constant(launch.function) + _written(source, _rebuilt(launch.arguments, iter(leaves)))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _rebuilt(value: Any, leaves: Iterator[Any]) -> Any:
    return tuple(_rebuilt(item, leaves) for item in value) if isinstance(value, tuple | list) else next(leaves)


def _written(source: Source, value: Any) -> str:
    if isinstance(value, _Expression):
        return value.text
    if isinstance(value, _Descriptor):
        return f"{source.constant(_placed)}({source.constant(value)}, {value.address})"
    if any(isinstance(leaf, _Expression) for leaf in _leaves(value)):
        return as_tuple(_written(source, item) for item in value)
    return source.constant(value)


def _argument(source: Source, recording: Recording, kind: Any, value: Any) -> Any:
    """`kind` is the type that the kernel was compiled for."""
    if isinstance(kind, tuple):
        items = tuple(_argument(source, recording, *pair) for pair in zip(kind, value, strict=True))
        if any(isinstance(item, _Descriptor) for item in items):
            raise UnrepeatableError("a descriptor is part of a tuple")
        return items
    if kind == "constexpr":
        return None
    if kind.startswith("*"):
        return _Expression(_address(source, recording, value))
    if kind.startswith("tensordesc"):
        blank = copy.copy(value)
        blank.base = _Base(value.base.data_ptr())
        return _Descriptor(blank, _address(source, recording, value.base))
    if type(value) not in (bool, int, float) or (type(value) is int and value >= _LEAST_ADDRESS):
        raise UnrepeatableError(f"an argument of type {kind} is not a number, or could be an address")
    return value


def _address(source: Source, recording: Recording, tensor: object) -> str:
    root, offset = recording.locate(tensor)
    return f"at_{root} + {source.constant(offset)}" if offset else f"at_{root}"
