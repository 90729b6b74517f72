"""A recorded launch as a line of a replay, with addresses in the place of tensors."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any

from tokenspeed_kernel.ops.triton_support.replay.host import TRITON_VERSION
from tokenspeed_kernel.ops.triton_support.replay.recording import Launch, Recording, UnrepeatableError
from tokenspeed_kernel.ops.triton_support.replay.source import Source, as_tuple

# The release whose C launchers are called directly. Others go through the compiled kernel's own runner.
_DIRECT_VERSION = (3, 6)
_LEAST_ADDRESS = 2**32


class _Base:
    """What Triton reads of a descriptor's tensor at a launch."""

    def __init__(self, address: int) -> None:
        self.address = address

    def data_ptr(self) -> int:
        return self.address


class _Descriptor:
    """A host-side TMA descriptor without its tensor. `form` is the compiler's part of the encoding."""

    def __init__(self, descriptor: Any, form: Any = None) -> None:
        self.blank, self.form = copy.copy(descriptor), form
        self.blank.base = None

    def at(self, address: int) -> Any:
        descriptor = copy.copy(self.blank)
        descriptor.base = _Base(address)
        return descriptor

    def encode(self, address: int) -> list[Any]:
        """The tensor map, then the shape and strides."""
        return list(sys.modules["triton.backends.nvidia.driver"].make_tensordesc_arg(self.at(address), self.form))


@functools.lru_cache(maxsize=16384)
def _tensor_map(descriptor: _Descriptor, address: int) -> Any:
    """A map only describes memory, and a launch copies it. It stays right for whatever lies at that address."""
    return descriptor.encode(address)[0]


_placed = functools.lru_cache(maxsize=16384)(_Descriptor.at)


def write_launch(source: Source, recording: Recording, launch: Launch) -> None:
    """The line needs `stream`, and `at_<root>` for each root that it reads."""
    kernel, compiled, constant = launch.kernel, launch.compiled, source.constant
    names = kernel.signature.parameters
    bound = kernel.signature.bind(*launch.args, **{name: x for name, x in launch.kwargs.items() if name in names})
    bound.apply_defaults()
    grid = launch.kwargs["grid"]
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    if any(type(size) is not int for size in grid):
        raise UnrepeatableError(f"the grid of {compiled.name} is not made of integers")
    typed = [(compiled.src.signature[name], value) for name, value in bound.arguments.items()]
    forms = list(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    launcher = compiled.run
    if any(_is_descriptor(kind) for kind, _ in typed) and not forms:
        raise UnrepeatableError(f"{compiled.name} takes descriptors on a GPU without TMA")

    if TRITON_VERSION != _DIRECT_VERSION or launcher.global_scratch_size or launcher.profile_scratch_size:
        arguments = [_argument(source, recording, kind, value) for kind, value in typed]
        source.add(f"{constant(compiled[grid])}({''.join(f'{x}, ' for x in arguments)}stream=stream)")
        return

    function, arguments = launcher.launch, []
    for kind, value in typed:
        if _is_descriptor(kind):
            function = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
            descriptor = _Descriptor(value, forms.pop(0))
            address = _address(source, recording, value.base)
            arguments.append(f"{constant(_tensor_map)}({constant(descriptor)}, {address})")
            arguments += map(constant, descriptor.encode(value.base.data_ptr())[1:])
        else:
            arguments.append(_argument(source, recording, kind, value))
    # After the flags come two scratch buffers, the kernel's metadata, and the hooks with theirs.
    flags = launcher.launch_cooperative_grid, launcher.launch_pdl
    setting = compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None
    source.add(constant(function) + as_tuple([*map(constant, grid), "stream", *map(constant, setting), *arguments]))


def _is_descriptor(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith("tensordesc")


def _argument(source: Source, recording: Recording, kind: Any, value: Any) -> str:
    """`kind` is the type that the kernel was compiled for."""
    if isinstance(kind, tuple):
        return as_tuple(_argument(source, recording, *pair) for pair in zip(kind, value, strict=True))
    if kind == "constexpr":
        return "None"
    if kind.startswith("*"):
        return _address(source, recording, value)
    if _is_descriptor(kind):
        descriptor, address = source.constant(_Descriptor(value)), _address(source, recording, value.base)
        return f"{source.constant(_placed)}({descriptor}, {address})"
    if type(value) not in (bool, int, float) or (type(value) is int and value >= _LEAST_ADDRESS):
        raise UnrepeatableError(f"an argument of type {kind} is not a number, or could be an address")
    return source.constant(value)


def _address(source: Source, recording: Recording, tensor: object) -> str:
    root, offset = recording.locate(tensor)
    return f"at_{root} + {source.constant(offset)}" if offset else f"at_{root}"
