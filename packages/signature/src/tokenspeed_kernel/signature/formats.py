"""How one tensor is stored (its elements and its scales), and the signature: the formats of a call's operands."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from tokenspeed_kernel.signature.dtype import DType, DTypeLike, is_one_dtype

if TYPE_CHECKING:
    import torch

FORMAT_NAME = r"[a-z][a-z0-9_.-]*"
ROLE_NAME = r"\w[\w.-]*"
_GRANULARITIES = ("tensor", "channel", "block")
# Bits per logical element; None means one element per stored one, whatever the dtype.
_ELEMENT_BITS = {"dense": None, "scaled-fp8": 8, "mxfp8": 8, "mxfp4": 4, "nvfp4": 4, "mxint4": 4, "int4": 4, "int8": 8}


def _integers(values: Iterable[int], what: str) -> tuple[int, ...]:
    try:
        items = tuple(values)
        if not isinstance(values, set | frozenset | bytes) and not any(isinstance(item, bool) for item in items):
            return tuple(operator.index(item) for item in items)
    except TypeError:
        pass
    raise TypeError(f"{what} must be a sequence of integers, such as (128, 128); got {values!r}")


def _block_shape(values: Iterable[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    block = _integers(values, "block_shape")
    if not block or min(block) <= 0:
        raise ValueError(f"block_shape must have one or more positive dimensions; got {block}")
    return block


def _logical_shape(values: Iterable[int], rank: int, needed_by: object) -> tuple[int, ...]:
    shape = _integers(values, "shape")
    if any(size < 0 for size in shape):
        raise ValueError(f"shape must not have negative sizes; got {shape}")
    if len(shape) < rank:
        raise ValueError(f"{needed_by} needs a shape of rank {rank} or more; got {shape}")
    return shape


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@attrs.frozen
class ScaleFormat:
    """The scales of a quantized tensor: one for the ``tensor``, one per ``channel`` (row) or one per ``block``."""

    dtype: DType = attrs.field(alias="storage_dtype", converter=DType)
    granularity: str
    block_shape: tuple[int, ...] | None = attrs.field(default=None, converter=_block_shape)
    dynamic_block_shape: bool = False

    def __attrs_post_init__(self) -> None:
        if self.granularity not in _GRANULARITIES:
            raise ValueError(f"unknown scale granularity {self.granularity!r}; use one of {', '.join(_GRANULARITIES)}")
        if not isinstance(self.dynamic_block_shape, bool):
            raise TypeError(f"dynamic_block_shape must be True or False; got {self.dynamic_block_shape!r}")
        fixed = self.block_shape is not None
        if self.granularity != "block":
            if fixed or self.dynamic_block_shape:
                raise ValueError(
                    f"block_shape and dynamic_block_shape are only valid for block scales, not {self.granularity!r}"
                )
        elif fixed and self.dynamic_block_shape:
            raise ValueError("block_shape and dynamic_block_shape are mutually exclusive; give one of them")
        elif not fixed and not self.dynamic_block_shape:
            raise ValueError("a block scale requires block_shape, or dynamic_block_shape=True")

    @property
    def storage_dtype(self) -> torch.dtype:
        """The torch dtype; where torch is not installed, ``self.dtype``."""
        return self.dtype.resolve()

    def __str__(self) -> str:
        block = f", block={self.block_shape or 'dynamic'}" if self.granularity == "block" else ""
        return f"scale({self.granularity}, storage={self.dtype}{block})"


@attrs.frozen
class TensorFormat:
    """How a tensor is stored. Format names are open, so that a plugin can bring its own."""

    dtype: DType = attrs.field(alias="storage_dtype", converter=DType)
    format: str = "dense"
    scale: ScaleFormat | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.format, str):
            raise TypeError(f"format must be a name such as 'dense'; got {self.format!r}")
        if not re.fullmatch(FORMAT_NAME, self.format):
            raise ValueError(f"format must be a lower-case name such as 'dense' or 'scaled-fp8'; got {self.format!r}")
        if self.scale is not None and not isinstance(self.scale, ScaleFormat):
            raise TypeError(f"scale must be a ScaleFormat or None; got {self.scale!r}")
        if self.format == "fp8":
            raise ValueError("format 'fp8' is ambiguous; use 'dense' without scales, or 'scaled-fp8' or 'mxfp8' with")
        if self.format == "scaled-fp8" and self.scale is None:
            raise ValueError("format 'scaled-fp8' requires scale; pass a ScaleFormat, or use 'dense' for unscaled FP8")

    @property
    def storage_dtype(self) -> torch.dtype:
        """The torch dtype; where torch is not installed, ``self.dtype``."""
        return self.dtype.resolve()

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the stored tensor. Narrow elements are packed along the last axis, rounding up."""
        if self.format not in _ELEMENT_BITS:
            raise ValueError(f"the packing of {self.format!r} is unknown; sizes exist for {', '.join(_ELEMENT_BITS)}")
        bits, stored_bits = _ELEMENT_BITS[self.format], 8 * self.dtype.itemsize
        if bits is None or bits == stored_bits:
            return _logical_shape(shape, 0, self.format)
        *leading, last = _logical_shape(shape, 1, self.format)
        return (*leading, _ceil_div(last * bits, stored_bits))

    def scale_shape(self, shape: Sequence[int], *, block_shape: Sequence[int] | None = None) -> tuple[int, ...] | None:
        """The shape of the scales, unpadded and unswizzled, or None for a format without scales.

        A block tiles the last axes. ``block_shape`` takes the place of the format's own, and a dynamic block needs it.
        """
        scale = self.scale
        if scale is not None and scale.granularity == "block":
            block = _block_shape(block_shape) or scale.block_shape
            if block is None:
                raise ValueError(f"sizing {self} requires concrete block_shape; pass block_shape=")
            sizes = _logical_shape(shape, len(block), f"a block of {block}")
            return (*sizes[: -len(block)], *map(_ceil_div, sizes[-len(block) :], block))
        if block_shape is not None:
            raise ValueError(f"block_shape is only valid for block scales, and {self} has none")
        if scale is not None and scale.granularity == "channel":
            return _logical_shape(shape, 1, "a channel scale")[:-1]
        _logical_shape(shape, 0, self.format)
        return None if scale is None else (1,)

    def nbytes(self, shape: Sequence[int], *, block_shape: Sequence[int] | None = None) -> int:
        """Bytes of the stored tensor and its scales."""
        total = math.prod(self.packed_shape(shape)) * self.dtype.itemsize
        scales = self.scale_shape(shape, block_shape=block_shape)
        if scales is not None and self.scale is not None:
            total += math.prod(scales) * self.scale.dtype.itemsize
        return total

    def __str__(self) -> str:
        scale = "" if self.scale is None else f", {self.scale}"
        return f"{self.format}[storage={self.dtype}{scale}]"


