"""Running a module on probe inputs, to see what it computes.

A probe never reads a module's weights. It runs the module's own code on a stand-in: a float32 copy with random
parameters, whose linear layers are cheap random functions. So it is exact, is quick at any size, and works on the meta
device.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import kernel_override
from tokenspeed_kernel.selection.scope import without_override_variables

T = TypeVar("T")

TOKENS = 6
# Clipping and soft caps show only on large values.
SCALES = 1.0, 30.0
# Well above float32's rounding, and well below the difference between the two GELUs.
_TOLERANCE = 2e-5
_LARGEST_TENSOR = 2**24


class Mismatch(Exception):
    """The module does not compute what was tried. The message says why, for the report."""


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@contextlib.contextmanager
def probing(device: torch.device) -> Iterator[None]:
    """Probes run on the CPU's reference kernels, which compile nothing. Without those, they run on `device`."""
    load_builtin_kernels()
    ops = {(spec.family, spec.mode) for spec in KernelRegistry.get().list_kernels() if spec.solution == "reference"}
    device = torch.device("cpu") if ops else device
    _generator().manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_override_variables())
        for family, mode in ops:
            stack.enter_context(kernel_override(family, mode, "reference"))
        if device != torch.get_default_device():
            stack.enter_context(device)
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.no_grad())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # The tensors are small. On a busy machine, threads that wait for each other would take ten times as long.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        yield


@functools.cache
def _generator() -> torch.Generator:
    """One of our own, so that probing leaves the user's random numbers alone."""
    return torch.Generator()


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=_generator(), device="cpu").to(torch.get_default_device())


def is_linear(module: nn.Module | None) -> bool:
    """Of any kind: quantized, or wrapped by an adapter."""
    return all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))


def mixer(inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
    """A random linear function, with two terms for each output."""
    index = torch.randint(inputs, (2, outputs), generator=_generator(), device="cpu").to(torch.get_default_device())
    factors = noise(2, outputs) * 0.7

    def mix(x: Tensor) -> Tensor:
        if x.shape[-1] != inputs:
            raise Mismatch(f"a layer with {inputs} inputs gets {x.shape[-1]}")
        return x[..., index[0]] * factors[0] + x[..., index[1]] * factors[1]

    return mix


def stub(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """It has the module's attributes, and computes `forward`."""
    return internals.twin(module, forward=forward, training=False)


def stand_in(module: nn.Module, **given: Tensor | nn.Module) -> nn.Module:
    """`given` has the parameters and children that are not to be made here."""
    copy = internals.twin(module, training=False)
    if hasattr(getattr(module, "config", None), "to_dict"):
        copy.config = internals.with_attention(module.config, "eager")
    for table in internals.parameters(copy), internals.buffers(copy):
        table.update({name: given[name] if name in given else _like(t) for name, t in table.items() if t is not None})
    children = internals.children(copy)
    for name, child in children.items():
        if name in given:
            children[name] = given[name]
        elif is_linear(child):
            children[name] = stub(child, mixer(child.in_features, child.out_features))
        elif child is not None:
            children[name] = stand_in(child)
    return copy


def _like(tensor: Tensor) -> Tensor:
    if tensor.numel() > _LARGEST_TENSOR:
        return torch.empty(tensor.shape, device="meta")  # a probe that needs it fails
    if tensor.is_floating_point():
        return noise(*tensor.shape) * (tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1)
    if tensor.is_meta:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return tensor.to(torch.get_default_device(), copy=True)


def calls_of(modules: Iterable[tuple[str, nn.Module]]) -> list[Call]:
    """A list that grows with each call of these stand-ins."""
    calls: list[Call] = []

    def record(name: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        calls.append(Call(name, args, kwargs, result))

    for name, module in modules:
        module.register_forward_hook(functools.partial(record, name), with_kwargs=True)
    return calls


def close(ours: Any, theirs: Any, scale: float = 1.0) -> bool:
    """Rounding errors grow with the `scale` of the inputs."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape):
        return False
    ours, theirs = ours.float(), theirs.float()
    return bool((ours - theirs).norm() <= _TOLERANCE * max(scale, 1.0) * theirs.norm())


def first_match(candidates: Iterable[T], matches: Callable[[T], bool], otherwise: str) -> T:
    for candidate in candidates:
        with contextlib.suppress(Mismatch):
            if matches(candidate):
                return candidate
    raise Mismatch(otherwise)


def attempt(probe: Callable[..., T], *args: Any) -> T | Mismatch:
    """A probe runs code of any kind on inputs that it may not expect, so any error is a mismatch."""
    try:
        return probe(*args)
    except Mismatch as mismatch:
        return Mismatch(str(mismatch))  # without the traceback, which holds the stand-ins
    except Exception as error:
        return Mismatch(f"its probe raised {type(error).__name__}: {str(error).partition(chr(10))[0][:120]}")
