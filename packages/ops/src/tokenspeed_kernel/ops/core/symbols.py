"""Stand-ins for lengths and tensors, which record what a plan asks of them.

Each knows its value in the call at hand, and the source that gives it in another call. A comparison is answered from
the values, and leaves a guard: source that is true wherever the answer is the same. A use that cannot be recorded, such
as hashing a length or handing it to C, raises.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch


class UnrecordableError(Exception):
    """It is of no built-in kind, which the code at hand might catch and take for an answer."""


class Guards(dict[str, None]):
    """In the order in which they arose, since one may be what makes the next safe to evaluate."""

    def hold(self, source: str, answer: bool) -> bool:
        self[source if answer else f"not {source}"] = None
        return answer


class Symbol:
    """A value that may only be passed on."""

    def __init__(self, guards: Guards, source: str) -> None:
        self.guards, self.source = guards, source

    def _refuse(self, *_: object) -> NoReturn:
        raise UnrecordableError(self.source)

    __getattr__ = __hash__ = __index__ = __repr__ = _refuse
    __bool__: Callable[..., Any] = _refuse
    __eq__: Callable[..., Any] = _refuse


def _arithmetic(sign: str, apply: Callable[[int, int], int], *, swapped: bool = False) -> Callable[..., Any]:
    def method(self: Length, other: Any) -> Any:
        if type(other) not in _NUMBERS:
            self._refuse()
        if type(other) is int and not swapped and (sign, other) in (("+", 0), ("*", 1), ("//", 1)):
            return self
        (a, a_source), (b, b_source) = map(_parts, (other, self) if swapped else (self, other))
        if sign in ("//", "%") and (swapped or type(other) is Length):
            self.guards.hold(b_source, b != 0)
        return Length(self.guards, f"({a_source} {sign} {b_source})", apply(a, b))

    return method


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Length, other: Any) -> Any:
        if other is None or type(other) in (str, tuple):
            return NotImplemented
        if type(other) is float and math.isinf(other):
            return apply(self.value, other)
        if type(other) not in _NUMBERS:
            self._refuse()
        value, source = _parts(other)
        answer = apply(self.value, value)
        return answer if source == self.source else self.guards.hold(f"{self.source} {sign} {source}", answer)

    return method


def _parts(number: Any) -> tuple[int, str]:
    return (number.value, number.source) if type(number) is Length else (number, repr(number))


class Length(Symbol):
    """An integer that depends on a call's sizes or strides. `isinstance` takes it for an int."""

    __class__ = int  # type: ignore[assignment]

    def __init__(self, guards: Guards, source: str, value: int) -> None:
        self.guards, self.source, self.value = guards, source, value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __hash__ = Symbol._refuse
    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, swapped=True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, swapped=True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, swapped=True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


_NUMBERS = (int, bool, Length)


class Shape(tuple[Any, ...]):
    """A `torch.Size` with lengths in it."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _shape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def _shape(sizes: tuple[Any, ...]) -> Any:
    return Shape(sizes) if Length in map(type, sizes) else torch.Size(sizes)


class Outline(Symbol):
    """A tensor's layout, with lengths in it. `isinstance` takes it for a tensor."""

    __class__ = torch.Tensor  # type: ignore[assignment]

    def __init__(
        self, guards: Guards, source: str, tensor: torch.Tensor, sizes: Iterable[Any], strides: Iterable[Any]
    ) -> None:
        super().__init__(guards, source)
        self.shape, self._strides, self._is_contiguous = _shape(tuple(sizes)), tuple(strides), tensor.is_contiguous()
        self.ndim, self.itemsize = tensor.ndim, tensor.itemsize
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.itemsize

    def numel(self) -> Any:
        return self.shape.numel()

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def is_contiguous(self) -> bool:
        return self.guards.hold(f"{self.source}.is_contiguous()", self._is_contiguous)

    def is_complex(self) -> bool:
        return self.dtype.is_complex
