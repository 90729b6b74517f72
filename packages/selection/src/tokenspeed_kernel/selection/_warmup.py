"""Make selections ahead of the first request."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection._errors import NoKernelFoundError
from tokenspeed_kernel.selection._log import logger
from tokenspeed_kernel.selection._selector import select_kernel
from tokenspeed_kernel.signature import FormatSignature


def warmup_selection(ops: Iterable[tuple[str, str, FormatSignature, Mapping[str, Any] | None]] | None = None) -> None:
    """Cache the selection for each (family, mode, signature, traits) on the current platform, skipping misses.

    Without `ops`, warms one signature per registered operator, among those that can run here.
    """
    if ops is None:
        for family, mode in KernelRegistry.get().list_operators():
            _warm_any_signature(family, mode)
        return
    for op in ops:
        if not isinstance(op, tuple | list) or len(op) != 4:
            raise ValueError(f"Each item of ops must be (family, mode, format_signature, traits or None); got {op!r}")
        _warm(*op)


def _warm_any_signature(family: str, mode: str) -> None:
    for spec in KernelRegistry.get().get_for_operator(family, mode, platform=current_platform()):
        for signature in sorted(spec.format_signatures, key=str):
            if _warm(family, mode, signature, None):
                return


def _warm(family: str, mode: str, signature: FormatSignature, traits: Mapping[str, Any] | None) -> bool:
    try:
        select_kernel(family, mode, signature, traits=traits)
    except NoKernelFoundError as error:
        logger.debug("Nothing to warm up: %s", error)
        return False
    return True