def tensor_format(format: str, storage_dtype: DTypeLike, *, scale: ScaleFormat | None = None) -> TensorFormat:
    """A TensorFormat, with the format's name first."""
    if not isinstance(format, str):
        raise TypeError(
            f"tensor_format takes the format name first, as in tensor_format('dense', dtype); got {format!r}"
        )
    return TensorFormat(storage_dtype, format, scale)


def dense_tensor_format(storage_dtype: DTypeLike) -> TensorFormat:
    """A plain tensor without scales."""
    return TensorFormat(storage_dtype)


def _sorted_roles(
    roles: Iterable[tuple[str, TensorFormat]] | Mapping[str, TensorFormat],
) -> tuple[tuple[str, TensorFormat], ...]:
    formats: dict[str, TensorFormat] = {}
    for pair in roles.items() if isinstance(roles, Mapping) else roles:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"roles must be (name, TensorFormat) pairs; got {pair!r}")
        name, fmt = pair
        if not re.fullmatch(ROLE_NAME, name):
            raise ValueError(f"a role must be one word, such as 'a' or 'k_cache'; got {name!r}")
        if not isinstance(fmt, TensorFormat):
            raise TypeError(f"role {name!r} needs a TensorFormat, such as dense_tensor_format(dtype); got {fmt!r}")
        if name in formats:
            raise ValueError(f"duplicate format role {name!r}; give each role once")
        formats[name] = fmt
    return tuple(sorted(formats.items()))


@attrs.frozen(eq=False)
class FormatSignature:
    """A tensor format for each role, sorted by role. Two signatures are equal exactly when their texts are."""

    roles: tuple[tuple[str, TensorFormat], ...] = attrs.field(converter=_sorted_roles)
    # A signature is part of every selection cache key, so comparing and hashing must not walk the roles.
    text: str = attrs.field(init=False, repr=False)
    _hash: int = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        text = ", ".join(f"{name}={fmt}" for name, fmt in self.roles) or "none"
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "_hash", hash(text))

    def format_for(self, role: str) -> TensorFormat | None:
        """The format of ``role``, or None if there is no such role."""
        for name, fmt in self.roles:
            if name == role:
                return fmt
        return None

    def storage_dtype_for(self, role: str) -> torch.dtype | None:
        """The storage dtype of ``role``, or None if there is no such role."""
        fmt = self.format_for(role)
        return None if fmt is None else fmt.storage_dtype

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, FormatSignature) else NotImplemented

    def __reduce__(self) -> tuple[object, ...]:
        # String hashes differ between processes, so the hash is never stored.
        return type(self), (self.roles,)

    def __str__(self) -> str:
        return self.text


def format_signature(**roles: TensorFormat) -> FormatSignature:
    """One signature: ``format_signature(a=..., b=...)``."""
    return FormatSignature(roles)


def format_signatures(
    roles: str | Iterable[str],
    format: str,
    storage_dtypes: DTypeLike | Iterable[DTypeLike],
    *,
    scale: ScaleFormat | None = None,
) -> frozenset[FormatSignature]:
    """One signature per dtype, in which every role has the same format."""
    names = (roles,) if isinstance(roles, str) else tuple(roles)
    dtypes: Iterable[DTypeLike] = [storage_dtypes] if is_one_dtype(storage_dtypes) else storage_dtypes  # type: ignore[list-item, assignment]
    formats = [tensor_format(format, dtype, scale=scale) for dtype in dtypes]
    return frozenset(FormatSignature([(name, fmt) for name in names]) for fmt in formats)
