"""The kernels that this process has found to be wrong, or that its Triton cannot build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from tokenspeed_kernel.registry._spec import KernelSpec
from tokenspeed_kernel.signature import FormatSignature


@attrs.frozen(eq=False)
class Withdrawal:
    """It holds on one architecture, for one signature and, if they are given, for exactly these traits."""

    spec: KernelSpec
    target: str
    format_signature: FormatSignature
    traits: Mapping[str, Any] | None
    reason: str


# By kernel name. Replaced rather than changed, so that readers need no lock.
withdrawals: dict[str, tuple[Withdrawal, ...]] = {}


def withdrawal_reason(
    spec: KernelSpec, target: str, format_signature: FormatSignature, traits: Mapping[str, Any] | None
) -> str | None:
    for each in withdrawals.get(spec.name, ()):
        same = each.spec is spec and (each.target, each.format_signature) == (target, format_signature)
        if same and each.traits in (None, traits):
            return each.reason
    return None
