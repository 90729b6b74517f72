"""When two calls of a launcher are alike. A key finds a replay, and the replay's own checks decide."""

from __future__ import annotations

from collections.abc import Hashable
from types import FunctionType, MappingProxyType, NoneType
from typing import Any

import torch

from tokenspeed_kernel.ops.internals import layout_check
from tokenspeed_kernel.ops.triton_support.replay.source import Source, as_tuple

TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_UNIQUE = frozenset({NoneType, bool, torch.dtype})
_EQUAL = frozenset({int, str, torch.device})
_ITEMS = frozenset({NoneType, bool, int, str})
_SEQUENCES, _MAPPINGS = (list, tuple, torch.Size), (dict, MappingProxyType)


def key_of(values: tuple[Any, ...]) -> tuple[Hashable, ...] | None:
    """None if an argument could hide a tensor, or change without a sign."""
    key: list[Hashable] = []
    for value in values:
        kind = type(value)
        if kind in TENSORS:
            try:
                key.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15))
            except RuntimeError:  # It has no storage.
                return None
        elif kind in _UNIQUE or kind in _EQUAL or (kind is float and value == value) or _is_global_function(value):
            key.append(value)
        elif kind in _SEQUENCES and _ITEMS.issuperset(map(type, value)):
            key.append(tuple(value))
        elif kind in _MAPPINGS and _ITEMS.issuperset(map(type, value.values())):
            key.append(tuple(value.items()))
        else:
            return None
    return tuple(key)


def _is_global_function(value: object) -> bool:
    return type(value) is FunctionType and value.__closure__ is None and "<" not in value.__qualname__


def tensors_among(values: tuple[Any, ...]) -> dict[int, torch.Tensor]:
    """By position. A tensor that is passed twice counts once."""
    first: dict[int, int] = {}
    return {i: x for i, x in enumerate(values) if type(x) in TENSORS and first.setdefault(id(x), i) == i}


def write_checks(source: Source, values: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Miss unless a call is like this one. After that, argument i is `v{i}`, and a tensor's address is `at_v{i}`."""
    constant, tensors = source.constant, tensors_among(values)
    source.require([f"len(values) == {len(values)}", f"tuple(keywords) == {constant(tuple(keywords))}"])
    source.add(f"{as_tuple(f'v{i}' for i in range(len(values)))} = values")

    places = {id(x): i for i, x in tensors.items()}
    others = [
        f"v{i} is v{places[id(x)]}" if id(x) in places else _is_same(source, f"v{i}", x)
        for i, x in enumerate(values)
        if i not in tensors
    ]
    source.require([*others, constant(layout_check(list(tensors.values()))) + as_tuple(f"v{i}" for i in tensors)])
    for i in tensors:
        source.add(f"at_v{i} = v{i}.data_ptr()")
    source.require(_address_checks({f"v{i}": x.data_ptr() for i, x in tensors.items()}))


def _is_same(source: Source, name: str, value: Any) -> str:
    kind, constant = type(value), source.constant
    if kind in _UNIQUE or kind is FunctionType:
        return f"{name} is {constant(value)}"
    if kind is float and value == 0:  # Its sign counts.
        return f"({name} is {constant(value)} or type({name}) is float and {name}.hex() == {constant(value.hex())})"
    kept = dict(value) if kind in _MAPPINGS else list(value) if kind is list else value
    return f"type({name}) is {constant(kind)} and {name} == {constant(kept)}"


def _address_checks(addresses: dict[str, int]) -> list[str]:
    """The same offsets from 16 bytes, and the same tensors start at one address."""
    checks = [f"at_{name} & 15 == {address & 15}" for name, address in addresses.items() if address & 15]
    if aligned := [f"at_{name}" for name, address in addresses.items() if not address & 15]:
        checks.append(f"not ({' | '.join(aligned)}) & 15")
    first: dict[int, str] = {}
    for name, address in addresses.items():
        if (twin := first.setdefault(address, name)) != name:
            checks.append(f"at_{name} == at_{twin} and {name} is not {twin}")
    distinct = [f"at_{name}" for name in first.values()]
    if len(distinct) == 2:
        checks.append(" != ".join(distinct))
    elif len(distinct) > 2:
        checks.append(f"len({{{', '.join(distinct)}}}) == {len(distinct)}")
    return checks
