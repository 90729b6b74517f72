"""Corrections that make Triton's CPU interpreter (`TRITON_INTERPRET=1`) give the GPU's answers.

The interpreter holds bfloat16 and FP8 values as unsigned integers. Left alone, it does arithmetic on those bits,
truncates to bfloat16 and loses the carry when it rounds to FP8. Reductions and atomics on these types stay
uncorrected: convert to float32 first.

Triton 3.6 also rejects e4m3fnuz, and with numpy 2.4 cannot loop to a bound known only at run time. Triton 3.9 rejects
a mask that it made itself from a comparison of scalars.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tokenspeed_kernel.ops.internals import interpreter_hooks, replacing_interpreter_hooks

Handle = Any  # interpreter.TensorHandle: a numpy array and its Triton dtype

_HELD_AS_BITS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e4b8": (torch.float8_e4m3fnuz, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
# The interpreter keeps the running program's id in one global builder, and patches `tl` during a launch.
_one_launch = threading.RLock()
_originals = interpreter_hooks(interpreter)
_patched: set[tuple[bool, ...]] = set()
_numpy_types: dict[str, Any] = {}


def _numpy_type(dtype: tl.dtype) -> Any:
    """Triton builds its table of types anew at every look-up."""
    if (found := _numpy_types.get(dtype.name)) is None:
        found = _numpy_types[dtype.name] = (_originals.numpy_type or _plain_numpy_type)(dtype)
    return found


def _plain_numpy_type(dtype: tl.dtype) -> Any:
    return np.dtype("bool" if dtype.is_int1() else dtype.name.replace("fp", "float"))


@functools.cache
def _values(name: str) -> Any:
    """What each pattern of bits stands for."""
    dtype = _HELD_AS_BITS[name][0]
    return torch.from_numpy(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")).view(dtype).float().numpy()


def _decode(handle: Handle) -> Handle:
    name = handle.dtype.scalar.name
    return interpreter.TensorHandle(_values(name).take(handle.data), tl.float32) if name in _HELD_AS_BITS else handle


def _encode(values: Any, dtype: tl.dtype) -> Handle:
    types = _HELD_AS_BITS.get(dtype.name)
    if types is None:
        return interpreter.TensorHandle(values.astype(_numpy_type(dtype)), dtype)
    if dtype.is_fp8():  # the GPU's conversion saturates
        limit = torch.finfo(types[0]).max
        values = values.clip(-limit, limit)
    rounded = torch.tensor(values.astype(np.float32)).to(types[0])
    return interpreter.TensorHandle(rounded.view(types[1]).numpy(), dtype)


def _like(operand: Handle, result: Handle) -> Handle:
    """A result computed from decoded operands, in their own type."""
    dtype = operand.dtype.scalar
    return _encode(result.data, dtype) if dtype.name in _HELD_AS_BITS else result


class _ValueBuilder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    """Computes on the values that narrow floats stand for."""

    def get_bf16(self, value: float) -> Handle:
        return _encode(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Handle, target: tl.dtype) -> Handle:
        return _encode(_decode(source).data, target.scalar)

    def create_fp_to_fp(self, source: Handle, target: tl.dtype, rounding: object) -> Handle:
        if getattr(rounding, "name", None) == "RTZ":
            return super().create_fp_to_fp(source, target, rounding)
        return self.cast_impl(source, target)

    def create_dot(self, a: Handle, b: Handle, *rest: object) -> Handle:
        return super().create_dot(_decode(a), _decode(b), *rest)

    def binary_op(self, a: Handle, b: Handle, op: Callable[..., Any]) -> Handle:
        result = super().binary_op(_decode(a), _decode(b), op)
        # Triton labels a comparison with its operands' type, and converts it to that type when it is broadcast.
        if result.data.dtype == np.bool_:
            return interpreter.TensorHandle(result.data, tl.int1)
        return _like(a, result)

    def create_fneg(self, x: Handle) -> Handle:
        return _like(x, super().create_fneg(_decode(x)))

    def create_clampf(self, x: Handle, low: Handle, high: Handle, nans: object) -> Handle:
        return _like(x, super().create_clampf(_decode(x), _decode(low), _decode(high), nans))


@functools.lru_cache(maxsize=1024)
def _languages(function: Callable[..., Any]) -> tuple[bool, ...]:
    names = function.__globals__.values()
    return tuple(any(value is language for value in names) for language in (tl, tl.core))


def _patch_language_further(function: Callable[..., Any]) -> Any:
    """Triton patches the language again at every call of a helper, which takes a quarter of a launch's time."""
    languages = _languages(function)
    if languages in _patched:
        return SimpleNamespace(restore=lambda: None)
    scope = _originals.patch_language(function)
    _patched.add(languages)

    def restore(original: Callable[[], None] = scope.restore) -> None:
        _patched.clear()
        original()

    scope.restore = restore
    to_ir = tl.dtype.to_ir
    scope.set_attr(tl.dtype, "to_ir", lambda dtype, builder: dtype if dtype.is_fp8e4b8() else to_ir(dtype, builder))
    scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
    return scope


@contextmanager
def corrected() -> Iterator[None]:
    """Correct the launches made inside. Other kernels in the process keep the interpreter as Triton ships it."""
    builder = interpreter.interpreter_builder
    hooks = replacing_interpreter_hooks(interpreter, _patch_language_further, _numpy_type)
    with _one_launch, hooks, np.errstate(all="ignore"):
        before = builder.__class__, builder.options
        # Each integer operation would also be done in 64 bits, for an assertion that only debug mode makes.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
        builder.__class__ = _ValueBuilder
        try:
            yield
        finally:
            _patched.clear()
            builder.__class__, builder.options = before
