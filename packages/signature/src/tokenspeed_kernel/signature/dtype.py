"""Storage dtypes, spelt so that they mean the same with and without torch."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, TypeAlias

import attrs

from tokenspeed_kernel.signature.names import did_you_mean

if TYPE_CHECKING:
    import torch

_NAMES_BY_ITEMSIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7 "
    "bits8 bits1x8 bits2x4 bits4x2 qint8 quint8 quint2x4 quint4x2",
    2: "float16 bfloat16 int16 uint16 bits16",
    4: "float32 int32 uint32 complex32 qint32",
    8: "float64 int64 uint64 complex64",
    16: "complex128",
}
_ITEMSIZES = {name: size for size, names in _NAMES_BY_ITEMSIZE.items() for name in names.split()}
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
}


def _is_torch_dtype(value: object) -> bool:
    # Whoever holds a torch dtype has imported torch already.
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


@functools.cache
def _torch_dtype(name: str) -> torch.dtype | None:
    try:
        import torch
    except ImportError:
        return None
    dtype = vars(torch).get(name)
    return dtype if isinstance(dtype, torch.dtype) else None


def _canonical_name(value: object) -> str:
    if isinstance(value, DType):
        return value.name
    if _is_torch_dtype(value):
        return str(value).removeprefix("torch.")
    if not isinstance(value, str):
        raise TypeError(f"a storage dtype must be a torch dtype or its name, such as 'bfloat16'; got {value!r}")
    name = value.strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name in _ITEMSIZES:
        return name
    if name in ("fp8", "float8"):
        raise ValueError(f"dtype {value!r} is ambiguous; use 'float8_e4m3fn', 'float8_e4m3fnuz' or 'float8_e5m2'")
    if "torch" in sys.modules and (newer := _torch_dtype(name)) is not None:
        return str(newer).removeprefix("torch.")
    hint = did_you_mean(name, _ITEMSIZES) or " Use a torch dtype or its name, such as 'bfloat16'."
    raise ValueError(f"unknown storage dtype {value!r}.{hint}")


@attrs.frozen(init=False, repr=False)
class DType:
    """A dtype that needs no torch: ``DType(torch.bfloat16) == DType("bfloat16") == DType("bf16")``."""

    name: str

    def __init__(self, name: DTypeLike) -> None:
        object.__setattr__(self, "name", _canonical_name(name))

    @property
    def itemsize(self) -> int:
        """Bytes per stored element."""
        return _ITEMSIZES.get(self.name) or self.resolve().itemsize

    def resolve(self) -> torch.dtype:
        """The torch dtype, importing torch if need be. Where torch is not installed, this object stands in for it."""
        dtype = _torch_dtype(self.name)
        return self if dtype is None else dtype  # type: ignore[return-value]

    def __str__(self) -> str:
        return f"torch.{self.name}"

    def __repr__(self) -> str:
        return f"DType({self.name!r})"


DTypeLike: TypeAlias = "torch.dtype | DType | str"


def is_one_dtype(value: object) -> bool:
    """Whether ``value`` spells a single dtype, as opposed to a collection of them."""
    return isinstance(value, str | DType) or _is_torch_dtype(value)
