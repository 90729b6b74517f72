"""The formats of all the operands of one call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import attrs

from tokenspeed_kernel.signature._dtype import DTypeLike, is_one_dtype
from tokenspeed_kernel.signature._formats import ScaleFormat, TensorFormat, tensor_format

if TYPE_CHECKING:
    import torch

ROLE_NAME = r"\w[\w.-]*"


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
