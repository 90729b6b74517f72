"""The signature and traits of `hadamard_transform`."""

from __future__ import annotations

from tokenspeed_kernel.ops.quantization.formats import signature

__all__ = ["signature", "traits"]


def traits(size: int) -> dict[str, object]:
    return {"last_dim": size}
