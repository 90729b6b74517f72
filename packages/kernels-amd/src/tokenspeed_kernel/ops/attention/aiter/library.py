"""Registering an aiter attention kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from typing import Any

import torch

from tokenspeed_kernel.ops import aiter_library
from tokenspeed_kernel.ops.aiter_library import Kernel
from tokenspeed_kernel.ops.attention.formats import HALF_DTYPES, plain_signatures

_OPTIONS = ("sliding_window", "support_logit_cap", "support_sinks", "support_scales", "return_lse")


def register(
    mode: str, options: Set[str], dtypes: Iterable[torch.dtype] = HALF_DTYPES, **sizes: Iterable[int]
) -> Callable[[Kernel], Kernel]:
    """The kernel is refused every option that it does not name."""
    traits: dict[str, set[Any]] = {name: {False, name in options} for name in _OPTIONS}
    return aiter_library.register(
        f"attention.{mode}",
        mode.removesuffix("_with_kvcache"),
        with_triton=True,
        signatures=plain_signatures(mode, dtypes),
        traits=traits | {name: set(values) for name, values in sizes.items()},
    )
